"""Runs a producer and a worker for every protocol at once. Each reconnects when it is cut off."""

import http.client
import random
import re
import threading
import time

import botocore.exceptions
import grpc
import websocket

from tests.faults.clients import ON_THE_QUEUE, ROUTE, TOPIC, Native, Topic
from tests.faults.history import History
from tests.servers import TIMEOUT, Refused

CONNECTION_ERRORS = (
    OSError,
    http.client.HTTPException,
    websocket.WebSocketException,
    grpc.RpcError,
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
)
# Matches the refusals that a kill, a cut database connection, an expired lease or a locked job can cause.
EXPECTED_REFUSALS = re.compile(
    "unavailable|PostgreSQL|open transaction|lease|handle has expired|attempt|NOT_FOUND|FAILED_PRECONDITION",
    re.IGNORECASE,
)


class Workload:
    def __init__(self, servers, pause=0.01, protocols=ON_THE_QUEUE):
        """Starts the clients. Each waits `pause` seconds between its calls."""
        self.servers = servers
        self.protocols = protocols
        self.history = History()
        self.errors = []
        self.is_over = threading.Event()
        servers[0].call("PUT", ROUTE, {"lease": "2s", "dedupe_window": "10s"})
        servers[0].call("PUT", TOPIC, {"retain_bytes": 32 << 20})
        roles = [(kind, act) for kind in [*protocols, Topic] for act in (kind.send, kind.work)]
        self.threads = [
            threading.Thread(target=self.run, args=(*role, pause), daemon=True) for role in roles
        ]
        for thread in self.threads:
            thread.start()

    def run(self, kind, action, pause):
        """Repeats `action` until the load ends, on a new connection after 200 calls or a fault."""
        while not self.is_over.is_set():
            client = kind(random.choice(self.servers), self.history)
            try:
                with client.exit_stack:
                    client.connect()
                    for _ in range(200):
                        if self.is_over.wait(pause):
                            break
                        action(client)
            except CONNECTION_ERRORS:
                time.sleep(0.02)
            except Refused as refusal:
                if not EXPECTED_REFUSALS.search(str(refusal)):
                    self.errors.append(refusal)
                time.sleep(0.02)
            except Exception as error:
                self.errors.append(error)
                raise

    def wait_for_sends(self, count):
        """Waits until `count` more jobs are confirmed. Fails if a client has hit an error."""
        goal = len(self.history.confirmed) + count
        deadline = time.monotonic() + TIMEOUT
        while len(self.history.confirmed) < goal:
            assert not self.errors, self.errors
            assert time.monotonic() < deadline, "nothing is confirmed any more"
            time.sleep(0.002)

    def finish(self):
        """Ends the load, restarts the servers, drains them, and checks the history."""
        self.is_over.set()
        for server in self.servers:
            server.kill()
        for thread in self.threads:
            thread.join()
        for server in self.servers:
            server.start()
        worker = Native(self.servers[0], self.history)
        reader = Topic(self.servers[0], self.history)
        with worker.exit_stack, reader.exit_stack:
            worker.connect()
            reader.connect()
            deadline = time.monotonic() + 4 * TIMEOUT
            while any((counts := worker.http.call("GET", ROUTE)["counts"]).values()):
                assert time.monotonic() < deadline and not counts["dead"], f"stuck with {counts}"
                worker.work()
            while reader.work():
                pass
        assert not self.errors, self.errors
        self.history.check()
        print(dict(sorted(self.history.counts.items())), f"and {self.history.events_read} events")

    def idle_protocols(self):
        """Returns what has not happened yet, such as "sent by Tlq" or "received by Grpc"."""
        names = [
            f"{verb} by {kind.__name__}" for kind in self.protocols for verb in ("sent", "received")
        ]
        return [name for name in names if not self.history.counts[name]]
