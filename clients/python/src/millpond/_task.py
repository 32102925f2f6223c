"""A function that workers run, and the sending of its jobs."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar

from . import _batches, _celery, _sending
from ._attempts import Hook
from ._job import Job
from ._options import JobOptions, Wire, to_wire
from ._replies import Sent, body_of
from ._running import RunningJob
from ._schedules import Schedule
from ._server import Server
from ._signature import Signature
from ._steps import Steps, run, run_async

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")
# What a job's result is; and what a direct call returns, which for an async task is a coroutine.
R_co = TypeVar("R_co", covariant=True)
C_co = TypeVar("C_co", covariant=True)


class Task(Generic[P, R_co, C_co]):
    """A function that `App.task` has declared. Calling it runs it here and now, with no job."""

    def __init__(
        self,
        server: Server,
        schedules: list[Schedule[...]],
        hooks: list[Hook],
        function: Callable[P, C_co],
        name: str,
        queue: str,
        options: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name
        self.queue = queue
        self.is_async = inspect.iscoroutinefunction(function)
        self._server = server
        self._schedules = schedules
        self._hooks = hooks
        self._signature = Signature(name, function)
        self._conn: object = None
        self._set_options(options)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise _celery.no_attribute("Task", name)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C_co:
        return self.function(*args, **kwargs)

    def send(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R_co]:
        """Stores a job that calls the task with these arguments. On return, the job is on disk."""
        return run(self._send(args, kwargs))

    async def send_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R_co]:
        return await run_async(self._send(args, kwargs))

    def options(
        self, *, queue: str | None = None, conn: object = None, **options: Unpack[JobOptions]
    ) -> Self:
        """Returns the task with other options for its jobs.

        With `conn`, a PostgreSQL connection or session, they commit with its transaction.
        """
        changed = copy.copy(self)
        changed.queue = queue or self.queue
        changed._conn = self._conn if conn is None else conn
        # A time of delivery takes the place of the task's delay.
        overridden = {"delay": None} if options.get("deliver_at") else {}
        headers = {**(self._options.get("headers") or {}), **(options.get("headers") or {})}
        changed._set_options({**self._options, **overridden, **options, "headers": headers})
        return changed

    def job(self, id: str) -> Job[R_co]:
        """Returns the job of this task that has this id, such as one that another request sent."""
        sent = Sent(self.queue, id, "ready", duplicate=False, replaced=False)
        return Job(self._server, self.name, self._signature.load_result, sent)

    def schedule(
        self,
        cron: str,
        *,
        timezone: str = "UTC",
        overlap: Literal["allow", "skip"] = "allow",
        name: str | None = None,
    ) -> Schedule[P]:
        """Has the task run at set times. The app's workers tell the server of it when they start.

        With `overlap="skip"`, no job is sent while the last one is unfinished. The schedule's `name`
        is QUEUE.TASK by default, so a task with several schedules has to name them.
        """
        if not isinstance(cron, str):
            raise TypeError(
                f"the schedule of task `{self.name}` is {cron!r}; give a cron expression, such as "
                '"*/5 * * * *" for every five minutes, or "*/30 * * * * *" for every 30 seconds'
            )
        name = name or f"{self.queue}.{self.name}"
        if any(other.name == name for other in self._schedules):
            raise ValueError(f"the app has a schedule {name!r} already; give this one a `name`")
        timing = {"cron": cron, "timezone": timezone, "overlap": overlap}
        schedule: Schedule[P] = Schedule(name, timing, self._message)
        self._schedules.append(schedule)
        return schedule

    def _set_options(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._wire = to_wire(options)
        self._wire["headers"] = {**self._wire.get("headers", {}), "task": self.name}

    def _message(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Wire:
        body = self._signature.dump_arguments(args, kwargs)
        return {**self._wire, "queue": self.queue, "body": body, "content_type": "application/json"}

    def _send(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Steps[Job[R_co]]:
        message = _sending.traced(self._message(args, kwargs))
        job: Job[R_co] = Job(self._server, self.name, self._signature.load_result, None)
        yield from _batches.send(self._server, job, message, self._conn)
        return job

    def _call(self, job: RunningJob) -> Any:
        function: Callable[..., object] = self.function
        returned = function(**self._signature.load_arguments(body_of(job._delivery)))
        if not self.is_async and inspect.iscoroutine(returned):
            # A plain decorator hides an async function, whose work must not be taken as done.
            return asyncio.run(returned)
        return returned

    def _dump_result(self, result: object) -> str:
        return self._signature.dump_result(result)
