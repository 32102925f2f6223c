#!/usr/bin/env python3
"""Measures what a job costs on PostgreSQL, as CPU time of the server and the database together.

bench/postgres.sh runs it, with the cluster's URL and the id of its first process. Any further
arguments name the tables to print: backlogs, stalls, keys, idle or bursts.
"""

import contextlib
import http.client
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
POSTGRES = BENCH.parent / "scripts/postgres"
BINARY = os.environ["MILLPOND"]
ROUNDS = int(os.environ.get("ROUNDS", "3"))
CLUSTER, POSTMASTER = sys.argv[1], int(sys.argv[2])
BODY = "0" * 256
QUEUE = "/api/queues/jobs"

Json = dict[str, Any]
serials = itertools.count()


def psql_command(url: str) -> list[str | Path]:
    return [POSTGRES, "psql", url, "--no-align", "--tuples-only"]


def psql(url: str, *statements: str) -> str:
    """Runs each statement in a transaction of its own, and returns what they print."""
    script = "".join(f"{statement};\n" for statement in statements)
    return subprocess.check_output(psql_command(url), input=script, text=True).strip()


def as_superuser(url: str) -> str:
    return url.replace("app@", "postgres@")


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time of a process and all its children, whether or not they have ended."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    own = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return own + sum(cpu_seconds(int(child)) for child in children)


