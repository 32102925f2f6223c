#!/usr/bin/env python3
"""Measures the server's memory for a million jobs of each kind, and prints Markdown.

    cargo build --profile dist && bench/memory.py [SCRATCH_DIR]

It needs Linux, and 10 GB of disk. MILLPOND names another binary, and JOBS another count.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

BINARY = os.environ.get("MILLPOND", Path(__file__).parent.parent / "target/dist/millpond")
JOBS = int(os.environ.get("JOBS", "1000000"))
BATCH = 1000


class Server:
    def __init__(self, directory: str) -> None:
        command = [os.path.abspath(BINARY), "serve", "--http", "0", "--stomp", "0"]
        self.process = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        port = next(
            found[1] for line in self.process.stdout if (found := re.search(r"://\S+:(\d+)", line))
        )
        self.connection = http.client.HTTPConnection("127.0.0.1", int(port))

    def call(self, route: str, request: object = None) -> Any:
        method, body = ("GET", None) if request is None else ("POST", json.dumps(request))
        self.connection.request(method, f"/api/{route}", body, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        assert reply.status == 200, reply.read()
        return json.load(reply)

    def anonymous_mib(self) -> int:
        """Returns the anonymous memory in use.

        Mapped segments are left out: they are page cache, which the kernel can take back.
        """
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) // 1024

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def sender(**fields: str) -> Callable[[Server, range], None]:
    def send(server: Server, numbers: range) -> None:
        jobs = [
            {"body": "job"} | {name: text.format(n) for name, text in fields.items()}
            for n in numbers
        ]
        server.call("queues/q/send", {"messages": jobs})

    return send


def send_and_make_dead(server: Server, numbers: range) -> None:
    sender()(server, numbers)
    jobs = server.call("queues/q/receive", {"max": BATCH})["messages"]
    nacks = [
        {"queue": "q", "receipt": job["receipt"], "error": f"{n} ".ljust(4096, "e"), "dead": True}
        for n, job in zip(numbers, jobs, strict=True)
    ]
    server.call("commit", {"nack": nacks})


KINDS = {
    "waiting": sender(),
    "each with a delay": sender(delay="1h"),
    "each with a chosen id": sender(id="order-{}"),
    "each with a key of its own": sender(key="customer-{}"),
    "dead, each with its own error of 4 KiB": send_and_make_dead,
}


def main() -> None:
    print(f"| MiB for {JOBS:,} jobs | as they are stored | after a restart |\n|---|---|---|")
    for kind, add in KINDS.items():
        with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as directory:
            figures = []
            for is_first in (True, False):
                server = Server(directory)
                try:
                    for start in range(0, JOBS if is_first else 0, BATCH):
                        add(server, range(start, min(start + BATCH, JOBS)))
                    assert sum(server.call("queues/q")["counts"].values()) == JOBS
                    figures.append(server.anonymous_mib())
                finally:
                    server.kill()
            print(f"| {kind} | {figures[0]} | {figures[1]} |", flush=True)


main()
