"""Python and TypeScript run each other's tasks. languages.cjs is the other side."""

import contextlib
import os
import subprocess
import sys
from typing import Any

import millpond
import pytest

from tests.servers import ROOT, TIMEOUT, Server

app = millpond.App()


@app.task(queue="python")
def echo(value: Any) -> Any:
    return {"value": value, "trace": millpond.current_job().headers["traceparent"]}


@app.task(queue="python")
def fail() -> None:
    raise millpond.Dead("no luck in Python")


@pytest.fixture
def client():
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server("--memory"))
        variables = {**os.environ, "MILLPOND_URL": server.url}
        python = [sys.executable, "-m", "millpond", "work", "tests.workers.test_languages:app"]
        for command in python, ["node", "tests/workers/languages.cjs"]:
            worker = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=variables))
            stack.callback(worker.terminate)
        yield millpond.App(server.url)


def test_values_and_errors_go_there_and_back_unchanged(client):
    @client.task(queue="typescript")
    def relay(value: Any) -> Any: ...

    @client.task(queue="typescript", max_attempts=1)
    def relay_failure() -> None: ...

    value = [2**63 - 1, -(10**30), 2**53, 0.1 + 0.2, 1e17, 1e300, "é\0😀", None, {"__proto__": 1}]
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    job = relay.options(headers={"traceparent": trace}).send(value)
    assert job.result(timeout=TIMEOUT) == {"value": value, "trace": trace}
    with pytest.raises(millpond.JobFailed, match="no luck in Python"):
        relay_failure.send().result(timeout=TIMEOUT)
