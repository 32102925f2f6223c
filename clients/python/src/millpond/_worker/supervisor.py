"""A worker's main process. It receives jobs, hands them to its crew, and drains on a signal."""

import asyncio
import itertools
import logging
import signal
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from .. import _schedules
from .._attempts import RELEASE, Settlement, release
from .._errors import DiskFull, Error, Unavailable
from .._server import Server
from .._steps import Steps, run_async
from . import set_up_logging
from .crew import Crew
from .held import HeldJob
from .loading import Description
from .options import WorkOptions
from .reporter import Reporter

log = logging.getLogger("millpond.worker")

# How often deadlines are looked at.
_TICK = 0.05
# A receive that is dropped as it is answered costs its jobs an attempt. So each waits only briefly,
# and a worker that drains lets its last one end.
_WAIT = 1
_MOST_RECEIVED = 10_000
_RETRY_PAUSE = 0.25
# A suspect that cannot run alone yet stays away for a second, so that it does not come straight back.
_RELEASE_SUSPECT = release(1)
# How long a worker whose jobs have all ended tries to settle them before it exits.
_TIME_TO_SETTLE = 10


def work(options: WorkOptions) -> int:
    """Runs a worker until it is told to stop, and returns its exit status."""
    set_up_logging(options.log_level)
    return asyncio.run(Supervisor(options).run())


