"""Translates between Django's tasks and results, and millpond's jobs."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ParamSpec, TypeVar

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from .._errors import UnknownTask
from .._options import JobOptions
from .._replies import Message
from ._framework import base, normalize_json

P = ParamSpec("P")
R = TypeVar("R")

# The key of the positional arguments in a job's body, whose other keys are the named ones.
_POSITIONAL = "*"
# Django's priorities begin at -100, and millpond's at 0.
_PRIORITY_OFFSET = -base.TASK_MIN_PRIORITY
_RUN_AFTER = "x-run-after"

_STATUSES = {
    "scheduled": base.TaskResultStatus.READY,
    "ready": base.TaskResultStatus.READY,
    "leased": base.TaskResultStatus.RUNNING,
    "done": base.TaskResultStatus.SUCCESSFUL,
    "dead": base.TaskResultStatus.FAILED,
    "canceled": base.TaskResultStatus.FAILED,
}


def body_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    return normalize_json({_POSITIONAL: args, **kwargs} if args else kwargs)


def options_of(task: base.Task[..., Any]) -> JobOptions:
    headers, run_after = {"task": task.module_path}, task.run_after
    if run_after:
        headers[_RUN_AFTER] = run_after.isoformat()
        run_after = run_after if timezone.is_aware(run_after) else timezone.make_aware(run_after)
    return JobOptions(
        headers=headers, priority=task.priority + _PRIORITY_OFFSET, deliver_at=run_after
    )


def new_result(
    alias: str, task: base.Task[P, R], id: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> base.TaskResult[P, R]:
    return base.TaskResult(
        task=task,
        id=id,
        status=base.TaskResultStatus.READY,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=list(args),
        kwargs=dict(kwargs),
        backend=alias,
        errors=[],
        worker_ids=[],
    )


def result_of(alias: str, message: Message) -> base.TaskResult[..., Any]:
    """Returns a job as Django's result. Raises UnknownTask if it is not one of this project's."""
    run_after = message.headers.get(_RUN_AFTER)
    task = _find_task(message.headers.get("task", "")).using(
        backend=alias,
        queue_name=message.queue,
        priority=min(message.priority - _PRIORITY_OFFSET, base.TASK_MAX_PRIORITY),
        run_after=datetime.fromisoformat(run_after) if run_after else None,
    )
    kwargs = message.json()
    args = kwargs.pop(_POSITIONAL, [])
    attempts = message.attempts
    # A received job comes without its story, and a story has 20 attempts at most. But Django counts
    # attempts by their workers.
    workers = [attempt.worker or "" for attempt in attempts] or [message.raw.get("worker") or ""]
    workers = ([""] * message.attempt + workers)[len(workers) :] if message.attempt else []
    errors = [attempt.error for attempt in attempts if attempt.error]
    errors = errors or [message.last_error or ""]
    result = dataclasses.replace(
        new_result(alias, task, message.id, args, kwargs),
        status=_STATUSES[message.state],
        enqueued_at=_local(message.created_at),
        started_at=_local(attempts[0].started_at if attempts else None),
        last_attempted_at=_local(attempts[-1].started_at if attempts else None),
        finished_at=_local(message.finished_at),
        errors=[error_of(error) for error in errors if error],
        worker_ids=workers,
    )
    object.__setattr__(result, "_return_value", message.result)
    return result


def error_of(text: str) -> base.TaskError:
    """Returns a job's error as Django's. One with no traceback, such as a timeout, is a JobFailed."""
    raised = re.findall(r"^Traceback .*\n(?: .*\n)+([\w.]+)(?::|$)", text, re.MULTILINE)
    name = raised[-1] if raised else "millpond.JobFailed"
    return base.TaskError(
        exception_class_path=name if "." in name else f"builtins.{name}", traceback=text
    )


def _find_task(path: str) -> base.Task[..., Any]:
    # Importing a package's `__main__` would run its program.
    if "__main__" in path.split("."):
        raise UnknownTask
    try:
        task = import_string(path)
    except (ImportError, ValueError, TypeError) as error:
        raise UnknownTask from error
    if not isinstance(task, base.Task):
        raise UnknownTask
    return task


def _local(time: datetime | None) -> datetime | None:
    return time if settings.USE_TZ or time is None else timezone.make_naive(time)
