import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psycopg
import pytest
from tests.proxy import Proxy
from tests.servers import TIMEOUT, Postgres, Server

import millpond

HERE = Path(__file__).parent

os.environ["MILLPOND_BINARY"] = os.environ["BINARY"]


@pytest.fixture
def server(tmp_path):
    server = Server("--data", str(tmp_path / "data"))
    yield server
    server.kill_if_running()


@pytest.fixture
def proxy(server):
    with contextlib.closing(Proxy(server.http_port)) as proxy:
        yield proxy


@pytest.fixture
def client(server):
    with millpond.Client(server.url) as client:
        yield client


@pytest.fixture(scope="session")
def cluster():
    with Postgres() as cluster:
        yield cluster


@pytest.fixture
def new_database(cluster):
    """Gives a function that creates a database, empty or as a copy, and returns its URL."""

    def create(template="template0"):
        name = f"test_{uuid.uuid4().hex}"
        admin = cluster.url.replace("app@", "postgres@")
        with psycopg.connect(admin, autocommit=True) as conn:
            conn.execute(f"create database {name} owner app template {template}")
        return f"{cluster.url.removesuffix('app')}{name}"

    return create


class Worker(subprocess.Popen):
    """A worker process, whose log is in `output` once it has ended."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            super().__init__([sys.executable, *command], stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self.log.read_text()

    def stop(self):
        self.terminate()
        return self.wait(TIMEOUT)


@pytest.fixture
def start(tmp_path):
    """Gives a function that starts Python with some arguments in this folder."""
    started = []

    def start(*command, cwd=HERE, **variables):
        log = tmp_path / f"worker-{len(started)}.log"
        started.append(Worker(command, log, cwd=cwd, env={**os.environ, **variables}))
        return started[-1]

    yield start
    for worker in started:
        worker.kill()
        worker.wait()
        print(worker.output)
