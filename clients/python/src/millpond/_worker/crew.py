"""A worker's runner processes: keeps enough of them alive, and starts and stops jobs in them.

A job is stopped in three steps: its task is told, then interrupted, and then its process is
retired. A retired process gets no more jobs, and is killed once its other jobs have ended. It is
killed at once if the job is exclusive, or if not even the interrupt got through.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator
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

    def on_ended(self, job: HeldJob, settlement: Settlement, now: float) -> None: ...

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

    def running(self) -> Iterator[HeldJob]:
        return (job for process in self._processes for job in process.jobs.values())

    def free_slots(self) -> int:
        """Returns how many more jobs could start now."""
        concurrency = self._options.concurrency
        in_processes, in_all = 0, concurrency * self._options.processes
        for process in self._processes:
            if not process.is_retired:
                in_all -= len(process.jobs)
                if process.is_ready and not process.is_spare:
                    in_processes += self._room_in(process)
            else:
                in_all -= sum(not job.stop for job in process.jobs.values())
        return min(in_processes, in_all)

    def start(self, jobs: deque[HeldJob], now: float) -> None:
        """Takes and starts the first of `jobs`, as far as there are slots, the emptiest first."""
        processes = [it for it in self._open(is_spare=False) if it.is_ready]
        started: dict[Process, list[object]] = {}
        for _ in range(min(len(jobs), self.free_slots())):
            if not jobs[0].can_start(now):
                break
            process = max(processes, key=self._room_in) if processes[1:] else processes[0]
            started.setdefault(process, []).append(self._assign(jobs.popleft(), process, now))
        for process, orders in started.items():
            process.tell("run", orders)

    def start_alone(self, job: HeldJob, now: float) -> bool:
        """Starts a suspect in a process with no other job, and returns whether it could."""
        spares = self._open(is_spare=True)
        idle = next((it for it in spares if not it.jobs), None)
        if not idle and len(spares) < self._options.processes and now >= self._restart_at:
            self._add_process(is_spare=True)
        if not (idle and idle.is_ready and self.free_slots() > 0 and job.can_start(now)):
            return False
        idle.tell("run", [self._assign(job, idle, now)])
        return True

    def close(self) -> None:
        """Lets each process end once its jobs have."""
        self._is_closing = True
        for process in self._processes:
            process.is_retired = True

    def stop_all(self, why: str, now: float) -> None:
        for process in self._processes:
            for job in process.jobs.values():
                if not job.stop:
                    job.begin_stop(why, now, is_shutdown=True)
                    process.tell("cancel", job.number, why)

    def tend(self, now: float) -> None:
        """Acts on the deadlines that have passed, and ends and starts processes."""
        for process in self._processes:
            for job in process.jobs.values():
                self._stop_if_due(process, job, now)
            is_idle = process.is_ready and not process.jobs
            if process.is_spare and is_idle and now > process.idle_since + _SPARE_TIME:
                process.is_retired = True
            if process.is_retired and not process.jobs:
                process.quit()
            elif process.is_retired and all(_is_stuck(job) for job in process.jobs.values()):
                process.kill()
        if not self._is_closing and now >= self._restart_at:
            for _ in range(self._options.processes - len(self._open(is_spare=False))):
                self._add_process(is_spare=False)

    def _open(self, is_spare: bool) -> list[Process]:
        return [it for it in self._processes if not it.is_retired and it.is_spare == is_spare]

    def _room_in(self, process: Process) -> int:
        room = self._options.concurrency - len(process.jobs)
        most = self._options.max_jobs_per_process
        return room if most is None else min(room, most - process.jobs_started)

    def _assign(self, job: HeldJob, process: Process, now: float) -> object:
        job.started_at = now
        process.jobs[job.number] = job
        process.jobs_started += 1
        if process.jobs_started == self._options.max_jobs_per_process:
            process.is_retired = True
        return job.number, job.delivery

    def _stop_if_due(self, process: Process, job: HeldJob, now: float) -> None:
        if job.stop is None:
            if why := job.reason_to_stop(now):
                job.begin_stop(why, now, is_shutdown=False)
                process.tell("cancel", job.number, why)
        elif job.stop.interrupt_at is not None:
            if now >= job.stop.interrupt_at:
                job.stop.interrupt_at = None
                process.tell("interrupt", job.number)
        elif now >= job.stop.give_up_at and not job.stop.is_given_up:
            job.stop.is_given_up = process.is_retired = True
            log.warning("%s does not stop, though %s; replacing its process", job, job.stop.why)
            if job.is_exclusive or not job.stop.was_interrupted:
                process.kill()

    def _add_process(self, is_spare: bool) -> None:
        process = Process(self._on_messages, is_spare)
        self._processes[process] = asyncio.create_task(self._watch(process))

    async def _watch(self, process: Process) -> None:
        try:
            ending = describe_exit(await process.run(self._options.target, self._options.log_level))
        except OSError as error:
            ending = f"could not be started: {error}"
        del self._processes[process]
        now = time.monotonic()
        if not process.is_ready and not process.was_killed:
            self._restart_at = now + _RESTART_PAUSE
            error_text = f"cannot load {self._options.target}: its process {ending}"
            if self._has_loaded:
                log.error("%s. Trying again", error_text)
            else:
                self._listener.on_failure(RuntimeError(error_text))
        for job in process.jobs.values():
            if job.stop:
                settlement = nack(f"the task was killed, since {job.stop.why}")
            elif process.was_killed:
                log.warning("%s was killed with its process, and will run again", job)
                settlement = RELEASE
            else:
                others = f", and {len(process.jobs) - 1} more" * (len(process.jobs) > 1)
                log.error("%s %s while it ran %s%s", CRASH, ending, job, others)
                settlement = nack(f"{CRASH} {ending} while it ran this job{others}")
            self._end(job, settlement, now)
        self.tend(now)
        self._listener.on_change()

    def _on_messages(self, process: Process, messages: list[Any]) -> None:
        now = process.idle_since = time.monotonic()
        for message in messages:
            match message:
                case ["ended", number, verb, fields]:
                    self._end(process.jobs.pop(number), Settlement(verb, fields), now)
                case ["ready", description]:
                    process.is_ready = self._has_loaded = True
                    self._listener.on_ready(description)
                # A thread that a task has left behind can still speak of a job that has ended.
                case ["progress", number, progress] if job := process.jobs.get(number):
                    job.progress = progress
                case ["finishing", number] if job := process.jobs.get(number):
                    job.is_finishing = True
                case ["interrupted", number] if (job := process.jobs.get(number)) and job.stop:
                    job.stop.was_interrupted = True
        self._listener.on_change()

    def _end(self, job: HeldJob, settlement: Settlement, now: float) -> None:
        if job.stop and job.stop.is_shutdown and settlement.verb == "nack":
            settlement = RELEASE
        self._listener.on_ended(job, settlement, now)


def _is_stuck(job: HeldJob) -> bool:
    return job.stop is not None and job.stop.is_given_up
