"""A handle to a job that has been sent."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _celery, _lookups
from ._errors import JobCanceled, JobFailed, NotFound, ResultTimeout, Unavailable
from ._replies import Message, Sent
from ._running import running
from ._server import Server, path
from ._steps import Steps, run, run_async
from ._times import Duration, seconds

R_co = TypeVar("R_co", covariant=True)

# Proxies close a connection that is silent for a minute.
_LONGEST_WAIT = 25.0


class Job(Generic[R_co]):
    """A job of a task. To find it again later, keep its `id`, and give that to `Task.job`."""

    def __init__(
        self, server: Server, task: str, load_result: Callable[[Any], R_co], sent: Sent | None
    ) -> None:
        self._server = server
        self._task = task
        self._load_result = load_result
        self._sent = sent

    def __repr__(self) -> str:
        return f"<Job {self._sent.id if self._sent else 'not yet sent'} of {self._task}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise _celery.no_attribute("Job", name)

    @property
    def id(self) -> str:
        return self._stored().id

    @property
    def queue(self) -> str:
        return self._stored().queue

    @property
    def duplicate(self) -> bool:
        """Whether the send stored nothing, because the queue had a job with that `id` already."""
        return self._stored().duplicate

    def result(self, timeout: Duration | None = None) -> R_co:
        """Waits for the job to end, through retries and restarts, and returns its task's result.

        Raises `JobFailed` if it is dead or canceled, and `ResultTimeout` after `timeout`.
        """
        return run(self._result(timeout))

    async def result_async(self, timeout: Duration | None = None) -> R_co:
        return await run_async(self._result(timeout))

    def status(self) -> Message:
        """Returns the job as it is now, with its `state`, `progress`, `attempts` and `result`."""
        return run(self._status())

    async def status_async(self) -> Message:
        return await run_async(self._status())

    def cancel(self) -> bool:
        """Cancels the job, even while it runs. Returns False if it was done or canceled already."""
        return run(self._cancel())

    async def cancel_async(self) -> bool:
        return await run_async(self._cancel())

    def _stored(self) -> Sent:
        if self._sent is None:
            raise RuntimeError(
                "this job has not been sent; that happens when the `with` block of its batch or "
                "bundle ends without an error"
            )
        return self._sent

    def _status(self, wait: float = 0, retry_for: float | None = None) -> Steps[Message]:
        try:
            message = yield from _lookups.message(
                self._server, self.queue, self.id, wait, retry_for
            )
        except NotFound:
            raise NotFound(
                f"queue {self.queue!r} has no job {self.id!r}. It may have been sent to another queue, "
                "or in a transaction that has not committed. Or it has ended and is no longer kept: "
                "by default, a job with a result stays for a day, and one without for 1,000 more jobs"
            ) from None
        if message.headers.get("task") != self._task:
            raise NotFound(f"job {self.id!r} is not one of task `{self._task}`")
        return message

    def _result(self, timeout: Duration | None) -> Steps[R_co]:
        if timeout is None and running.get():
            raise RuntimeError(
                "tasks that wait for other jobs can fill all of a worker's slots, and then wait for "
                "ever; send the rest of the work `after` a bundle, or give `result` a timeout"
            )
        if timeout is None and not self._server.actual.has_workers():
            message = yield from self._status()
            if message.state not in ("done", "dead", "canceled"):
                raise RuntimeError(f"{self!r} has not ended; in a test, call `pond.run()` first")
        left = float("inf") if timeout is None else seconds("timeout", timeout)
        ends = time.monotonic() + left
        while True:
            wait = min(left, _LONGEST_WAIT)
            try:
                message = yield from self._status(wait, retry_for=wait)
            except Unavailable:
                if time.monotonic() >= ends:
                    raise
            else:
                if message.state == "done":
                    return self._load_result(message.result)
                self._raise_if_over(message, has_time=time.monotonic() < ends)
            left = max(0, ends - time.monotonic())

    def _raise_if_over(self, message: Message, has_time: bool) -> None:
        job = f"job {self.id} of task `{self._task}`"
        if message.state == "dead":
            raise JobFailed(f"{job} is dead: {message.last_error}")
        if message.state == "canceled":
            successor = message.raw.get("replaced_by")
            raise JobCanceled(
                f"{job} was {f'replaced by {successor}' if successor else 'canceled'}"
            )
        if has_time:
            return
        if message.last_error:
            hint = f". Its last attempt failed: {message.last_error}"
        else:
            waiting = message.raw.get("waiting")
            hint = f": {waiting['detail']}" if waiting else ""
        raise ResultTimeout(f"{job} is still {message.state}{hint}")

    def _cancel(self) -> Steps[bool]:
        route = path("queues", self.queue, "cancel")
        reply = yield from self._server.call("POST", route, {"ids": [self.id]})
        return bool(reply["count"])
