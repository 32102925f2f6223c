"""Job frameworks that speak SQS, run as their users run them, against a server that has users."""

import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from tests.servers import ROOT, TIMEOUT, Server


class Frameworks(unittest.TestCase):
    def setUp(self):
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        config = ["--config", str(directory / "millpond.toml")]
        add = [os.environ["BINARY"], "user", "add", "shop", "--role", "worker", "--key", *config]
        key = subprocess.check_output(add, stderr=subprocess.DEVNULL, text=True)
        self.server = self.enterContext(Server("--data", str(directory / "data"), *config))
        self.log = directory / "log"
        self.log.touch()
        self.variables = {
            name: value for name, value in os.environ.items() if "proxy" not in name.lower()
        }
        self.variables |= dict(line.split("=") for line in key.splitlines())
        self.variables |= {"PORT": str(self.server.http_port), "LOG": str(self.log)}

    def test_the_javascript_sdk_and_sqs_consumer(self):
        command = ["node", "--no-warnings", ROOT / "tests/sqs/consumer.js", self.server.url]
        subprocess.run(command, env=self.variables, check=True, timeout=TIMEOUT)

    def test_celerys_tasks_retries_and_countdowns_survive_kills_of_the_server(self):
        def send(calls):
            program = f"from tests.sqs.celery_app import *; {calls}"
            subprocess.run(
                [sys.executable, "-c", program], env=self.variables, check=True, timeout=TIMEOUT
            )

        def wait_for(lines):
            deadline = time.monotonic() + 3 * TIMEOUT
            while missing := lines - set(self.log.read_text().splitlines()):
                self.assertIsNone(worker.poll(), "the worker has ended")
                self.assertLess(time.monotonic(), deadline, missing)
                time.sleep(0.02)

        def kill():
            self.server.kill()
            self.server.start()

        send("[plain.delay(f'plain {n}') for n in range(30)]; flaky.delay('flaky')")
        kill()
        celery = [sys.executable, "-m", "celery", "--quiet", "-A", "tests.sqs.celery_app"]
        flags = ["worker", "--concurrency", "2", "--loglevel", "critical"]
        worker = subprocess.Popen(celery + flags, env=self.variables | {"PYTHONWARNINGS": "ignore"})
        self.addCleanup(worker.wait)
        self.addCleanup(worker.terminate)
        # The first retry is held by the worker, or still on its way to it, when the server dies.
        wait_for({"flaky try 0"})
        send("plain.apply_async(['countdown'], countdown=4)")
        kill()
        wait_for({"flaky try 1"})
        kill()
        wait_for({"flaky try 2", "countdown"} | {f"plain {n}" for n in range(30)})
