"""The job that a task is running, as the task sees it."""

import json
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, overload

from . import _lookups, _transactions
from ._errors import Canceled
from ._server import Server, to_json
from ._steps import Steps, run, run_async
from ._times import Duration, seconds

T = TypeVar("T")

_MOST_PROGRESS_BYTES = 4096

running: ContextVar["RunningJob | None"] = ContextVar("millpond job", default=None)


def current_job() -> "RunningJob":
    """Returns the job that the calling task is running."""
    job = running.get()
    if job is None:
        raise RuntimeError(
            "no job is running here. `current_job()` works in a task that a worker runs, or "
            "`pond.run()` in a test; pass its value to any thread that the task starts"
        )
    return job


class Holder(Protocol):
    """Whoever holds a running job's lease: a worker, or a test."""

    def report_progress(self, job: "RunningJob", progress: str) -> None: ...

    def note_finishing(self, job: "RunningJob") -> None: ...


class RunningJob:
    """One attempt of a job. `current_job()` returns it."""

    def __init__(self, server: Server, delivery: Mapping[str, Any], holder: Holder) -> None:
        self.id: str = delivery["id"]
        self.queue: str = delivery["queue"]
        self.headers: Mapping[str, str] = delivery["headers"] or {}
        self.task = self.headers.get("task", "")
        self.attempt: int = delivery["attempt"]
        """The number of this attempt, from 1."""
        self.max_attempts: int = delivery["max_attempts"]
        """How many attempts the job has in all, or -1 if there is no limit."""
        self.key: str | None = delivery["key"]
        self.bundle: str | None = delivery.get("bundle")
        """The name of the bundle of which the job is a member."""
        self.after: list[str] = delivery.get("after") or []
        """The names of the bundles that the job has waited for."""
        self._server = server
        self._delivery = delivery
        self._holder = holder
        self._dump_result: Callable[[object], str] = to_json
        self._why_canceled: str | None = None
        self._has_noticed = False
        self._has_finished = False
        self._progress: str | None = None
        # This is an Event that costs a tenth as much to make: it is held until the job is canceled.
        self._awake = threading.Lock()
        self._awake.acquire()

    def __repr__(self) -> str:
        return f"<RunningJob {self.id} of {self.task}, attempt {self.attempt}>"

    @property
    def is_last_attempt(self) -> bool:
        return 0 <= self.max_attempts <= self.attempt

    @property
    def canceled(self) -> bool:
        """Whether the task should stop: its job is canceled, out of time, or another worker's."""
        self._has_noticed = self._why_canceled is not None
        return self._has_noticed

    def sleep(self, duration: Duration) -> None:
        """Sleeps as `time.sleep` does, but raises `Canceled` as soon as the task should stop."""
        if self._awake.acquire(timeout=seconds("duration", duration)):
            self._awake.release()
        self._raise_if_canceled()

    def progress(self, progress: object) -> None:
        """Stores how far the job has got, as JSON of up to 4 KiB. `Job.status` shows it.

        This does not wait for the server, so call it as often as you like, in async tasks too. It
        raises `Canceled` if the task should stop.
        """
        self._raise_if_canceled()
        text = to_json(progress)
        if (size := len(text.encode())) > _MOST_PROGRESS_BYTES:
            raise ValueError(
                f"the progress is {size} bytes of JSON; use {_MOST_PROGRESS_BYTES} at most"
            )
        self._progress = text
        self._holder.report_progress(self, text)

    def finish(self, conn: object, result: object = None) -> None:
        """Marks the job as done in `conn`'s transaction, so that the task's writes commit once.

        Call it last in the transaction, since the lease is not extended from then on. It raises
        `LeaseLost` if the job is canceled or another worker's. From here on the transaction alone
        decides whether the job is done, and its result is `result`, whatever the task returns.
        """
        run(self._finish(conn, result))

    async def finish_async(self, conn: object, result: object = None) -> None:
        await run_async(self._finish(conn, result))

    @overload
    def bundle_results(self) -> list[Any]: ...
    @overload
    def bundle_results(self, kind: type[T]) -> list[T]: ...
    def bundle_results(self, kind: Any = Any) -> list[Any]:
        """Returns the results of the done jobs that this one has waited for, in the order of sending."""
        return run(_lookups.results(self._server, self.after, kind))

    @overload
    async def bundle_results_async(self) -> list[Any]: ...
    @overload
    async def bundle_results_async(self, kind: type[T]) -> list[T]: ...
    async def bundle_results_async(self, kind: Any = Any) -> list[Any]:
        return await run_async(_lookups.results(self._server, self.after, kind))

    def _finish(self, conn: object, result: object) -> Steps[None]:
        try:
            text = self._dump_result(result)
        except (TypeError, ValueError) as error:
            raise TypeError(f"give `finish` the result of task `{self.task}`: {error}") from None
        self._has_finished = True
        self._holder.note_finishing(self)
        row = {"queue": self.queue, "receipt": self._delivery["receipt"], "result": text}
        if self._server.actual.takes_connections():
            # The worker reports nothing more of a job that this transaction locks.
            if self._progress:
                report = [{**row, "progress": self._progress}]
                yield from _transactions.execute(self._server, conn, _transactions.EXTEND, report)
            yield from _transactions.execute(self._server, conn, _transactions.ACK, [row])
        else:
            ack = {"queue": self.queue, "receipt": row["receipt"], "result": json.loads(text)}
            yield from self._server.call("POST", "/api/commit", {"ack": [ack], "late": True})

    def _cancel(self, why: str) -> None:
        if self._why_canceled is None:
            self._why_canceled = why
            self._awake.release()

    def _raise_if_canceled(self) -> None:
        if self.canceled:
            raise Canceled(self._why_canceled)
