"""Runs Django's tasks for a worker, with the signals that Django expects."""

from __future__ import annotations

import traceback
from typing import Any

from django.utils import timezone

from .._app import App
from .._attempts import Handler
from .._errors import Dead, Snooze
from .._replies import read_message
from .._running import RunningJob
from .._server import to_json
from . import _jobs
from ._framework import base, normalize_json, signals


class DjangoApp(App):
    """An app whose tasks are found by their import paths. It is its own handler for all of them."""

    # Django runs an async task from a thread, so that the task's own blocking calls come back there.
    is_async = False

    def __init__(
        self,
        sender: type,
        alias: str,
        queues: list[str],
        url: str | None,
        token: str | None,
        ca_cert: str | None,
    ) -> None:
        super().__init__(url, token=token, ca_cert=ca_cert)
        self._sender = sender
        self._alias = alias
        self._queue_names = queues

    def _handler(self, task: str) -> Handler:
        return self

    def _queues(self) -> list[str]:
        return self._queue_names

    def _dump_result(self, result: object) -> str:
        return to_json(normalize_json(result))

    def _call(self, job: RunningJob) -> Any:
        result = _jobs.result_of(self._alias, read_message(job.queue, job._delivery))
        now = timezone.now()
        _update(result, started_at=now, last_attempted_at=now)
        signals.task_started.send(self._sender, task_result=result)
        context = [base.TaskContext(task_result=result)] if result.task.takes_context else []
        try:
            value = result.task.call(*context, *result.args, **result.kwargs)
        except BaseException as error:
            # An attempt that will be retried does not finish the task.
            if isinstance(error, Dead) or (job.is_last_attempt and not isinstance(error, Snooze)):
                result.errors.append(_jobs.error_of(traceback.format_exc()))
                self._finish(result, status=base.TaskResultStatus.FAILED)
            raise
        self._finish(result, status=base.TaskResultStatus.SUCCESSFUL, _return_value=value)
        return value

    def _finish(self, result: base.TaskResult[..., Any], **fields: object) -> None:
        _update(result, finished_at=timezone.now(), **fields)
        # A receiver that fails is logged, and must not make finished work run again.
        signals.task_finished.send_robust(self._sender, task_result=result)


def _update(result: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(result, name, value)
