"""Tests an earlier release and this tree side by side. `scripts/test-upgrade` runs this suite."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.faults.clients import ON_THE_QUEUE, Sqs
from tests.faults.workload import Workload
from tests.servers import POSTGRES_SCRIPT, TIMEOUT, Postgres, Refused, Server

OLD = os.environ["OLD_BINARY"]
NEW = os.environ["BINARY"]
RELEASED_PROTOCOLS = [kind for kind in ON_THE_QUEUE if kind is not Sqs]
WAITING_JOBS = 1_000_000
HOLDS_A_TABLE_AND_SLEEPS = """select exists (select from pg_locks join pg_stat_activity using (pid)
    where relation = 'millpond.messages'::regclass and wait_event = 'PgSleep')"""

# Matches ids, receipts and times, which differ from run to run.
VARYING = re.compile(r"[0-9a-f-]{32,}|\d{4}-\d\d-\d\d[T ][\d:.]+Z?|\b\d+m?s\b")
# Commands for the old command line to run against both servers. It cannot read a later release's
# export, so the last command imports one that its own release made.
COMMANDS = """
    queue set mail --max-attempts 3 --lease 1m --rate 100/1s
    send mail first --id a --key k --priority 2
    send mail again --id a
    send mail later --id b --delay 1h
    send mail doomed --id c
    receive mail --ack
    why mail b
    queue peek mail
    cancel mail b
    queue pause mail
    queue resume mail
    queue show mail
    queue list
    queue purge mail --state ready --yes
    queue show missing
    publish news one
    tail news --group readers --max 1
    topic set news --retain-for 1d
    topic seek news readers start
    topic show news
    schema set invoice {}
    schema list
    schedule set nightly mail tick --cron @yearly
    schedule pause nightly
    schedule show nightly
    export EXPORT
    queue delete mail --yes
    import crates/cli/tests/old-data/format-1/directory.jsonl
"""


def run(binary, *words):
    return subprocess.run(
        [binary, *words], capture_output=True, text=True, check=False, timeout=TIMEOUT
    )


class Upgrade(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_old_refuses(self, *flags):
        result = run(OLD, "serve", "--http", "0", "--stomp", "off", *flags)
        self.assertEqual(result.returncode, 1)
        self.assertIn("upgrade millpond", result.stderr)

    def test_both_share_a_database_under_load_through_the_migration(self):
        database = self.enterContext(Postgres())
        flags = ["--postgres", database.url]
        servers = [self.enterContext(Server(*flags, binary=OLD)) for _ in range(2)]
        load = Workload(servers, protocols=RELEASED_PROTOCOLS)
        load.wait_for_sends(1000)

        servers.append(self.enterContext(Server(*flags)))
        load.wait_for_sends(1000)
        for server in servers[:2]:
            with self.assertRaises(Refused):
                server.call("GET", "/readyz")
        self.assert_old_refuses(*flags)

        for server in servers[:2]:
            server.kill()
            server.binary = NEW
            server.start()
            load.wait_for_sends(500)
        self.assertEqual(load.idle_protocols(), [])
        load.finish()

    def test_a_million_waiting_jobs_do_not_make_the_migration_hold_workers_up(self):
        database = self.enterContext(Postgres())
        self.assertEqual(run(OLD, "migrate", "--postgres", database.url).returncode, 0)
        batch = "millpond.send_batch('jobs', array_fill(repeat('x', 100), '{10000}'))"
        for _ in range(WAITING_JOBS // 10_000):
            database.sql(f"select count(*) from {batch}")
        # Flush the jobs to disk, or commits would wait for that during the measurement.
        os.sync()

        script = self.directory / "worker.sql"
        script.write_text(
            "select millpond.send('jobs', 'new'), millpond.publish('news', 'new');\n"
            "select millpond.ack('jobs', receipt) from millpond.receive('jobs');\n"
        )
        bench = [POSTGRES_SCRIPT, "pgbench", "--no-vacuum", "--client=4", "--time=12", "--log"]
        bench += [f"--log-prefix={self.directory}/log", f"--file={script}", database.url]
        workers = self.enterContext(subprocess.Popen(bench, stdout=subprocess.DEVNULL))
        # An application's transaction is open when the migration comes.
        slow = "select pg_sleep(2); select millpond.send('jobs', 'slow'); select pg_sleep(4)"
        application = [POSTGRES_SCRIPT, "psql", database.url, "-c", slow]
        self.enterContext(subprocess.Popen(application, stdout=subprocess.DEVNULL))
        while database.sql(HOLDS_A_TABLE_AND_SLEEPS) == "f":
            self.assertIsNone(workers.poll())

        migrated = run(NEW, "migrate", "--postgres", database.url)
        self.assertIn("migrated", migrated.stdout, migrated.stderr)
        self.assertIn("waits for an open transaction", migrated.stderr)
        self.assertIsNone(workers.poll(), "the workers ended before the migration")
        self.assertEqual(workers.wait(), 0, "a worker's call failed")

        lines = [
            line for log in self.directory.glob("log.*") for line in log.read_text().splitlines()
        ]
        longest = max(int(line.split()[2]) for line in lines) / 1e6
        print(f"the longest of {len(lines)} rounds of send, receive and ack took {longest:.3f} s")
        self.assertLess(longest, 1)
        self.assertEqual(
            int(database.sql("select count(*) from millpond.messages")), WAITING_JOBS + 1
        )

    def test_a_directory_is_taken_over_after_a_kill_and_not_given_back(self):
        flags = ["--data", str(self.directory)]
        server = self.enterContext(Server(*flags, binary=OLD))
        load = Workload([server], protocols=RELEASED_PROTOCOLS)
        load.wait_for_sends(1000)
        server.kill()
        server.binary = NEW
        server.start()
        load.wait_for_sends(1000)
        load.finish()
        server.kill()
        self.assert_old_refuses(*flags)
        server.start()

    def test_the_old_command_line_says_the_same_of_a_new_server(self):
        def transcript(binary):
            server = self.enterContext(Server("--memory", binary=binary))
            if binary == NEW:
                # This is the changelog's step for whoever wants no finished jobs in a listing.
                step = run(NEW, "--url", server.url, "queue", "set", "mail", "--keep-last", "0")
                self.assertEqual(step.returncode, 0, step.stderr)
            for line in (
                COMMANDS.replace("EXPORT", str(self.directory / "export")).strip().splitlines()
            ):
                result = run(OLD, "--url", server.url, *line.split())
                self.assertEqual(result.returncode, int("missing" in line), (line, result.stderr))
                yield line, VARYING.sub("…", result.stdout + result.stderr).split()

        self.assertEqual(list(transcript(NEW)), list(transcript(OLD)))


if __name__ == "__main__":
    unittest.main()
