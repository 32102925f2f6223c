"""Tests the server under kills, cut database connections and a full disk. Needs Linux.

KILLS sets how often the two tests that kill servers under load do so. The default is 30.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from tests.faults.clients import Native, Stomp, Topic, Ttmp
from tests.faults.history import History
from tests.faults.workload import Workload
from tests.servers import TIMEOUT, Postgres, Refused, Server

KILLS = int(os.environ.get("KILLS", "30"))


class Faults(unittest.TestCase):
    def setUp(self):
        self.directory = self.enterContext(tempfile.TemporaryDirectory())
        self.rng = random.Random(1)

    def run_under_faults(self, servers, inject_fault):
        """Calls `inject_fault` KILLS times under load, and checks that no message was lost."""
        load = Workload(servers)
        for _ in range(KILLS):
            load.wait_for_sends(self.rng.choice([1, 10, 60]))
            inject_fault()
        deadline = time.monotonic() + TIMEOUT
        while idle := load.idle_protocols():
            self.assertLess(time.monotonic(), deadline, idle)
            load.wait_for_sends(10)
        load.finish()

    def test_kills_lose_nothing(self):
        server = self.enterContext(Server("--data", self.directory))

        def kill():
            server.kill()
            if self.rng.random() < 0.2:
                # Kill the server again while it is starting up.
                server.spawn()
                time.sleep(self.rng.random() * 0.02)
                server.kill()
            server.start()

        self.run_under_faults([server], kill)

    def test_three_servers_on_postgres_lose_nothing(self):
        database = self.enterContext(Postgres())
        servers = [self.enterContext(Server("--postgres", database.url)) for _ in range(3)]

        def kill_and_cut():
            server = self.rng.choice(servers)
            server.kill()
            database.cut_connections()
            server.start()

        self.run_under_faults(servers, kill_and_cut)

    def test_a_full_file_system_drains_and_recovers(self):
        if "IN_MOUNT_NAMESPACE" not in os.environ:
            # Run this test again in a mount namespace, where it can mount a small file system.
            unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
            name = self.id().removeprefix("__main__.")
            command = [
                *unshare,
                "env",
                "IN_MOUNT_NAMESPACE=1",
                sys.executable,
                "-m",
                __package__,
                "-q",
                name,
            ]
            return self.assertEqual(subprocess.run(command, check=False).returncode, 0)
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", self.directory], check=True
        )
        self.addCleanup(subprocess.run, ["umount", self.directory], check=True)
        server = self.enterContext(Server("--data", f"{self.directory}/data"))

        def retry_while_full(route, request):
            """Calls a route of the queue, and retries while the server answers `disk_full`."""
            deadline = time.monotonic() + TIMEOUT
            while True:
                try:
                    return server.call("POST", f"/api/queues/q/{route}", request)
                except Refused as refusal:
                    self.assertEqual(refusal.args[0], "disk_full")
                    self.assertLess(time.monotonic(), deadline)

        for has_neighbour in (False, True, False):
            batch = {"messages": [{"body": "x" * 2000}] * 50}
            ids = [sent["id"] for sent in retry_while_full("send", batch)["messages"]]
            with self.assertRaisesRegex(Refused, "disk_full"):
                while True:
                    answer = server.call("POST", "/api/queues/q/send", batch)
                    ids += [sent["id"] for sent in answer["messages"]]
            self.assertGreater(len(ids), 5000)
            neighbour = Path(self.directory, "another program's")
            if has_neighbour:
                with self.assertRaisesRegex(OSError, "No space"):
                    neighbour.write_bytes(bytes(32 << 20))
            server.kill()
            server.start()
            while ids:
                jobs = retry_while_full("receive", {"max": 500})["messages"]
                self.assertTrue(jobs and [job["id"] for job in jobs] == ids[: len(jobs)])
                answer = retry_while_full("ack", {"receipts": [job["receipt"] for job in jobs]})
                self.assertEqual(set(answer["results"]), {"ok"})
                del ids[: len(jobs)]
            neighbour.unlink(missing_ok=True)

    def test_the_kernel_sees_a_write_then_its_sync_then_the_answer(self):
        trace = Path(self.directory, "trace")
        calls = "trace=pwrite64,msync,writev,write,sendto"
        strace = ["strace", "--daemonize", "-f", "-qq", "-s", "1000", "-e", calls, "-o", trace]
        server = self.enterContext(Server("--data", f"{self.directory}/data", wrapper=strace))
        for kind in (Native, Topic, Stomp, Ttmp):
            client = kind(server, History())
            with client.exit_stack:
                client.connect()
                for _ in range(10):
                    client.send()
        # The letters stand for a write, the beginning of a sync, its end, and an answer.
        steps = {
            "w": r"pwrite64\(.*serial",
            "b": r"msync\(",
            "e": r"msync.*= 0",
            "a": r"(writev?|sendto)\(.*(200 OK|RECEIPT|message-id)",
        }
        seen = ""
        deadline = time.monotonic() + TIMEOUT
        while seen.count("a") < 40:
            self.assertLess(time.monotonic(), deadline, seen)
            lines = trace.read_text().splitlines()
            seen = "".join(s for line in lines for s in steps if re.search(steps[s], line))
        # Each answer must come after a write, and after a sync that began and ended since then.
        self.assertEqual(len(re.findall("w[be]*b[be]*e[be]*a", seen)), 40, seen)


if __name__ == "__main__":
    unittest.main()
