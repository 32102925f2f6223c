"""A worker's options, and their flags, which Django's command shares."""

import argparse
import dataclasses
import os
import socket
from collections.abc import Mapping
from typing import Any

from .._times import seconds


@dataclasses.dataclass(frozen=True)
class WorkOptions:
    target: str
    concurrency: int
    processes: int
    queues: list[str] | None
    grace: float | None
    max_jobs_per_process: int | None
    name: str
    log_level: str

    @classmethod
    def from_flags(cls, target: str, flags: Mapping[str, Any]) -> "WorkOptions":
        given = {**flags, "target": target}
        given["name"] = given["name"] or f"{socket.gethostname()}:{os.getpid()}"
        return cls(**{field.name: given[field.name] for field in dataclasses.fields(cls)})


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--concurrency",
        type=_count,
        default=8,
        metavar="N",
        help="jobs at once in each process (8)",
    )
    add("--processes", type=_count, default=1, metavar="N", help="processes that run tasks (1)")
    add("--queues", type=_names, metavar="A,B", help="the queues to serve (those of all tasks)")
    add(
        "--grace",
        type=_duration,
        metavar="DURATION",
        help="how long running jobs get after SIGTERM, before they are stopped and released (no limit)",
    )
    add(
        "--max-jobs-per-process",
        type=_count,
        metavar="N",
        help="replace each process after so many jobs, for tasks that leak memory",
    )
    add("--name", help="what the jobs' stories call this worker (HOST:PID)")
    add(
        "--log-level",
        type=str.upper,
        default="INFO",
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        help="DEBUG also logs each job that is done (INFO)",
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("name at least one queue")
    return names


def _duration(text: str) -> float:
    try:
        return seconds("--grace", text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration, such as 25s") from None
