"""Starts and stops millpond servers and private PostgreSQL clusters for the Python suites.

The variable BINARY names the millpond binary to run.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from email.message import Message
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing import Self

ROOT = Path(__file__).parents[1]
POSTGRES_SCRIPT = ROOT / "scripts/postgres"
# How many seconds a test waits for a reply or a condition before it fails.
TIMEOUT = 30

T = TypeVar("T")

_ports_given_out: set[int] = set()


class Refused(Exception):
    """An error reply from the server. The arguments are the error's code and its message."""


def eventually(look: Callable[[], T]) -> T:
    """Returns the first true value that `look` gives, and fails if there is none within TIMEOUT."""
    give_up_at = time.monotonic() + TIMEOUT
    while not (found := look()):
        assert time.monotonic() < give_up_at, "what the test waits for does not happen"
        time.sleep(0.02)
    return found


def free_port() -> int:
    """Returns a free port on loopback that this process has not chosen before.

    The port is below the range that the system assigns, so it stays free while its server is down.
    """
    # Each of pytest's parallel processes has ports of its own.
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = random.SystemRandom().randrange(10_000 + process, 20_000, processes)
        if port not in _ports_given_out:
            _ports_given_out.add(port)
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


class Server:
    """A `millpond serve` process, which starts at once and keeps its ports across restarts.

    `flags` go to `millpond serve`. `wrapper` is a command to run the server under, such as strace.
    Leaving a `with` block kills the server, and fails if the server had already exited.
    """

    process: subprocess.Popen[bytes]

    def __init__(
        self,
        *flags: str,
        binary: str | None = None,
        wrapper: Sequence[str | Path] = (),
        http_listeners: int = 1,
    ) -> None:
        self.flags = flags
        self.binary = binary or os.environ["BINARY"]
        self.wrapper = wrapper
        self.http_ports = [free_port() for _ in range(http_listeners)]
        self.http_port = self.http_ports[0]
        self.stomp_port = free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def spawn(self) -> None:
        """Starts the process, and returns without waiting for it to listen."""
        command: list[str | Path] = [*self.wrapper, self.binary, "serve"]
        command += ["--stomp", str(self.stomp_port)]
        for port in self.http_ports:
            command += ["--http", str(port)]
        command += self.flags
        variables = {**os.environ, "MILLPOND_LOG_LEVEL": "error"}
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=variables)

    def start(self) -> None:
        """Starts the process, and waits for the banner that it prints once it listens."""
        self.spawn()
        assert self.process.stdout and self.process.stdout.readline(), "the server does not start"

    def stop(self) -> None:
        """Sends SIGTERM, and waits for the server to shut down."""
        self.process.terminate()
        self.process.communicate()

    def kill(self) -> None:
        """Kills the server with SIGKILL. Fails if it has already exited, which reveals a crash."""
        assert self.process.poll() is None, f"the server has ended: {self.process.returncode}"
        self.kill_if_running()

    def kill_if_running(self) -> None:
        """Kills the server with SIGKILL, unless it has exited, and waits for it."""
        self.process.kill()
        self.process.communicate()

    def call(self, method: str, path: str, request: object = None) -> Any:
        """Makes one JSON call on a new connection, as `JsonConnection.call` does."""
        with contextlib.closing(JsonConnection(self)) as connection:
            return connection.call(method, path, request)

    def http(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[int, Message, str]:
        """Sends an HTTP request. Returns the status, headers and text of any reply."""
        request = urllib.request.Request(self.url + path, body, headers or {}, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = opener.open(request)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.headers, error.read().decode()
        with reply:
            return reply.status, reply.headers, reply.read().decode()


class JsonConnection:
    """An HTTP connection to a server, which stays open between JSON calls."""

    def __init__(self, server: Server) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", server.http_port, TIMEOUT)

    def call(self, method: str, path: str, request: object = None) -> Any:
        """Sends `request` as JSON, and returns the reply's JSON. Raises `Refused` unless 200 OK."""
        body = None if request is None else json.dumps(request).encode()
        self.connection.request(method, path, body, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        text = reply.read().decode()
        if reply.status != 200:
            error = json.loads(text).get("error", {}) if text.startswith("{") else {}
            raise Refused(error.get("code", reply.status), text)
        return json.loads(text)

    def close(self) -> None:
        self.connection.close()


class Postgres:
    """A private PostgreSQL cluster, which runs for the length of a `with` block."""

    def __enter__(self) -> Self:
        self.directory = tempfile.mkdtemp()
        port = free_port()
        self.url = f"postgres://app@127.0.0.1:{port}/app"
        # `keep` removes the cluster when its input closes, so it cleans up even if we are killed.
        self.cleaner = subprocess.Popen(
            [POSTGRES_SCRIPT, "keep", self.directory], stdin=subprocess.PIPE
        )
        subprocess.run([POSTGRES_SCRIPT, "create", self.directory, str(port)], check=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.cleaner.communicate()

    def control(self, action: str) -> None:
        """Runs an action of `scripts/postgres` on the cluster, such as `stop` or `freeze`."""
        subprocess.run([POSTGRES_SCRIPT, action, self.directory], check=True)

    def sql(self, statement: str) -> str:
        """Runs a statement with psql, and returns its rows as text."""
        return subprocess.check_output(
            [POSTGRES_SCRIPT, "psql", self.url, "--no-align", "--tuples-only", "-c", statement],
            text=True,
        ).strip()

    def cut_connections(self) -> None:
        """Terminates a random 70% or so of the servers' connections to the database."""
        others = "pg_stat_activity where usename = 'app' and pid <> pg_backend_pid()"
        self.sql(f"select pg_terminate_backend(pid) from {others} and random() < 0.7")
