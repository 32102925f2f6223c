"""Tells the server about the worker's jobs: extends their leases, and settles them.

One request is in flight at a time, and all that gathers meanwhile shares the next. All is sent with
`late` and repeated until it is answered, so work that went on through an outage is not done twice.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from .. import _attempts
from .._attempts import Settlement
from .._errors import DiskFull, Error, Unavailable
from .._server import Server
from .._steps import run_async
from .held import HeldJob

log = logging.getLogger("millpond.worker")

_MOST_ENTRIES = 5000
_MOST_CHARACTERS = 4 << 20
_RETRY_PAUSE = 0.25
# While the worker has jobs waiting, settlements gather for this long. Nobody waits for them then.
_LINGER = 0.005
# Each report of progress is a write, so a job's are sent at most this often.
_PROGRESS_INTERVAL = 0.2
# A connection can die without a word, and an extension has to get through well within a lease.
_TIMEOUT = 10


class Reporter:
    def __init__(self, server: Server, is_busy: Callable[[], bool]) -> None:
        self._server = server
        self._is_busy = is_busy
        self._held: set[HeldJob] = set()
        self._to_settle: deque[tuple[HeldJob, Settlement]] = deque()
        self._locked: list[tuple[HeldJob, Settlement]] = []
        """The settlements whose jobs an open transaction holds. They hold up nothing else."""
        self._to_extend: set[HeldJob] = set()
        self._wake = asyncio.Event()
        self._unanswered_since: float | None = None
        self._progress_at = 0.0
        self._overdue_at = math.inf
        """When the first lease will have missed an extension, or earlier. Each look renews this."""

    @property
    def unsettled(self) -> list[HeldJob]:
        return [job for job, _ in [*self._to_settle, *self._locked]]

    def is_behind(self, now: float) -> bool:
        """Returns whether leases may have lapsed: the server is silent, or this process stood still."""
        is_unanswered = now > (self._unanswered_since or math.inf) + _RETRY_PAUSE
        return is_unanswered or now > self._overdue_at

    def hold(self, job: HeldJob) -> None:
        self._held.add(job)
        self._overdue_at = min(self._overdue_at, job.overdue_at)

    def take_over(self, delivery: dict[str, Any], now: float) -> bool:
        """Returns whether `delivery` is the next attempt of a held job, which then goes on as that."""
        return "suspect" in delivery and any(job.take_over(delivery, now) for job in self._held)

    def settle(self, job: HeldJob, settlement: Settlement) -> None:
        self._held.discard(job)
        self._to_extend.discard(job)
        self._to_settle.append((job, settlement))
        self._wake.set()

    def look_for_work(self, now: float) -> None:
        """Has the leases extended that are due, together with those that are halfway to that."""
        jobs = [job for job in self._held if not job.refusal and not job.is_finishing]
        unreported = [*jobs, *(job for job, _ in self._to_settle)]
        self._overdue_at = min((job.overdue_at for job in unreported), default=math.inf)
        if any(job.extend_at <= now for job in jobs):
            self._to_extend.update(job for job in jobs if job.extend_at <= now + job.interval / 2)
        if now >= self._progress_at and (moved := [job for job in jobs if job.progress]):
            self._progress_at = now + _PROGRESS_INTERVAL
            self._to_extend.update(moved)
        if self._to_extend:
            self._wake.set()

    async def run(self) -> None:
        is_failing = False
        while True:
            await self._wake.wait()
            if self._is_busy():
                await asyncio.sleep(_LINGER)
            self._wake.clear()
            self._unanswered_since = self._unanswered_since or time.monotonic()
            try:
                await self._report()
            except (Unavailable, DiskFull) as error:
                if not is_failing:
                    log.warning("cannot report on jobs, and will keep trying: %s", error)
                is_failing = True
                await asyncio.sleep(_RETRY_PAUSE)
            else:
                is_failing, self._unanswered_since = False, None
            if is_failing or self._to_settle or self._to_extend:
                self._wake.set()

    async def _report(self) -> None:
        settlements, characters = [], 0
        for job, settlement in self._to_settle:
            settlements.append((job, settlement))
            characters += len(settlement.fields)
            if len(settlements) >= _MOST_ENTRIES or characters >= _MOST_CHARACTERS:
                break
        # A job's last progress has to arrive before the job ends.
        jobs = [*self._to_extend, *(job for job, _ in settlements if job.progress)]
        jobs = [job for job in jobs if not job.is_finishing]
        for start in range(0, len(jobs), _MOST_ENTRIES):
            await self._extend(jobs[start : start + _MOST_ENTRIES])
        self._to_extend.clear()
        if settlements:
            await self._settle(settlements)
            for _ in settlements:
                self._to_settle.popleft()

    async def _extend(self, jobs: list[HeldJob]) -> None:
        asked_at, reports = time.monotonic(), [job.progress for job in jobs]
        receipts = [job.receipt for job in jobs]
        fields = [f',"progress":{report}' if report else "" for report in reports]
        try:
            outcomes = await self._call(zip(["extend"] * len(jobs), jobs, fields, strict=True))
        except DiskFull:
            if not any(reports):
                raise
            outcomes = {}
        for job, report in zip(jobs, reports, strict=True):
            if job.progress is report:
                job.progress = None
        for job, receipt, outcome in zip(jobs, receipts, outcomes.get("extend", ()), strict=False):
            # A job that has gone on as its next attempt meanwhile has another lease.
            if job.receipt == receipt:
                job.note_extension(outcome, asked_at)

    async def _settle(self, settlements: list[tuple[HeldJob, Settlement]]) -> None:
        outcomes = await self._call((it.verb, job, it.fields) for job, it in settlements)
        for verb, of_verb in outcomes.items():
            sent = (pair for pair in settlements if pair[1].verb == verb)
            for outcome, (job, settlement) in zip(of_verb, sent, strict=False):
                if outcome == "locked":
                    if not self._locked:
                        asyncio.get_running_loop().call_later(_RETRY_PAUSE, self._retry_locked)
                    self._locked.append((job, settlement))
                elif outcome == "lease_lost" and verb == "ack":
                    log.warning("%s succeeded after its lease was lost, and may run again", job)

    def _retry_locked(self) -> None:
        for job, settlement in self._locked:
            # Each try keeps a locked job's lease alive, so the worker is not behind with it.
            job.extend_at = time.monotonic() + job.interval
            self.settle(job, settlement)
        self._locked.clear()

    async def _call(self, entries: Iterable[tuple[str, HeldJob, str]]) -> dict[str, Any]:
        """Returns the outcomes by verb, or none if the server refuses the request for good."""
        request = _attempts.report(
            (verb, it.queue, it.receipt, fields) for verb, it, fields in entries
        )
        try:
            call = self._server.call("POST", "/api/receive", request, timeout=_TIMEOUT)
            return dict((await run_async(call))["results"])
        except (Unavailable, DiskFull):
            raise
        except Error as error:
            log.error("a report has failed, so its jobs may run again: %s", error)
            await asyncio.sleep(_RETRY_PAUSE)
            return {}
