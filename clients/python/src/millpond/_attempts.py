"""Runs one attempt of a job, and decides how it is settled. Workers and tests share this."""

import contextlib
import logging
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol

from . import _django_connections, _tracing
from ._errors import Dead, Retry, Snooze, UnknownTask
from ._running import RunningJob, running
from ._server import to_json

log = logging.getLogger("millpond.worker")

_PACKAGE = os.path.dirname(__file__) + os.sep
_MOST_RESULT_BYTES = 1 << 20
# The server keeps 4 KiB of an error, and picks those better than a plain cut would.
_MOST_ERROR_CHARACTERS = 1 << 16
# How long a job of an unknown task waits for another worker, once it has no attempt to spare.
_UNKNOWN_TASK_DELAY = 5


Hook = Callable[[RunningJob], contextlib.AbstractContextManager[object]]


class Handler(Protocol):
    """What runs the jobs of one task."""

    @property
    def is_async(self) -> bool: ...

    @property
    def _hooks(self) -> Sequence[Hook]: ...

    def _call(self, job: RunningJob) -> Any:
        """Calls the task's function with the job's arguments."""

    def _dump_result(self, result: object) -> str: ...


class Settlement(NamedTuple):
    """How an attempt ends. `fields` is JSON, so that a result is encoded only once."""

    verb: Literal["ack", "nack", "release"]
    fields: str = ""
    """The members of the request's object beside the queue and the receipt, each after a comma."""


ACK = Settlement("ack")
RELEASE = Settlement("release")


def release(delay: float) -> Settlement:
    return Settlement("release", f',"delay":{delay}')


def nack(error: str, fields: str = "") -> Settlement:
    if len(error) > _MOST_ERROR_CHARACTERS:
        error = f"{error[: _MOST_ERROR_CHARACTERS // 2]}…{error[-_MOST_ERROR_CHARACTERS // 2 :]}"
    # A file name that is not UTF-8 puts surrogates into a text, and JSON cannot carry those.
    error = error.encode(errors="backslashreplace").decode()
    return Settlement("nack", f',"error":{to_json(error)}{fields}')


def report(entries: Iterable[tuple[str, str, str, str]]) -> bytes:
    """Returns a request for `/api/receive` that only settles and extends.

    Each entry is a verb, a queue, a receipt and further fields, and there is at least one.
    """
    lists: dict[str, list[str]] = {}
    for verb, queue, receipt, fields in entries:
        entry = f'{{"queue":{to_json(queue)},"receipt":{to_json(receipt)}{fields}}}'
        lists.setdefault(verb, []).append(entry)
    members = "".join(f',"{verb}":[{",".join(items)}]' for verb, items in lists.items())
    # The route wants some queue to receive from, even with a `max` of 0.
    return f'{{"queues":{to_json([queue])},"max":0,"late":true{members}}}'.encode()


def call(handler: Handler, job: RunningJob) -> Settlement:
    """Runs a plain task in a context of its own, and returns its ack, or raises what it raises."""
    _enter(handler, job)
    with _Surroundings() as stack:
        if _django_connections.are_in_use():
            _django_connections.close_old()
            stack.callback(_django_connections.close_old)
        _enter_hooks(stack, handler, job)
        return _succeed(handler, job, handler._call(job))


async def call_async(handler: Handler, job: RunningJob) -> Settlement:
    _enter(handler, job)
    uses_django = _django_connections.are_in_use()
    async with _django_connections.of_its_own() if uses_django else contextlib.nullcontext():
        with _Surroundings() as stack:
            _enter_hooks(stack, handler, job)
            return _succeed(handler, job, await handler._call(job))


def _enter(handler: Handler, job: RunningJob) -> None:
    job._raise_if_canceled()
    job._dump_result = handler._dump_result
    running.set(job)


class _Surroundings:
    """The span and the hooks around a task. A hook that swallows an error does not get it acked."""

    def __enter__(self) -> contextlib.ExitStack:
        self._stack = contextlib.ExitStack()
        return self._stack

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._stack.__exit__(kind, error, trace)


def _enter_hooks(stack: contextlib.ExitStack, handler: Handler, job: RunningJob) -> None:
    if _tracing.is_in_use():
        stack.enter_context(_tracing.span(job.task, job.queue, job.id, job.headers))
    for hook in handler._hooks:
        stack.enter_context(hook(job))


def _succeed(handler: Handler, job: RunningJob, result: object) -> Settlement:
    log.debug("%s %s is done", job.task, job.id)
    if job._has_finished:
        # If the transaction has committed, the job is done, and this nack changes nothing.
        return nack("the task has called `finish`, but that transaction has not committed")
    # The work is done, so a retry would only repeat it and then fail in the same way.
    try:
        text = handler._dump_result(result)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise Dead(f"the task has run, but its result cannot be stored: {error}") from None
    if size > _MOST_RESULT_BYTES:
        raise Dead(
            f"the task has run, but its result is {size} bytes of JSON, and the limit is 1 MiB; "
            "store it elsewhere, and return where it is"
        )
    return ACK if text == "null" else Settlement("ack", f',"result":{text}')


def fail(job: RunningJob, error: BaseException) -> Settlement:
    """Returns the settlement of an attempt that has raised `error`."""
    if isinstance(error, Snooze):
        return release(error.seconds)
    if isinstance(error, UnknownTask):
        return _pass_on(job, error.__cause__)
    # The frames above the task's own are the same for every job, and tell its author nothing.
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    is_dead = isinstance(error, Dead)
    if job._why_canceled:
        log.warning("%s %s has stopped, since %s\n%s", job.task, job.id, job._why_canceled, text)
        text = f"the task was stopped, since {job._why_canceled}\n{text}"
    else:
        fate = "is dead" if is_dead or job.is_last_attempt else "will be retried"
        level = logging.ERROR if is_dead or job.is_last_attempt else logging.WARNING
        report = "%s %s failed in attempt %d, and %s"
        trace = type(error), error, frames
        log.log(level, report, job.task, job.id, job.attempt, fate, exc_info=trace)
    if isinstance(error, Retry):
        return nack(text, f',"delay":{error.seconds}')
    return nack(text, ',"dead":true' * is_dead)


def _pass_on(job: RunningJob, cause: BaseException | None) -> Settlement:
    """Leaves a job to a worker that has its task, such as this one after a deploy.

    A nack shows the reason with the job, but uses up an attempt. So only the first few attempts end
    that way, and the job keeps at least half of them for its task.
    """
    if job.task:
        error = f"this worker has no task {job.task!r}; deploy its code, and import it with the app"
        error += f" ({cause})" if cause else ""
    else:
        error = "the job has no header `task`, so this worker cannot tell what to run"
    log.warning("job %r of queue %r will be retried: %s", job.id, job.queue, error)
    can_spare = job.attempt <= (3 if job.max_attempts < 0 else min(3, job.max_attempts // 2))
    return nack(error) if can_spare or not job.task else release(_UNKNOWN_TASK_DELAY)
