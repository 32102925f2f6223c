"""Measures the Python package beside Celery and Dramatiq, and prints Markdown. See ../python.sh."""

import collections
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import on_celery
import on_dramatiq
import on_millpond

TEXT = "x" * 256
ROUNDS = int(os.environ.get("ROUNDS", "3"))
SENDS = 5000
# Each worker gets a backlog of a few seconds' work.
BACKLOG = 100_000
ROUND_TRIPS = 300

MILLPOND = "millpond work on_millpond:app"
CELERY = "celery --app on_celery:app worker --without-gossip --without-mingle --without-heartbeat"
CELERY_POOLS = {"solo": "solo", "prefork": "prefork -c 1", "threads": "threads -c 8"}
DRAMATIQ = "dramatiq on_dramatiq --processes 1"

figures: dict[str, dict[str, list[float]]] = collections.defaultdict(
    lambda: collections.defaultdict(list)
)


@contextlib.contextmanager
def worker(command: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def send(name: str, send_one: Callable[[str], object], count: int = SENDS) -> None:
    started = time.perf_counter()
    for _ in range(count):
        send_one(TEXT)
    figures[name]["sends"].append(count / (time.perf_counter() - started))


def drain(name: str, command: str, unfinished: Callable[[], int]) -> None:
    """Times a worker from when it has finished a tenth of the backlog until it has finished all."""
    backlog = unfinished()
    with worker(command) as process:

        def wait_for(most: float) -> tuple[int, float]:
            while (left := unfinished()) > most:
                assert process.poll() is None, f"{command} has ended"
                time.sleep(0.02)
            return left, time.perf_counter()

        left, started = wait_for(0.9 * backlog)
        _, ended = wait_for(0)
    figures[name]["drained"].append(left / (ended - started))


def round_trips(name: str, command: str, call: Callable[[], int]) -> None:
    with worker(command):
        call()
        for _ in range(ROUND_TRIPS):
            time.sleep(0.01)
            started = time.perf_counter()
            assert call() == len(TEXT)
            figures[name]["milliseconds"].append(1000 * (time.perf_counter() - started))


def one_round() -> None:
    send("millpond", on_millpond.empty.send)
    for name, task in [("millpond", on_millpond.empty), ("async", on_millpond.empty_async)]:
        with on_millpond.app.batch():
            for _ in range(BACKLOG):
                task.send(TEXT)
        drain(name, MILLPOND, on_millpond.unfinished)
    for name, pool in CELERY_POOLS.items():
        send(name, on_celery.empty.delay)
        drain(name, f"{CELERY} --pool {pool}", on_celery.unfinished)
    send("dramatiq", on_dramatiq.empty.send, 2 * SENDS)
    drain("dramatiq", DRAMATIQ, on_dramatiq.unfinished)


def main() -> None:
    for _ in range(ROUNDS):
        one_round()
    round_trips("millpond", MILLPOND, lambda: on_millpond.length.send(TEXT).result())
    with_results = CELERY.replace(":app", ":app_with_results") + " --pool solo"
    round_trips("solo", with_results, lambda: on_celery.length.delay(TEXT).get())

    labels = {"millpond": "millpond", "async": "millpond, async tasks", "dramatiq": "Dramatiq"}
    labels |= {name: f"Celery, `--pool {pool}`" for name, pool in CELERY_POOLS.items()}
    ours = statistics.median(figures["millpond"]["drained"])
    print("| | jobs a second | millpond's are | single sends a second | send to result, ms (99%) |")
    print("|---|---|---|---|---|")
    for name, label in labels.items():
        drained, sends, times = (figures[name][key] for key in ("drained", "sends", "milliseconds"))
        cells = [
            f"{statistics.median(drained):,.0f}",
            f"{ours / statistics.median(drained):.1f}×" * (not label.startswith("millpond")),
            f"{statistics.median(sends):,.0f}" if sends else "",
            f"{statistics.median(times):.1f} ({statistics.quantiles(times, n=100)[98]:.1f})"
            if times
            else "",
        ]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
