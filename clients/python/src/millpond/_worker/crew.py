"""A worker's runner processes: keeps enough of them alive, and starts and stops jobs in them.

A job is stopped in three steps: its task is told, then interrupted, and then its process is
retired. A retired process gets no more jobs, and is killed once its other jobs have ended. Those
are not waited for if the stopped job is exclusive, or if the runner has not answered the interrupt.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from typing import Any, Protocol

from .._attempts import RELEASE, Settlement, nack
from .held import CRASH, HeldJob
from .loading import Description
from .options import WorkOptions
from .process import Process, describe_exit

log = logging.getLogger("millpond.worker")

_RESTART_PAUSE = 1.0
# How long a process for suspects is kept with nothing to do.
_SPARE_TIME = 60


class Listener(Protocol):
    def on_ready(self, description: Description) -> None: ...

    def on_ended(self, job: HeldJob, settlement: Settlement) -> None: ...

    def on_change(self) -> None:
        """Slots may have come free."""

    def on_failure(self, error: BaseException) -> None: ...


class Crew:
    def __init__(self, options: WorkOptions, listener: Listener) -> None:
        self._options = options
        self._listener = listener
        self._processes: dict[Process, asyncio.Task[None]] = {}
        self._has_loaded = False
        self._restart_at = 0.0
        self._is_closing = False

    @property
    def has_ended(self) -> bool:
        return not self._processes

    @property
    def running(self) -> int:
        return sum(len(process.running) for process in self._processes)

    @property
    def is_busy(self) -> bool:
        """Whether jobs are waiting for slots."""
        return any(process.line for process in self._processes)

    def ahead(self, now: float) -> int:
        return sum(process.pace.ahead(now) for process in self._open(is_spare=False))

    def room(self, now: float) -> int:
        """Returns how many more jobs could start soon."""
        room = sum(it.room(now) for it in self._open(is_spare=False) if it.is_ready)
        # A process that is on its way out shares the slots with the one that replaces it.
        ordinary = [it for it in self._processes if not it.is_spare]
        if any(it.is_retired and it.load for it in ordinary):
            busy = sum(it.load - sum(map(_is_stuck, it.running.values())) for it in ordinary)
            return max(0, min(room, self._options.concurrency * self._options.processes - busy))
        return room

    def start(self, jobs: deque[HeldJob], now: float) -> None:
        """Takes the first of `jobs`, as far as there is room, and shares them out evenly."""
        rooms = {it: it.room(now) for it in self._open(is_spare=False) if it.is_ready}
        slots = {it: it.free_slots for it in rooms}
        shares: dict[Process, list[HeldJob]] = defaultdict(list)
        for _ in range(min(len(jobs), self.room(now))):
            if not jobs[0].can_start(now):
                break
            process = max(rooms, key=lambda it: (min(slots[it], rooms[it]) > 0, rooms[it]))
            if jobs[0].is_last_attempt and slots[process] <= 0:
                break
            rooms[process] -= 1
            slots[process] -= 1
            shares[process].append(jobs.popleft())
        for process, share in shares.items():
            process.give(share, now)

    def stop_taking_ahead(self, now: float) -> None:
        for process in self._processes:
            process.pace.pause(now)

    def start_alone(self, job: HeldJob, now: float) -> bool:
        """Starts a suspect in a process with no other job, and returns whether it could."""
        spares = self._open(is_spare=True)
        idle = next((it for it in spares if not it.load), None)
        if not idle and len(spares) < self._options.processes and now >= self._restart_at:
            self._add_process(is_spare=True)
        if not (idle and idle.is_ready and job.can_start(now)):
            return False
        idle.give([job], now)
        return True

    def close(self) -> None:
        """Lets each process end once its running jobs have."""
        self._is_closing = True
        for process in self._processes:
            process.retire()
            if not process.is_ready:
                process.kill()

    def stop_all(self, why: str, now: float) -> None:
        for process in self._processes:
            for job in process.running.values():
                if not job.stop:
                    job.begin_stop(why, now, is_shutdown=True)
                    process.tell("cancel", job.number, why)

    def tend(self, now: float) -> None:
        """Acts on the deadlines that have passed, and ends and starts processes."""
        for process in list(self._processes):
            for job in process.take_back(now):
                self._listener.on_ended(job, RELEASE)
            for job in process.running.values():
                self._stop_if_due(process, job, now)
            is_idle = process.is_ready and not process.load
            if process.is_spare and is_idle and now > process.last_heard_at + _SPARE_TIME:
                process.is_retired = True
            if process.is_retired and is_idle:
                process.quit()
            elif (
                process.is_retired
                and process.load
                and all(map(_is_stuck, process.running.values()))
            ):
                process.kill()
        if not self._is_closing and now >= self._restart_at:
            for _ in range(self._options.processes - len(self._open(is_spare=False))):
                self._add_process(is_spare=False)

    def _open(self, is_spare: bool) -> list[Process]:
        return [it for it in self._processes if not it.is_retired and it.is_spare == is_spare]

    def _stop_if_due(self, process: Process, job: HeldJob, now: float) -> None:
        if job.stop is None and (why := job.reason_to_stop(now)):
            job.begin_stop(why, now, is_shutdown=False)
            process.tell("cancel", job.number, why)
        if job.stop and job.stop.interrupt_at is not None and now >= job.stop.interrupt_at:
            job.stop.interrupt_at = None
            process.tell("interrupt", job.number)
        elif job.stop and now >= job.stop.give_up_at and not job.stop.is_given_up:
            job.stop.is_given_up = True
            log.warning("%s does not stop, though %s; replacing its process", job, job.stop.why)
            process.retire()
            if not job.stop.is_runner_alive or (job.is_exclusive and not job.stop.is_shutdown):
                process.kill()

    def _add_process(self, is_spare: bool) -> None:
        process = Process(self._options, is_spare, self._on_messages)
        self._processes[process] = asyncio.create_task(self._watch(process))

    async def _watch(self, process: Process) -> None:
        try:
            ending = describe_exit(await process.run())
        except OSError as error:
            ending = f"could not be started: {error}"
        del self._processes[process]
        now = time.monotonic()
        if not process.is_ready and not self._is_closing:
            self._restart_at = now + _RESTART_PAUSE
            error_text = f"cannot load {self._options.target}: its process {ending}"
            if self._has_loaded:
                log.error("%s. Trying again", error_text)
            else:
                self._listener.on_failure(RuntimeError(error_text))
        for job in process.running.values():
            if job.stop:
                settlement = nack(f"the task was killed, since {job.stop.why}")
            elif process.was_killed:
                log.warning("%s was killed with its process, and will run again", job)
                settlement = RELEASE
            else:
                others = f", and {len(process.running) - 1} more" * (len(process.running) > 1)
                log.error("%s %s while it ran %s%s", CRASH, ending, job, others)
                settlement = nack(f"{CRASH} {ending} while it ran this job{others}")
            self._end(job, settlement)
        for job in process.line:
            self._end(job, RELEASE)
        self.tend(now)
        self._listener.on_change()

    def _on_messages(self, process: Process, messages: list[Any]) -> None:
        now = process.last_heard_at = time.monotonic()
        for message in messages:
            match message:
                case ["ended", number, verb, fields]:
                    settlement = Settlement(verb, fields)
                    if job := process.note_end(number, settlement != RELEASE, now):
                        self._end(job, settlement)
                case ["ready", description]:
                    process.is_ready = self._has_loaded = True
                    self._listener.on_ready(description)
                # A thread that a task has left behind can still speak of a job that has ended.
                case ["progress", number, progress] if job := process.running.get(number):
                    job.progress = progress
                case ["finishing", number] if job := process.running.get(number):
                    job.is_finishing = True
                case ["alive", number] if (job := process.running.get(number)) and job.stop:
                    job.stop.is_runner_alive = True
                case ["interrupted"]:
                    process.retire()
        self._listener.on_change()

    def _end(self, job: HeldJob, settlement: Settlement) -> None:
        if job.stop and job.stop.is_shutdown and settlement.verb == "nack":
            settlement = RELEASE
        self._listener.on_ended(job, settlement)


def _is_stuck(job: HeldJob) -> bool:
    return job.stop is not None and job.stop.is_given_up
