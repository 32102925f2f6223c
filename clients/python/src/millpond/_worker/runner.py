"""A process that runs tasks: async ones on its main thread's loop, and plain ones on threads."""

import asyncio
import contextlib
import contextvars
import faulthandler
import fcntl
import io
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from .. import _attempts
from .._app import App
from .._attempts import RELEASE, Handler, Settlement
from .._errors import UnknownTask
from .._running import RunningJob
from . import line, set_up_logging
from .interrupts import Interruptible
from .loading import describe, load_app


class _Job(RunningJob):
    """A job, and where it runs."""

    number: int
    start_by: float | None
    handler: Handler
    async_task: "asyncio.Task[Any] | None" = None
    thread: Interruptible


class _NoTask:
    """The handler of a job whose task the app does not have."""

    is_async = False
    _hooks = ()

    def _call(self, job: RunningJob) -> NoReturn:
        raise UnknownTask

    def _dump_result(self, result: object) -> NoReturn:
        raise UnknownTask


class Runner:
    def __init__(self, app: App, channel: socket.socket, concurrency: int) -> None:
        self._app = app
        self._channel = channel
        self._channel_lock = threading.Lock()
        self._jobs: dict[int, _Job] = {}
        self._is_holding = False

        self._slots_lock = threading.Lock()
        """Guards the three fields below."""
        self._line: deque[_Job] = deque()
        self._free_slots = concurrency
        self._idle_threads = 0

        self._for_idle_threads: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._async_tasks: set[asyncio.Task[None]] = set()

    async def serve(self, orders: Iterable[bytes]) -> None:
        self._loop = asyncio.get_running_loop()
        self._quit = asyncio.Event()
        self._tell("ready", describe(self._app))
        threading.Thread(target=self._obey, args=[orders], name="millpond", daemon=True).start()
        await self._quit.wait()

    def report_progress(self, job: RunningJob, progress: str) -> None:
        assert isinstance(job, _Job)
        self._tell("progress", job.number, progress)

    def note_finishing(self, job: RunningJob) -> None:
        assert isinstance(job, _Job)
        self._tell("finishing", job.number)

    def _obey(self, orders: Iterable[bytes]) -> None:
        try:
            for order in orders:
                match json.loads(order):
                    case ["run", jobs]:
                        self._add(jobs)
                    case ["hold"]:
                        self._is_holding = True
                    case ["cancel", number, why] if job := self._jobs.get(number):
                        self._cancel(job, why)
                    case ["interrupt", number] if job := self._jobs.get(number):
                        self._interrupt(job)
                    case ["quit"]:
                        self._loop.call_soon_threadsafe(self._quit.set)
                        return
        except ConnectionError:
            pass
        except BaseException:  # noqa: BLE001 - the supervisor replaces a runner that has ended
            traceback.print_exc()
        _end_process_group()

    def _add(self, orders: list[tuple[int, float | None, Mapping[str, Any]]]) -> None:
        jobs = []
        for number, start_by, delivery in orders:
            job = self._jobs[number] = _Job(self._app._server, delivery, self)
            job.number, job.start_by, job.thread = number, start_by, Interruptible()
            job.handler = self._app._handler(job.task) or _NoTask()
            jobs.append(job)
        with self._slots_lock:
            self._line += jobs
            count = min(self._free_slots, len(self._line))
            self._free_slots -= count
            jobs = [self._line.popleft() for _ in range(count)]
        for job in jobs:
            self._start(job)

    def _end(self, job: _Job, settlement: Settlement) -> _Job | None:
        """Reports a job's end, and returns the job that gets its slot."""
        del self._jobs[job.number]
        self._tell("ended", job.number, *settlement)
        with self._slots_lock:
            if self._line:
                return self._line.popleft()
            self._free_slots += 1
            return None

    def _is_too_late(self, job: _Job) -> bool:
        return job.start_by is not None and (self._is_holding or time.monotonic() >= job.start_by)

    def _start(self, job: _Job) -> None:
        if job.handler.is_async:
            self._loop.call_soon_threadsafe(self._start_async, job)
            return
        with self._slots_lock:
            needs_thread = self._idle_threads == 0
            self._idle_threads -= not needs_thread
        self._for_idle_threads.put(job)
        if needs_thread:
            threading.Thread(target=self._run_plain_jobs, daemon=True).start()

    def _run_plain_jobs(self) -> None:
        try:
            while True:
                job: _Job | None = self._for_idle_threads.get()
                while job and not job.handler.is_async:
                    job = self._end(
                        job, RELEASE if self._is_too_late(job) else self._run_plain(job)
                    )
                with self._slots_lock:
                    self._idle_threads += 1
                if job:
                    self._start(job)
        except BaseException:  # noqa: BLE001 - a job that is never reported would be kept for ever
            traceback.print_exc()
            _end_process_group()

    def _run_plain(self, job: _Job) -> Settlement:
        # An interrupt comes only between `enter` and `leave`. So it is raised within the outer
        # `try`, and never in the code that reports the job or runs the next.
        settlement = None
        try:
            try:
                job.thread.enter()
                settlement = contextvars.Context().run(_attempts.call, job.handler, job)
            finally:
                job.thread.leave()
        except BaseException as error:  # noqa: BLE001 - even `sys.exit` fails only its own job
            settlement = settlement or _attempts.fail(job, error)
        return settlement

    def _start_async(self, job: _Job) -> None:
        # The loop keeps only a weak reference to a task.
        task = self._loop.create_task(self._run_async(job))
        self._async_tasks.add(task)
        task.add_done_callback(self._async_tasks.discard)

    async def _run_async(self, job: _Job) -> None:
        job.async_task = asyncio.current_task()
        try:
            is_too_late = self._is_too_late(job)
            settlement = RELEASE if is_too_late else await _attempts.call_async(job.handler, job)
        except BaseException as error:  # noqa: BLE001 - even `sys.exit` fails only its own job
            settlement = _attempts.fail(job, error)
        job.async_task = None
        if following := self._end(job, settlement):
            # A task would inherit this job's context.
            start = self._start_async if following.handler.is_async else self._start
            contextvars.Context().run(start, following)

    def _cancel(self, job: _Job, why: str) -> None:
        job._cancel(why)
        if job.handler.is_async:
            self._loop.call_soon_threadsafe(lambda: job.async_task and job.async_task.cancel(why))

    def _interrupt(self, job: _Job) -> None:
        if job.handler.is_async:
            # The task has been canceled already. What is left to show is that the loop still turns.
            self._loop.call_soon_threadsafe(self._tell, "alive", job.number)
            return
        self._tell("alive", job.number)
        threading.Thread(target=self._interrupt_thread, args=[job], daemon=True).start()

    def _interrupt_thread(self, job: _Job) -> None:
        # A task that has noticed is cleaning up, which an exception would cut short.
        if not job._has_noticed and (stack := job.thread.stack()):
            _attempts.log.warning("%s %s has to stop, and is at:\n%s", job.task, job.id, stack)
            if job.thread.interrupt(is_wanted=lambda: not job._has_noticed):
                self._tell("interrupted")

    def _tell(self, *message: object) -> None:
        data = line(*message)
        # Without its supervisor the process is about to be killed, so there is nobody to tell.
        with self._channel_lock, contextlib.suppress(ConnectionError):
            self._channel.sendall(data)


