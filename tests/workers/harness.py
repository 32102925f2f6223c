"""Runs a worker command against a server, and takes part in each of its jobs."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import threading

from tests.proxy import Proxy
from tests.servers import ROOT, TIMEOUT, Server, eventually

QUEUE = "/api/queues/scenarios"
LEASE = 3


class Run:
    """One attempt of a job, which goes on until it is told how to end."""

    def __init__(self, connection):
        connection.settimeout(TIMEOUT)
        self._connection = connection
        with connection.makefile() as lines:
            self.name = lines.readline().strip()

    def succeed(self):
        self._end(b"s")

    def fail(self):
        self._end(b"f")

    def crash(self):
        self._end(b"c")

    def wait_until_stopped(self):
        with contextlib.suppress(ConnectionError):
            assert self._connection.recv(1) == b""

    def close(self):
        self._connection.close()

    def _end(self, order):
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(order)
        self.wait_until_stopped()


class Stage:
    """A server with these flags, a proxy before it, and a worker that reaches it through that."""

    def __init__(self, command, flags, stack):
        self._command, self._stack = command, stack
        self.server = Server(*flags)
        stack.callback(self.server.kill_if_running)
        eventually(lambda: self.server.http("GET", "/readyz")[0] == 200)
        self.proxy = stack.enter_context(contextlib.closing(Proxy(self.server.http_port)))
        self.server.call("PUT", QUEUE, {"lease": LEASE, "backoff": {"min": 0, "max": 0}})
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.runs = queue.Queue()
        threading.Thread(target=self._accept, daemon=True).start()
        self.start_worker()

    def start_worker(self):
        variables = {**os.environ, "MILLPOND_URL": self.proxy.url}
        self.worker = subprocess.Popen(self._command, cwd=ROOT, env=variables)
        self._stack.callback(self.worker.wait)
        self._stack.callback(self.worker.kill)

    def stop_worker(self):
        """Sends SIGTERM, and checks that the worker exits with 0 and has started nothing more."""
        self.worker.send_signal(signal.SIGTERM)
        assert self.worker.wait(TIMEOUT) == 0
        assert self.runs.empty(), f"{self.runs.get().name} was run"

    def send(self, name, **options):
        body = {"port": self._listener.getsockname()[1], "name": name}
        message = {"id": name, "json": body, "headers": {"task": "scenario"}, **options}
        self.server.call("POST", f"{QUEUE}/send", message)

    def next_run(self, name):
        run = self.runs.get(timeout=TIMEOUT)
        assert run.name == name
        return run

    def start(self, name, **options):
        self.send(name, **options)
        return self.next_run(name)

    def job(self, name):
        return self.server.call("GET", f"{QUEUE}/messages/{name}")

    def outcomes(self, name):
        """Waits for a job to end, and returns how each of its attempts did."""
        job = self.server.call("GET", f"{QUEUE}/messages/{name}?wait={TIMEOUT - 5}")
        return [attempt["outcome"] for attempt in job["attempts"]]

    def wait_for_extensions(self, name, count):
        wanted = self.job(name)["extensions"] + count
        eventually(lambda: self.job(name)["extensions"] >= wanted)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                run = Run(self._listener.accept()[0])
                self._stack.callback(run.close)
                self.runs.put(run)
