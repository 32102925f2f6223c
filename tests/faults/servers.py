"""The binary, which keeps its ports over restarts, and a private PostgreSQL."""

import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import tempfile
from pathlib import Path

POSTGRES = Path(__file__).parents[2] / "scripts/postgres"
PATIENCE = 30


class Refused(Exception):
    """Its arguments are the error's code and its message."""


def free_port():
    """Below the range that the system hands out, so that it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10_000, 20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server:
    def __init__(self, *flags, wrapper=(), binary=None):
        self.http_port, self.stomp_port = free_port(), free_port()
        ports = ["--http", str(self.http_port), "--stomp", str(self.stomp_port)]
        self.command = [*wrapper, binary or os.environ["BINARY"], "serve", *ports, *flags]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def launch(self):
        quiet = {**os.environ, "MILLPOND_LOG_LEVEL": "error"}
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, env=quiet)

    def start(self):
        self.launch()
        assert self.process.stdout.readline(), "the server does not start"

    def kill(self):
        assert self.process.poll() is None, f"the server has ended: {self.process.returncode}"
        self.process.kill()
        self.process.communicate()

    def call(self, method, path, request=None):
        with contextlib.closing(Http(self)) as connection:
            return connection.call(method, path, request)


class Http:
    def __init__(self, server):
        self.connection = http.client.HTTPConnection("127.0.0.1", server.http_port, PATIENCE)

    def call(self, method, path, request=None):
        body = None if request is None else json.dumps(request).encode()
        self.connection.request(method, path, body, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        text = reply.read().decode()
        if reply.status != 200:
            error = json.loads(text).get("error", {}) if text.startswith("{") else {}
            raise Refused(error.get("code", reply.status), text)
        return json.loads(text)

    def close(self):
        self.connection.close()


class Postgres:
    def __enter__(self):
        self.place, port = tempfile.mkdtemp(), free_port()
        self.url = f"postgres://app@127.0.0.1:{port}/app"
        self.keeper = subprocess.Popen([POSTGRES, "keep", self.place], stdin=subprocess.PIPE)
        subprocess.run([POSTGRES, "create", self.place, str(port)], check=True)
        return self

    def __exit__(self, *_):
        self.keeper.communicate()

    def control(self, action):
        subprocess.run([POSTGRES, action, self.place], check=True)

    def sql(self, statement):
        command = [POSTGRES, "psql", self.url, "--no-align", "--tuples-only", "-c", statement]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def cut_connections(self):
        others = "pg_stat_activity where usename = 'app' and pid <> pg_backend_pid()"
        self.sql(f"select pg_terminate_backend(pid) from {others} and random() < 0.7")