def _end_process_group() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("SIGKILL has ended this process")


def _end_with(lifeline: int) -> None:
    """Has Linux end this process group when the supervisor's end of the pipe `lifeline` closes.

    The kernel then sends SIGIO, which kills even while a task holds the interpreter lock. Other
    systems ignore that signal, and there the runner ends when it reads the end of its orders.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _leave_signals_to_supervisor() -> None:
    """Has this process outlast a SIGTERM to all of a service's processes, as systemd sends it.

    A handler that does nothing is not inherited by programs that tasks start, as SIG_IGN would be.
    A forked child does inherit it. So the signals stay blocked there until the child has its usual
    handlers back, or a `terminate` right after the fork would be lost.
    """

    def do_nothing(*_: object) -> None:
        pass

    usual = {it: signal.signal(it, do_nothing) for it in (signal.SIGTERM, signal.SIGINT)}
    forking_thread = threading.local()

    def block() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, usual)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def restore_and_unblock() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is do_nothing:
                signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_and_unblock)


def main(channel_fd: int, lifeline: int) -> None:
    _leave_signals_to_supervisor()
    _end_with(lifeline)
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    for descriptor in (channel_fd, lifeline):
        os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=channel_fd)
    orders = channel.makefile("rb")
    _, target, sys.path[:], log_level, concurrency = json.loads(orders.readline())
    app = load_app(target)
    set_up_logging(log_level)
    asyncio.run(Runner(app, channel, concurrency).serve(orders))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