class Client:
    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)

    def request(self, method: str, path: str, request: Json | None = None) -> bytes:
        body = None if request is None else json.dumps(request)
        self.connection.request(method, path, body, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        answer = reply.read()
        assert reply.status == 200, answer
        return answer

    def call(self, method: str, path: str, request: Json | None = None) -> Any:
        return json.loads(self.request(method, path, request))

    def work(self, most: int, wait: int) -> int:
        """Receives and acks a batch, and returns its size."""
        jobs = self.call("POST", f"{QUEUE}/receive", {"max": most, "wait": wait})["messages"]
        if jobs:
            acked = self.call("POST", f"{QUEUE}/ack", {"receipts": [j["receipt"] for j in jobs]})
            assert set(acked["results"]) == {"ok"}
        return len(jobs)


@dataclass
class Pond:
    """A database with one server."""

    url: str
    port: int
    server_pid: int

    def cpu(self) -> float:
        return cpu_seconds(POSTMASTER) + cpu_seconds(self.server_pid)

    def micros_each(self, jobs: int, work: Callable[[], object]) -> float:
        before = self.cpu()
        work()
        return (self.cpu() - before) / jobs * 1e6

    def settle(self) -> None:
        """Waits for the work that filling has left, so that it is not measured."""
        is_due = "select from millpond.agenda where due_at < millpond._now() + 2"
        is_busy = f"select exists (table millpond.changes) or exists ({is_due})"
        wait_until(lambda: psql(self.url, is_busy) == "f")
        psql(as_superuser(self.url), "vacuum analyze", "checkpoint")


@contextlib.contextmanager
def new_pond() -> Iterator[Pond]:
    name = f"pond_{os.getpid()}_{next(serials)}"
    psql(as_superuser(CLUSTER), f"create database {name} owner app")
    url = f"{CLUSTER.rpartition('/')[0]}/{name}"
    subprocess.run([BINARY, "migrate", "--postgres", url], check=True, capture_output=True)
    command = [BINARY, "serve", "--postgres", url, "--http", "0", "--stomp", "off"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            ports = (re.search(r"http://[^:]*:(\d+)", line) for line in server.stdout)
            port = int(next(filter(None, ports))[1])
            wait_until(lambda: psql(url, "select count(*) from millpond.pulse") == "1")
            yield Pond(url, port, server.pid)
        finally:
            server.terminate()
    psql(as_superuser(CLUSTER), f"drop database {name} (force)")


def wait_until(is_met: Callable[[], bool]) -> None:
    while not is_met():
        time.sleep(0.05)


@dataclass
class Kind:
    """A kind of job. `arguments` are those of SQL's send, in which `n` numbers the jobs."""

    name: str
    arguments: str = ""
    fields: Callable[[int], Json] = lambda _: {}
    settings: Json = field(default_factory=dict)
    batches: tuple[int, ...] = (1, 100)

    def fill(self, pond: Pond, backlog: int) -> None:
        Client(pond.port).call("PUT", QUEUE, self.settings)
        send = f"millpond.send_batch('jobs', array_agg('{BODY}'::text){self.arguments})"
        chunks = (
            f"select count(*) from (select {send} from generate_series({first}, {first + 9999}) n) s"
            for first in range(0, backlog, 10_000)
        )
        psql(pond.url, *chunks)

    def send(self, client: Client, count: int) -> None:
        messages = [{"body": BODY, **self.fields(next(serials))} for _ in range(count)]
        client.call("POST", f"{QUEUE}/send", {"messages": messages})

    def cost(self, pond: Pond, batch: int) -> float:
        """Replaces jobs as they finish, so that the backlog stays, and scrapes the metrics once."""
        jobs = 400 if batch == 1 else 15_000
        client = Client(pond.port)

        def cycle() -> None:
            left = jobs
            while left:
                count = client.work(min(batch, left), wait=5)
                self.send(client, count)
                left -= count
            client.request("GET", "/metrics")

        return pond.micros_each(jobs, cycle)


def keyed(name: str, keys: int, **more: Any) -> Kind:
    arguments = f", keys => array_agg('k' || n % {keys})"
    return Kind(name, arguments, lambda n: {"key": f"k{(n + 10**7) % keys}"}, **more)


PLAIN = Kind("plain")
KEY_EACH = keyed("a key each", 10**9)
CAPPED = Kind("at `max_messages`")
DELAYED = Kind("delayed", ", delay => '1 day'", lambda _: {"delay": "1ms"})
KINDS = [
    PLAIN,
    CAPPED,
    KEY_EACH,
    keyed("one hot key", 1, batches=(1,)),
    keyed("one hot key with a `key_rate`", 1, settings={"key_rate": "5000/1s"}, batches=(1,)),
    DELAYED,
    Kind("members of a bundle", ", bundle => 'all'", lambda _: {"bundle": "all"}),
]


def print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def compared(name: str, base: float, other: float) -> list[str]:
    return [name, f"{base:,.0f}", f"{other:,.0f}", f"{other / base:.2f}"]


def in_turns(*measures: Callable[[], float], count: int = ROUNDS) -> list[float]:
    """Runs the measures in turn, round after round, and returns the median of each."""
    rounds = [[measure() for measure in measures] for _ in range(count)]
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def batch_name(batch: int) -> str:
    return "singly" if batch == 1 else f"in batches of {batch}"


def backlog_rows(kind: Kind) -> Iterator[list[str]]:
    with new_pond() as small, new_pond() as large:
        for pond, backlog in [(small, 10_000), (large, 1_000_000)]:
            kind.fill(pond, backlog)
            if kind is CAPPED:
                Client(pond.port).call("PUT", QUEUE, {"max_messages": backlog})
            elif kind is DELAYED:
                kind.send(Client(pond.port), 500)
            pond.settle()
        for batch in kind.batches:
            costs = in_turns(*(partial(kind.cost, pond, batch) for pond in (small, large)))
            yield compared(f"{kind.name}, {batch_name(batch)}", *costs)


def backlogs() -> None:
    rows = itertools.chain.from_iterable(map(backlog_rows, KINDS))
    print_table(["µs a job, from a backlog of", "10,000", "a million", "ratio"], rows)


def stall_row(name: str, opening: str, batch: int, clients: int, script: str) -> list[str]:
    """Passes 100,000 jobs through SQL while a transaction that has run `opening` stays open."""
    pipe = subprocess.PIPE
    with (
        new_pond() as pond,
        subprocess.Popen(psql_command(pond.url), stdin=pipe, stdout=pipe, text=True) as holder,
    ):
        assert holder.stdin and holder.stdout
        print(opening, file=holder.stdin, flush=True)
        holder.stdout.readline()
        command: list[str | Path] = [POSTGRES, "pgbench", "--no-vacuum", "--protocol", "prepared"]
        command += ["--client", str(clients), "--transactions", str(10_000 // batch // clients)]
        command += [
            "--define",
            f"body={BODY}",
            "--file",
            BENCH / f"pgbench/millpond-{script}{batch}.sql",
        ]
        run = partial(subprocess.run, [*command, pond.url], check=True, capture_output=True)
        tenths = [pond.micros_each(10_000, run) for _ in range(10)]
    return compared(f"{name}, {batch_name(batch)}", tenths[0], tenths[-1])


def stalls() -> None:
    send = "begin; select millpond.send('{}', 'open');"
    snapshot = "begin isolation level repeatable read; select pg_current_xact_id();"
    cases: list[tuple[str, str, int, int, str]] = [
        ("a send to another queue", send.format("other"), 1, 8, ""),
        ("a send to another queue", send.format("other"), 100, 4, ""),
        ("a send to another queue; jobs of 100 keys", send.format("other"), 100, 1, "keys-"),
        ("a send to the same queue", send.format("jobs"), 100, 4, ""),
        ("an old snapshot", snapshot, 100, 4, ""),
    ]
    head = ["µs a job, beside an open transaction with", "first tenth", "last tenth", "ratio"]
    print_table(head, itertools.starmap(stall_row, cases))


def drain_rate(pond: Pond, workers: int) -> float:
    """Returns how many jobs a second these workers finish, of 30,000 with a key each."""
    KEY_EACH.fill(pond, 30_000)

    def drain(client: Client) -> int:
        return sum(iter(partial(client.work, 100, wait=0), 0))

    began = time.monotonic()
    with ThreadPoolExecutor(workers) as pool:
        assert sum(pool.map(drain, [Client(pond.port) for _ in range(workers)])) == 30_000
    return 30_000 / (time.monotonic() - began)


def keys() -> None:
    kinds = [PLAIN, KEY_EACH, keyed("1,000 keys of ten jobs each", 1000)]
    with contextlib.ExitStack() as stack:
        ponds = [stack.enter_context(new_pond()) for _ in kinds]
        for kind, pond in zip(kinds, ponds, strict=True):
            kind.fill(pond, 10_000)
            pond.settle()
        measures = (partial(kind.cost, pond, 100) for kind, pond in zip(kinds, ponds, strict=True))
        # A round is short, and the machine's speed can change by a third between two.
        plain, *costs = in_turns(*measures, count=5 * ROUNDS)
    rows = [compared(kind.name, plain, cost) for kind, cost in zip(kinds[1:], costs, strict=True)]
    print_table(["µs a job, in batches of 100", "plain", "with keys", "ratio"], rows)
    with new_pond() as pond:
        rates = in_turns(partial(drain_rate, pond, 4), partial(drain_rate, pond, 100))
    rows = [compared("a key each, 100 to a receive", *rates)]
    print_table(["jobs a second", "4 workers", "100 workers", "ratio"], rows)


def clean_up_rate(pond: Pond) -> float:
    """Returns how many jobs a second the server expires and removes."""
    Client(pond.port).call("PUT", QUEUE, {"keep_dead": "0s"})
    batch = f"millpond.send_batch('jobs', array_fill('{BODY}'::text, '{{10000}}'), ttl => '1 ms')"
    psql(pond.url, f"select count(*) from (select {batch} from generate_series(1, 10)) sent")
    last = "select from millpond.messages where queue_id = (select id from millpond.queues"
    last += " where name = 'jobs') and {} is not null order by {} limit 1"
    is_empty = f"select not exists ({last.format('lane', 'lane desc, ticket desc')})"
    is_empty += f" and not exists ({last.format('at', 'state desc, at desc')})"
    began = time.monotonic()
    while psql(pond.url, is_empty) != "t":
        time.sleep(0.2)
    return 100_000 / (time.monotonic() - began)


def idle() -> None:
    def measure(pond: Pond) -> tuple[float, float]:
        pond.settle()
        thousandths = pond.micros_each(20, lambda: time.sleep(20)) / 1000
        return thousandths, in_turns(partial(clean_up_rate, pond))[0]

    with new_pond() as pond:
        none = measure(pond)
    with new_pond() as pond:
        use = "millpond.send('idle' || n, 'job'), millpond.publish('idle' || n, 'event')"
        chunks = (
            f"select count(*) from (select {use} from generate_series({first}, {first + 999}) n) s"
            for first in range(0, 10_000, 1000)
        )
        psql(pond.url, *chunks)
        wait_until(lambda: psql(pond.url, "select count(*) from millpond.events") == "10000")
        many = measure(pond)
    rows = [
        ["an idle server and database, % of a core", f"{none[0] / 10:.1f}", f"{many[0] / 10:.1f}"],
        ["jobs expired and removed, a second", f"{none[1]:,.0f}", f"{many[1]:,.0f}"],
    ]
    print_table(["beside idle queues and topics", "none", "10,000 of each"], rows)


def run_schedules(pond: Pond) -> float:
    """Returns how long it takes until 10,000 schedules that are due together have run."""
    client = Client(pond.port)
    due = int(time.time()) + 4
    cron = time.strftime("%S %M %H * * *", time.gmtime(due))
    client.call("PUT", QUEUE, {})
    client.call("PUT", "/api/schedules/s", {"cron": cron, "queue": "jobs", "message": {"body": ""}})
    copy = "select name || n, revision, due_at, plan, progress, planned_at from millpond.schedules"
    psql(pond.url, f"insert into millpond.schedules {copy}, generate_series(2, 10000) n")
    wait_until(lambda: client.call("GET", QUEUE)["counts"]["ready"] == 10_000)
    return time.time() - due


def send_large(pond: Pond) -> float:
    """Returns how long it takes until eight concurrent sends of 60 MB are stored."""
    request = {"messages": [{"body": os.urandom(500_000).hex()} for _ in range(60)]}
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        send = partial(Client.request, method="POST", path=f"{QUEUE}/send", request=request)
        list(pool.map(send, [Client(pond.port) for _ in range(8)]))
    assert Client(pond.port).call("GET", QUEUE)["counts"]["ready"] == 8 * 60
    return time.monotonic() - began


def bursts() -> None:
    rows = []
    for name, burst in [
        ("10,000 schedules that are due together", run_schedules),
        ("eight sends of 60 MB at once", send_large),
    ]:
        with new_pond() as pond:
            rows.append([name, f"{burst(pond):.1f}"])
    print_table(["a burst", "seconds"], rows)


TABLES = {table.__name__: table for table in (backlogs, stalls, keys, idle, bursts)}
for table in sys.argv[3:] or TABLES:
    TABLES[table]()
