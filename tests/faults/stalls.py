"""Runs a mixed load on three servers and one database, beside transactions that stall and roll back.

BINARY=target/release/millpond target/python/bin/python -m tests.faults.stalls [MINUTES]

It fails if the history does not hold. It prints, as Markdown, the longest call to a queue that no
transaction touches, and how the tables have grown.
"""

import contextlib
import itertools
import multiprocessing
import random
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import psycopg

from tests.faults.clients import QUEUE, ROUTE
from tests.faults.history import body
from tests.faults.workload import Workload
from tests.servers import JsonConnection, Postgres, Refused, Server, eventually

STALL_SECONDS = [0, 0, 0.1, 0.5, 2, 8, 20]
# Tables need room for all that passes during the longest transaction and until the next vacuum. This
# length comes again and again, so that both halves of the run have the same worst case.
LONG_STALL_SECONDS = 75
SIZES = """select relname, pg_total_relation_size(oid) / 1048576.0 from pg_class
    where relnamespace = 'millpond'::regnamespace and relkind = 'r'"""


class Application:
    """Uses the workload's queue and topic in transactions, which stall and then end either way."""

    def __init__(self, url, load, stall_seconds):
        self.connection = psycopg.connect(url)
        self.servers = load.servers
        self.history = load.history
        self.published = {True: set(), False: set()}
        self.stall_seconds = stall_seconds
        self.stalls = 0

    def run(self, until, actions):
        with self.connection:
            while time.monotonic() < until:
                random.choice(actions)(self)

    def stall(self):
        """Waits with the transaction open, and returns whether it is to commit."""
        self.stalls += 1
        time.sleep(random.choice(self.stall_seconds))
        return random.random() < 0.6

    def end(self, commits):
        if commits:
            self.connection.commit()
        else:
            self.connection.rollback()

    def send(self):
        """Sends a job, whose id HTTP clients send too meanwhile. Then it holds a duplicate open."""
        serial = self.history.next_number()
        # TLQ's clients take only jobs whose ids are UUIDs.
        job_id = str(uuid.uuid4())
        send = "select millpond.send(%s, %s::text, id => %s)", (QUEUE, body(serial), job_id)
        self.connection.execute(*send)
        with ThreadPoolExecutor(10) as pool:
            rivals = [pool.submit(self.send_rival, job_id) for _ in range(10)]
            if commits := self.stall():
                self.history.batches.append([serial])
            self.end(commits)
            if commits:
                self.history.confirm("SQL", [serial])
                self.connection.execute(*send)
                self.end(self.stall())
        for rival in rivals:
            rival.result()

    def send_rival(self, job_id):
        batch = self.history.new_batch(1)
        try:
            request = {"body": body(*batch), "id": job_id}
            sent = random.choice(self.servers).call("POST", f"{ROUTE}/send", request)
        except Refused as refusal:
            assert refusal.args[0] == "unavailable", refusal
        else:
            if not sent["messages"][0]["duplicate"]:
                self.history.confirm("Native", batch)

    def ack(self):
        """Acks a job in a transaction, while a server is asked to extend its lease."""
        asked_at = self.history.next_number()
        receive = "select body, receipt from millpond.receive(%s, lease => '5 s')"
        job = self.connection.execute(receive, (QUEUE,)).fetchone()
        self.connection.commit()
        if job:
            serial = self.history.deliver("SQL", job[0], asked_at, job[1])
            self.connection.execute("select millpond.ack(%s, %s)", (QUEUE, job[1]))
            server = random.choice(self.servers)
            extended = server.call("POST", f"{ROUTE}/extend", {"receipts": [job[1]]})
            assert extended["results"] == ["ok"], extended
            self.end(commits := self.stall())
            if commits:
                self.history.ack(serial)

    def publish(self):
        serial = self.history.next_number()
        self.connection.execute("select millpond.publish('events', %s::text)", (body(serial),))
        self.end(commits := self.stall())
        self.published[commits].add(serial)

    def take_gate(self):
        """Receives from a queue with keys, which holds back the servers' receives from it."""
        self.connection.execute("select millpond.send('gated', '', key => 'own')")
        assert self.connection.execute("select id from millpond.receive('gated')").fetchone()
        self.stall()
        self.connection.rollback()


def paced(ports, until, per_second):
    """Yields a connection to each server in turn, so many times a second."""
    connections = [JsonConnection(SimpleNamespace(http_port=port)) for port in ports]
    due_at = time.monotonic()
    for connection in itertools.cycle(connections):
        if time.monotonic() > until:
            return
        yield connection
        due_at += 1 / per_second
        time.sleep(max(due_at - time.monotonic(), 0))


