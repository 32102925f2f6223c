"""A runner process, as its supervisor sees it."""

import asyncio
import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from . import line
from .held import HeldJob
from .options import WorkOptions
from .pace import Pace

# How long a runner that was told to quit has for its exit handlers, which may send last reports.
_TIME_TO_QUIT = 5
_GATHERING = 0.001


class Process(asyncio.Protocol):
    def __init__(
        self,
        options: WorkOptions,
        is_spare: bool,
        on_messages: Callable[["Process", list[Any]], None],
    ) -> None:
        self.is_spare = is_spare
        """Whether it is kept for suspects, each of which it runs alone."""
        self.is_ready = False
        self.is_retired = False
        """Whether it gets no more jobs, and is to end once those that it has are over."""
        self.was_killed = False
        self.running: dict[int, HeldJob] = {}
        self.line: deque[HeldJob] = deque()
        """The jobs that the runner has, and has no slot for yet."""
        self.last_heard_at = 0.0
        self._options = options
        self._slots = 1 if is_spare else options.concurrency
        self._jobs_left = options.max_jobs_per_process or sys.maxsize
        self.pace = Pace()
        self._on_messages = on_messages
        self._unread: list[bytes] = []
        self._process: asyncio.subprocess.Process | None = None
        self._is_quitting = False

    @property
    def load(self) -> int:
        return len(self.running) + len(self.line)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self.running)

    def room(self, now: float) -> int:
        """Returns how many more jobs the runner could start soon."""
        return max(0, min(self._slots + self.pace.ahead(now) - self.load, self._jobs_left))

    def give(self, jobs: list[HeldJob], now: float) -> None:
        orders: list[object] = []
        for job in jobs:
            if has_slot := self.free_slots > 0:
                self._note_start(job, now)
            else:
                self.line.append(job)
            orders.append((job.number, None if has_slot else job.start_by, job.delivery))
        self.tell("run", orders)
        self._jobs_left -= len(jobs)
        self.is_retired |= self._jobs_left == 0

    def note_end(self, number: int, has_run: bool, now: float) -> HeldJob | None:
        """Returns the job that has ended, or None if it was taken back before."""
        if job := self.running.pop(number, None):
            if has_run:
                self.pace.note_end(job.started_at, now)
            if self.line:
                self._note_start(self.line.popleft(), now)
        return job

    def take_back(self, now: float) -> list[HeldJob]:
        """Removes and returns the jobs that have had no slot in time, and so will never start."""
        if all(now < job.start_by for job in self.line):
            return []
        # A slot that came free before `now` has been reported by now.
        self._read_all()
        late = [job for job in self.line if now >= job.start_by]
        self.line = deque(job for job in self.line if now < job.start_by)
        return late

    async def run(self) -> int:
        """Starts the runner, passes on all that it says, and returns its exit status."""
        loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        lifeline, our_lifeline = os.pipe()
        try:
            with theirs, io.FileIO(lifeline):
                descriptors = [theirs.fileno(), lifeline]
                # In a session of its own, the runner gets no Ctrl-C, and can be killed together
                # with all that its tasks have started.
                self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "millpond._worker.runner", *map(str, descriptors)),
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            if self.was_killed:
                self.kill()
            self._channel, _ = await loop.create_unix_connection(
                lambda: self, sock=self._socket.dup()
            )
            options, path = self._options, list(map(str, sys.path))
            self.tell("load", options.target, path, options.log_level, self._slots)
            status = await self._process.wait()
            self.is_retired = True
            self._channel.abort()
            # Jobs that ended just before the process did must count as ended.
            self._read_all()
            return status
        finally:
            self._signal_group()
            self._socket.close()
            os.close(our_lifeline)

    def data_received(self, data: bytes) -> None:
        self._take(data)
        if len(self.line) > self._slots:
            # The runner has work in hand, so its reports can gather, which saves wake-ups.
            self._channel.pause_reading()
            asyncio.get_running_loop().call_later(_GATHERING, self._channel.resume_reading)

    def connection_lost(self, error: Exception | None) -> None:
        # The process is ending, or it has closed the socket and so is of no more use.
        self.is_retired |= self.is_ready
        asyncio.get_running_loop().call_later(_TIME_TO_QUIT, self._kill_if_running)

    def tell(self, *message: object) -> None:
        if not self._channel.is_closing():
            self._channel.write(line(*message))

    def retire(self) -> None:
        self.is_retired = True
        if self.line:
            self.tell("hold")

    def quit(self) -> None:
        if not self._is_quitting:
            self._is_quitting = True
            self.tell("quit")
            asyncio.get_running_loop().call_later(_TIME_TO_QUIT, self._kill_if_running)

    def kill(self) -> None:
        self.was_killed = self.is_retired = True
        self._kill_if_running()

    def _note_start(self, job: HeldJob, now: float) -> None:
        job.started_at = now
        self.running[job.number] = job

    def _read_all(self) -> None:
        parts = []
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                parts.append(data)
        self._take(b"".join(parts))

    def _take(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = b"".join([*self._unread, lines]).replace(b"\n", b",")
            self._unread = [rest]
            self._on_messages(self, json.loads(b"[%s]" % lines))
        else:
            self._unread.append(rest)

    def _kill_if_running(self) -> None:
        if self._process and self._process.returncode is None:
            self._signal_group()

    def _signal_group(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" * (status == -signal.SIGKILL)
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
