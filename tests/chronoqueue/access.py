"""Tests each ChronoQueue call as each role and with no login, over gRPC with TLS and over REST."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.chronoqueue.harness import Grpc, Rest, message, start_server
from tests.servers import Refused

# Each user's name and role. `o` is an admin, but only of the queue "other".
USERS = {"a": "admin", "w": "worker", "p": "producer", "v": "viewer", "o": "admin --queues other"}
QUEUE = {"queue_name": "q"}
SCHEDULE = {"schedule_id": "s"}
JOB = {**QUEUE, "message_id": "m"}
DLQ = {"dlq_name": "q"}
DEAD = {**DLQ, "message_id": "dead"}
SCHEMA = {"schema_id": "any", "version": 1}
YEARLY = {**SCHEDULE, "metadata": {**QUEUE, "cron_schedule": "@yearly"}}
# For each call: the users who may make it, one letter each, and the fields of its request.
CALLS = {
    "CreateQueue": ("a", {"name": "q", "metadata": {"schema_id": "any"}}),
    "RegisterSchema": ("a", {"schema_id": "any", "content": '{"type":"object"}'}),
    "CreateSchedule": ("a", {"schedule": YEARLY}),
    "PostMessage": ("awp", {**QUEUE, "message": message("m")}),
    "PostMessagesBulk": ("awp", {**QUEUE, "messages": [message("m")]}),
    "GetNextMessage": ("aw", QUEUE),
    "RenewMessageLease": ("aw", JOB),
    "SendMessageHeartBeat": ("aw", JOB),
    "AcknowledgeMessage": ("aw", {**JOB, "state": "COMPLETED"}),
    "CancelMessage": ("a", JOB),
    "ListQueues": ("awvo", {}),
    "GetQueueState": ("awv", QUEUE),
    "PeekQueueMessages": ("awv", QUEUE),
    "GetSchedule": ("awv", SCHEDULE),
    "ListSchedules": ("awvo", {}),
    "GetScheduleHistory": ("awv", SCHEDULE),
    "PauseSchedule": ("a", SCHEDULE),
    "ResumeSchedule": ("a", SCHEDULE),
    "GetDLQMessages": ("awv", DLQ),
    "GetDLQStats": ("awv", DLQ),
    "RequeueFromDLQ": ("a", DEAD),
    "DeleteFromDLQ": ("a", DEAD),
    "PurgeDLQ": ("a", DLQ),
    "ValidateCalendarSchedule": ("awvo", {}),
    "PreviewCalendarSchedule": ("awvo", {}),
    "GetSchema": ("awv", SCHEMA),
    "ListSchemas": ("awv", {}),
    "ValidatePayload": ("awv", {**SCHEMA, "payload": "{}"}),
    "DeleteSchema": ("a", SCHEMA),
    "DeleteSchedule": ("a", SCHEDULE),
    "DeleteQueue": ("a", {"name": "q"}),
}


class Access(unittest.TestCase):
    def setUp(self):
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

        def run(program, words):
            command = [program, *words.split()]
            return subprocess.run(
                command, cwd=directory, check=True, capture_output=True, text=True
            ).stdout.strip()

        binary = os.path.abspath(os.environ["BINARY"])
        self.tokens = {
            name: run(binary, f"user add {name} --token --config users.toml --role {role}")
            for name, role in USERS.items()
        }
        run(
            "openssl",
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=millpond "
            "-addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem",
        )
        self.certificate = (directory / "cert.pem").read_bytes()
        files = {"--config": "users.toml", "--tls-cert": "cert.pem", "--tls-key": "key.pem"}
        self.server = start_server(
            "--memory", *(f"{flag}={directory / file}" for flag, file in files.items())
        )
        self.addCleanup(self.server.kill_if_running)

    def call(self, client, who, rpc, **fields):
        """Makes a call as user `who`. Returns the reply, or the status name if it is refused."""
        client.headers = {"api-key": self.tokens[who]} if who else {}
        try:
            return client.call(rpc, {**CALLS[rpc][1], **fields})
        except Refused as refusal:
            return refusal.args[0]

    def check(self, client):
        """Checks that each call admits only its allowed users, and a refusal changes nothing."""

        def all_data():
            return self.server.http("GET", "/api/export", None, {"api-key": self.tokens["a"]})[2]

        for rpc, (allowed, _) in CALLS.items():
            before = all_data()
            self.assertEqual(self.call(client, None, rpc), "UNAUTHENTICATED", rpc)
            for who in set(USERS) - set(allowed):
                # A user who has no access to a queue is told that its dead letters do not exist.
                code = "NOT_FOUND" if who == "o" and "DLQ" in rpc else "PERMISSION_DENIED"
                self.assertEqual(self.call(client, who, rpc), code, (who, rpc))
            self.assertEqual(all_data(), before, rpc)
            for who in allowed:
                reply = self.call(client, who, rpc)
                self.assertNotIn(reply, ["UNAUTHENTICATED", "PERMISSION_DENIED"], (who, rpc))
                if who == "o" and rpc.startswith("List"):
                    self.assertEqual(reply, {})

    def test_over_grpc(self):
        client = Grpc(self.server, self.certificate)
        self.addCleanup(client.close)
        self.assertEqual(set(client.methods), set(CALLS))
        self.check(client)

    def test_over_rest(self):
        self.check(Rest(self.server))

    def test_a_requeue_cannot_reach_a_queue_that_its_caller_cannot(self):
        client = Rest(self.server)
        mine = {"queue_name": "other"}
        for name in "q", "other":
            self.call(client, "a", "CreateQueue", name=name, metadata={"default_max_attempts": 1})
        self.call(client, "o", "PostMessage", **mine)
        self.call(client, "o", "GetNextMessage", **mine)
        self.call(client, "o", "AcknowledgeMessage", **mine, state="ERRORED")
        dead = {"dlq_name": "other", "message_id": "m"}
        self.assertEqual(
            self.call(client, "o", "RequeueFromDLQ", **dead, target_queue="q"), "PERMISSION_DENIED"
        )
        self.assertEqual(self.call(client, "o", "RequeueFromDLQ", **dead), {"success": True})