def pass_jobs(ports, until, queue, per_second, batch):
    """Passes batches of jobs with keys through a queue, and as many events through a small topic.

    Returns how many jobs were finished, and each call after its time.
    """
    times = []
    sent = finished = 0
    route = f"/api/queues/{queue}"
    for http in paced(ports, until, per_second):

        def call(method, path, request=None, http=http):
            began = time.monotonic()
            answer = http.call(method, path, request)
            times.append((time.monotonic() - began, f"{method} {path}"))
            return answer

        keys = random.sample(range(1000), batch)
        call(
            "POST",
            f"{route}/send",
            {"messages": [{"body": "0" * 256, "key": str(k)} for k in keys]},
        )
        sent += batch
        call("POST", f"/api/topics/{queue}/publish", {"messages": [{"body": "0" * 1024}] * batch})
        if jobs := call("POST", f"{route}/receive", {"max": 100})["messages"]:
            receipts = {"receipts": [job["receipt"] for job in jobs]}
            call("POST", f"{route}/extend", receipts)
            finished += call("POST", f"{route}/ack", receipts)["results"].count("ok")
        call("GET", route)
    while finished < sent:
        # Each application may yet have to take its turn with the gate.
        assert time.monotonic() < until + 180, (
            f"{sent - finished} jobs of {queue} are stuck or lost"
        )
        if jobs := http.call("POST", f"{route}/receive", {"max": 100, "wait": 5})["messages"]:
            receipts = {"receipts": [job["receipt"] for job in jobs]}
            finished += http.call("POST", f"{route}/ack", receipts)["results"].count("ok")
    return finished, times


def sizes(database):
    rows = (line.split("|") for line in database.sql(SIZES).splitlines())
    return {table: float(size) for table, size in rows}


def main(seconds):
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(Postgres())
        servers = [stack.enter_context(Server("--postgres", database.url)) for _ in range(3)]
        for server in servers:
            eventually(lambda server=server: server.http("GET", "/readyz")[0] == 200)
        for topic in ["bulk", "quiet", "gated"]:
            servers[0].call("PUT", f"/api/topics/{topic}", {"retain_bytes": 1 << 20})
        until = time.monotonic() + seconds
        ports = [server.http_port for server in servers]
        # The timed calls are made by processes of their own, where no other thread delays them.
        processes = ProcessPoolExecutor(3, multiprocessing.get_context("spawn"))
        bulk, quiet, gated = (
            processes.submit(pass_jobs, ports, until, *load)
            for load in [("bulk", 10, 100), ("quiet", 20, 1), ("gated", 1, 5)]
        )
        load = Workload(servers, pause=0.1)
        usual = [Application(database.url, load, STALL_SECONDS) for _ in range(6)]
        slow = Application(database.url, load, [LONG_STALL_SECONDS])
        applications = [*usual, slow]
        actions = [Application.send, Application.publish, Application.ack, Application.take_gate]
        with processes, ThreadPoolExecutor(len(applications)) as threads:
            running = [threads.submit(application.run, until, actions) for application in usual]
            running.append(threads.submit(slow.run, until, actions[:2]))
            time.sleep(seconds / 2)
            halfway = sizes(database)
            time.sleep(seconds / 2)
            at_end = sizes(database)
        for application in running:
            application.result()
        with contextlib.redirect_stdout(sys.stderr):
            load.finish()

    events = set(load.history.offsets.values())
    for application in applications:
        assert application.published[True] <= events, "a committed event is lost"
        assert not application.published[False] & events, "an event was rolled back, and is there"
    times = sorted(bulk.result()[1] + quiet.result()[1])
    print("the longest calls:", times[-10:], file=sys.stderr)
    jobs = len(load.history.delivered) + sum(it.result()[0] for it in [bulk, quiet, gated])
    grower = max(at_end, key=lambda table: at_end[table] - halfway[table])
    rows = {
        "jobs; transactions": f"{jobs:,}; {sum(it.stalls for it in applications):,}",
        "calls to unrelated queues and topics": f"{len(times):,}",
        "their p99.9; the longest": f"{times[-len(times) // 1000][0] * 1000:.0f} ms; {times[-1][0] * 1000:.0f} ms",
        "all tables, halfway; at the end": f"{sum(halfway.values()):.0f} MiB; {sum(at_end.values()):.0f} MiB",
        f"`{grower}`, which grew most": f"{halfway[grower]:.0f} MiB; {at_end[grower]:.0f} MiB",
    }
    print(f"| in {seconds / 60:.0f} minutes | |\n|---|---|")
    for name, figure in rows.items():
        print(f"| {name} | {figure} |")


if __name__ == "__main__":
    main(float(sys.argv[1] if sys.argv[1:] else 20) * 60)
