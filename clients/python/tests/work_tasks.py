"""The tasks that test_worker.py has real workers run."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import millpond

app = millpond.App()
NO_BACKOFF = (0, 0)


def wait_for(path):
    while not Path(path).exists():
        millpond.current_job().sleep(0.01)


@app.task
def echo(value):
    return value


@app.task
async def echo_async(value):
    await asyncio.sleep(0)
    return value


@app.task
def note(path: Path, number: int) -> None:
    with path.open("a") as file:
        file.write(f"{number}\n")


@app.task
def hold(until: Path) -> int:
    millpond.current_job().progress({"pid": os.getpid()})
    wait_for(until)
    return os.getpid()


@app.task
def pid() -> int:
    return os.getpid()


@app.task
def hold_interpreter_lock(seconds: int) -> str:
    millpond.current_job().progress({"pid": os.getpid()})
    # A function of a PyDLL is called without giving up the lock.
    ctypes.PyDLL(None).sleep(seconds)
    return "awake"


@app.task
def block_in_subprocess() -> None:
    with subprocess.Popen(["sleep", "600"]) as child:
        millpond.current_job().progress({"pid": child.pid})
        child.wait()


@app.task
async def block_the_loop() -> None:
    time.sleep(600)  # noqa: ASYNC251 - this is the mistake under test


@app.task
def clean_up_when_canceled(path: Path) -> None:
    try:
        millpond.current_job().progress("started")
        millpond.current_job().sleep(600)
    except millpond.Canceled as canceled:
        # This outlasts the moment at which a task that has not noticed is interrupted.
        time.sleep(1)
        path.write_text(str(canceled))
        raise


@app.task(max_attempts=2, backoff=NO_BACKOFF)
def crash() -> None:
    ctypes.string_at(0)


@app.task(max_attempts=1)
def fail(how: str):
    match how:
        case "raise":
            raise ValueError("no such order: \udcff \0")
        case "exit":
            sys.exit(3)
        case "huge error":
            raise ValueError("x" * 5_000_000)
        case "huge result":
            return "x" * (1 << 20)
        case "odd result":
            return threading.Lock()
        case "not a number":
            return float("nan")
        case "surrogate":
            return "\udcff"


@app.task
def deep(levels: int):
    value = []
    for _ in range(levels):
        value = [value, "\0"]
    return value


@app.task(backoff=("1h", "1h"))
def decide(how: str) -> int:
    job = millpond.current_job()
    if how == "dead":
        raise millpond.Dead("the card was declined")
    if how == "retry" and job.attempt == 1:
        raise millpond.Retry("10ms")
    if how == "snooze":
        raise millpond.Snooze("1h")
    return job.attempt


@app.task
def count(steps: int) -> None:
    for step in range(1, steps + 1):
        millpond.current_job().progress(step)


@app.task
def pass_on() -> str:
    return echo.send(1).id


@app.task
def use_process_pool() -> list[int]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, [-1, -2])


@app.task
def terminate_new_children() -> list[int]:
    statuses = []
    for _ in range(20):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join()
        statuses.append(child.exitcode)
    return statuses


@app.task
def interrupt_a_child() -> int:
    if (child := os.fork()) == 0:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            os._exit(130)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


_arrived = []


@app.task
async def meet(others: int) -> int:
    _arrived.append(None)
    while len(_arrived) < others:
        await asyncio.sleep(0.01)
    return threading.active_count()


@app.task
def is_alive(pid: int) -> bool:
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True, check=False)
    return state.stdout.strip()[:1] not in (b"", b"Z")


@app.task
def forget_to_return(how: str) -> int:
    pass


_quiet_log = logging.getLogger("quiet")
_quiet_log.propagate = False
_quiet_log.addHandler(logging.FileHandler(os.devnull))


@app.task
def log_busily(seconds: float) -> None:
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        _quiet_log.warning("busy")


@app.task
def poll_an_event(path: Path) -> None:
    try:
        while not threading.Event().wait(0.02):
            pass
    finally:
        path.touch()


@app.task
def hold_and_note(path: Path, until: Path) -> None:
    note(path, millpond.current_job().attempt)
    wait_for(until)
