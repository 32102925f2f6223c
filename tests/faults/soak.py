"""Runs every protocol at once for a long time, and checks that the server has stopped growing.

BINARY=target/release/millpond target/python/bin/python -m tests.faults.soak [MINUTES]
"""

import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path

from tests.faults.workload import Workload
from tests.servers import Server

# The run is split into this many periods, and the peaks of each are recorded.
PARTS = 6
# Each measure's last peak may exceed its peak in the first half by a fifth, plus this amount.
SLACK = {"anonymous MiB": 4, "descriptors": 8, "disk MiB": 16}


def sample(server, directory):
    """Returns the server's current measures, in the order of the keys of `SLACK`."""
    process = Path(f"/proc/{server.process.pid}")
    disk = 0
    for file in Path(directory).rglob("*.seg"):
        with contextlib.suppress(FileNotFoundError):
            disk += file.stat().st_size
    memory = int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1])
    return memory >> 10, len(list((process / "fd").iterdir())), disk >> 20


with tempfile.TemporaryDirectory() as directory, Server("--data", directory) as server:
    load = Workload([server], pause=0.04)
    peaks = []
    seconds = float(sys.argv[1] if sys.argv[1:] else 30) * 60 / PARTS
    for part in range(1, PARTS + 1):
        samples = []
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            load.wait_for_sends(200)
            samples.append(sample(server, directory))
        peaks.append(dict(zip(SLACK, map(max, zip(*samples, strict=True)), strict=True)))
        print(f"peaks until minute {part * seconds / 60:.0f}: {peaks[-1]}", flush=True)
    load.finish()
    for name, slack in SLACK.items():
        halfway = max(peak[name] for peak in peaks[: PARTS // 2])
        assert peaks[-1][name] <= 1.2 * halfway + slack, f"{name} keeps growing"
