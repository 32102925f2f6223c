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
from collections.abc import Callable
from typing import Any

from . import line
from .held import HeldJob

# How long a runner that was told to quit has for its exit handlers, which may send last reports.
_TIME_TO_QUIT = 5


class Process(asyncio.Protocol):
    def __init__(self, on_messages: Callable[["Process", list[Any]], None], is_spare: bool) -> None:
        self.is_spare = is_spare
        """Whether it is kept for suspects, each of which it runs alone."""
        self.is_ready = False
        self.is_retired = False
        """Whether it gets no more jobs, and is to end once those that it has are over."""
        self.was_killed = False
        self.jobs: dict[int, HeldJob] = {}
        self.jobs_started = 0
        self.idle_since = 0.0
        self._on_messages = on_messages
        self._unread: list[bytes] = []
        self._process: asyncio.subprocess.Process | None = None
        self._is_quitting = False

    async def run(self, target: str, log_level: str) -> int:
        """Starts the runner, passes on all that it says, and returns its exit status."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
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
            self._channel, _ = await loop.create_unix_connection(lambda: self, sock=ours.dup())
            self.tell("load", target, list(map(str, sys.path)), log_level)
            status = await self._process.wait()
            self._channel.abort()
            # Jobs that ended just before the process did must count as ended.
            with contextlib.suppress(OSError):
                while data := ours.recv(1 << 16):
                    self.data_received(data)
            return status
        finally:
            self._signal_group()
            ours.close()
            os.close(our_lifeline)

    def data_received(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = b"".join([*self._unread, lines]).replace(b"\n", b",")
            self._unread.clear()
            self._on_messages(self, json.loads(b"[%s]" % lines))
        self._unread.append(rest)

    def connection_lost(self, error: Exception | None) -> None:
        # The process is ending, or it has closed the socket and so is of no more use.
        self.is_retired = True
        asyncio.get_running_loop().call_later(_TIME_TO_QUIT, self._kill_if_running)

    def tell(self, *message: object) -> None:
        if not self._channel.is_closing():
            self._channel.write(line(*message))

    def quit(self) -> None:
        if not self.is_ready:
            self.kill()
        elif not self._is_quitting:
            self._is_quitting = True
            self.tell("quit")
            asyncio.get_running_loop().call_later(_TIME_TO_QUIT, self._kill_if_running)

    def kill(self) -> None:
        self.was_killed = self.is_retired = True
        self._kill_if_running()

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
