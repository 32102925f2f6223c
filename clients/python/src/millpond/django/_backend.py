"""Enqueues Django's tasks as jobs, and reads their results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .._errors import InvalidRequest, NotFound, UnknownTask
from .._options import TaskOptions, to_wire
from .._times import Duration
from . import _jobs
from ._framework import BaseTaskBackend, base, exceptions, signals
from ._running import DjangoApp

P = ParamSpec("P")
R = TypeVar("R")

_JOB_OPTIONS = ("max_attempts", "timeout", "backoff")
_OPTIONS = ("URL", "TOKEN", "CA_CERT", "DATABASE", *map(str.upper, _JOB_OPTIONS))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(base.Task):  # type: ignore[type-arg]  # Only the stubs make Django's class generic.
    """A task with millpond's options, as in `@task(max_attempts=5, timeout="10m")`."""

    max_attempts: int | None = None
    timeout: Duration | None = None
    backoff: tuple[Duration, Duration] | None = None


class Backend(BaseTaskBackend):
    task_class = Task
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        for name in self.options:
            if name not in _OPTIONS:
                raise ImproperlyConfigured(
                    f"TASKS[{alias!r}] has the option {name!r}; use {_OPTIONS}"
                )
        if self.options.get("DATABASE") not in (None, *connections):
            raise ImproperlyConfigured(
                f"the DATABASE of TASKS[{alias!r}] is not a key of DATABASES"
            )
        try:
            to_wire(self._options_of(None))
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"in the OPTIONS of TASKS[{alias!r}], {error}") from None
        login = map(self.options.get, ("URL", "TOKEN", "CA_CERT"))
        self.app = _app(alias, frozenset(self.queues), *login)

    def validate_task(self, task: base.Task[..., Any]) -> None:
        super().validate_task(task)
        to_wire(self._options_of(task))

    def enqueue(
        self, task: base.Task[P, R], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> base.TaskResult[P, R]:
        self.validate_task(task)
        database = self.options.get("DATABASE")
        sent = self.app.client.send(
            task.queue_name,
            _jobs.body_of(args, kwargs),
            conn=connections[database] if database else None,
            **_jobs.options_of(task),
            **self._options_of(task),  # type: ignore[misc]  # The two have no key in common.
        )
        result = _jobs.new_result(self.alias, task, sent.id, args, kwargs)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> base.TaskResult[..., Any]:
        client = self.app.client
        for queue in self.queues or [queue["name"] for queue in client.queues()]:
            with contextlib.suppress(NotFound, InvalidRequest, UnknownTask):
                return _jobs.result_of(self.alias, client.message(queue, str(result_id)))
        raise exceptions.TaskResultDoesNotExist(result_id)

    def _options_of(self, task: object) -> TaskOptions:
        own = {name: getattr(task, name, None) for name in _JOB_OPTIONS}
        chosen = {
            name: self.options.get(name.upper()) if it is None else it for name, it in own.items()
        }
        return cast(TaskOptions, chosen)


@functools.cache
def _app(
    alias: str, queues: frozenset[str], url: str | None, token: str | None, ca_cert: str | None
) -> DjangoApp:
    """Django makes a backend for each thread and request. They share an app, and its connections."""
    return DjangoApp(Backend, alias, sorted(queues), url, token, ca_cert)