class Supervisor:
    _server: Server
    _reporter: Reporter

    def __init__(self, options: WorkOptions) -> None:
        self._options = options
        self._crew = Crew(options, self)
        self._numbers = itertools.count()
        # The jobs that are leased, and have not started. Suspects wait for a process of their own.
        self._waiting: deque[HeldJob] = deque()
        self._suspects: deque[HeldJob] = deque()
        self._may_have_room = asyncio.Event()
        self._receiving: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None
        self._is_draining = False
        self._stop_jobs_at: float | None = None
        self._status = 0

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal)
        while not (self._is_draining and self._crew.has_ended):
            self._tick(time.monotonic())
            await asyncio.sleep(_TICK)
        if self._receiving:
            await asyncio.wait([self._receiving], timeout=_WAIT + 2)
            give_up_at = time.monotonic() + _TIME_TO_SETTLE
            while self._reporter.unsettled and time.monotonic() < give_up_at:
                await asyncio.sleep(_TICK)
            # A job whose task has called `finish` is done if the task's transaction commits,
            # whether or not the worker reports it. So such jobs are left out of the count.
            if count := sum(not job.is_finishing for job in self._reporter.unsettled):
                log.error("could not settle the last jobs, so %d may run again", count)
                return 1
        return self._status

    def on_ready(self, description: Description) -> None:
        if self._receiving or self._is_draining:
            return
        url, token, ca_cert = description["login"]
        self._server = Server(url, token, ca_cert, retry_for=0)
        self._reporter = Reporter(self._server, is_busy=lambda: self._crew.is_busy)
        self._reporting = self._in_background(self._reporter.run())
        self._receiving = self._in_background(self._serve(description))

    def on_ended(self, job: HeldJob, settlement: Settlement) -> None:
        self._reporter.settle(job, settlement)

    def on_change(self) -> None:
        now = time.monotonic()
        # The process may have been frozen, so nothing starts before the deadlines are looked at.
        for jobs, settlement in (self._waiting, RELEASE), (self._suspects, _RELEASE_SUSPECT):
            while jobs and (self._is_draining or now >= jobs[0].start_by):
                self._reporter.settle(jobs.popleft(), RELEASE if self._is_draining else settlement)
        while self._suspects and self._crew.start_alone(self._suspects[0], now):
            self._suspects.popleft()
        if self._waiting:
            self._crew.start(self._waiting, now)
        if self._receiving and self._room(now) > 0:
            self._may_have_room.set()

    def on_failure(self, error: BaseException) -> None:
        is_expected = isinstance(error, Error | RuntimeError)
        log.error("%s", error, exc_info=None if is_expected else error)
        self._status = 1
        self._drain()

    def _on_signal(self) -> None:
        if self._is_draining:
            self._status = 1
            self._stop_jobs_at = 0
            return
        running = self._crew.running
        waits = f" once {running} running jobs have ended. Signal again to stop and release them"
        log.info("stopping%s", waits if running else "")
        self._drain()

    def _drain(self) -> None:
        if not self._is_draining and self._options.grace is not None:
            self._stop_jobs_at = time.monotonic() + self._options.grace
        self._is_draining = True
        self._crew.close()
        self._may_have_room.set()
        self.on_change()

    def _tick(self, now: float) -> None:
        if self._stop_jobs_at is not None and now >= self._stop_jobs_at:
            self._crew.stop_all("the worker is shutting down", now)
        self._crew.tend(now)
        if self._receiving:
            self._reporter.look_for_work(now)
        self.on_change()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.on_failure(error)

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    def _room(self, now: float) -> int:
        """Returns how many jobs to ask for now."""
        # While reports do not get through, a receive could lease this worker's own jobs again.
        if self._reporter.is_behind(now):
            return 0
        room, ahead = self._crew.room(now) - len(self._waiting), self._crew.ahead(now)
        # Asking only when half of what was taken ahead has gone keeps the batches large.
        return min(room, _MOST_RECEIVED) if room >= ahead / 2 else 0

    async def _serve(self, app: Description) -> None:
        options = self._options
        queues = options.queues or app["queues"]
        if not queues:
            raise RuntimeError(
                f"{options.target} has no queue to serve; import the modules that declare its "
                "tasks in that one, or give --queues"
            )
        await self._persist(
            lambda: _schedules.apply(self._server, options.target, app["queues"], app["schedules"])
        )
        log.info(
            "%s serves %s at %s, %d jobs at a time%s",
            options.name,
            ", ".join(queues),
            self._server.endpoint,
            options.concurrency * options.processes,
            f". Its tasks: {', '.join(app['tasks'])}" * bool(app["tasks"]),
        )
        while not self._is_draining:
            self._may_have_room.clear()
            if self._room(time.monotonic()) > 0:
                await self._persist(lambda: self._receive(queues))
            else:
                await self._may_have_room.wait()

    def _receive(self, queues: list[str]) -> Steps[None]:
        asked_at = time.monotonic()
        if (room := self._room(asked_at)) <= 0:
            return
        request = {"queues": queues, "max": room, "wait": _WAIT, "worker": self._options.name}
        reply = yield from self._server.call("POST", "/api/receive", request, wait=_WAIT)
        now = time.monotonic()
        for delivery in reply["messages"]:
            if self._reporter.take_over(delivery, now):
                continue
            job = HeldJob(next(self._numbers), delivery, asked_at, now)
            self._reporter.hold(job)
            if job.is_last_attempt:
                self._crew.stop_taking_ahead(now)
            # With one job to a process, each is alone as it is.
            needs_spare = job.is_suspect and self._options.concurrency > 1
            (self._suspects if needs_spare else self._waiting).append(job)
        self.on_change()
        self._give_back_last_attempts(now)

    def _give_back_last_attempts(self, now: float) -> None:
        """Keeps no job waiting that would be dead, without having run, if the worker were killed."""
        waiting, self._waiting = self._waiting, deque()
        for job in waiting:
            if job.is_last_attempt and job.can_start(now):
                log.debug("giving back %s, which is on its last attempt and has no slot", job)
                self._reporter.settle(job, RELEASE)
            else:
                self._waiting.append(job)

    async def _persist(self, call: Callable[[], Steps[None]]) -> None:
        """Makes a call, again and again while the server is away, unless the worker is draining."""
        for failures in itertools.count():
            try:
                await run_async(call())
            except (Unavailable, DiskFull) as error:
                if failures == 0:
                    log.warning("will keep trying, but %s", error)
                if not self._is_draining:
                    await asyncio.sleep(_RETRY_PAUSE)
                if self._is_draining:
                    return
            else:
                return
