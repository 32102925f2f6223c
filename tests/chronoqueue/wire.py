"""Tests of ChronoQueue's API that apply to only one transport, gRPC or REST."""

import json
import struct
import unittest

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.chronoqueue.harness import ROUTES, SERVICE, Case, Grpc, start_server
from tests.servers import TIMEOUT, Postgres


def encode(fields):
    """Encodes a protobuf message from a dict of field numbers to short bytes or small integers."""
    return b"".join(
        bytes([n << 3, value])
        if isinstance(value, int)
        else bytes([n << 3 | 2, len(value)]) + value
        for n, value in fields.items()
    )


def decode(data):
    """Decodes a protobuf message, without its schema, into a dict keyed by field number."""
    return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(data))}


class FrozenDatabase(unittest.TestCase):
    def test_a_watch_that_waits_for_it_is_told_that_the_server_stops(self):
        database = self.enterContext(Postgres())
        server = start_server("--postgres", database.url)
        self.addCleanup(server.kill_if_running)
        client = Grpc(server)
        self.addCleanup(client.close)
        database.control("freeze")
        watch = HealthStub(client.channel).Watch(HealthCheckRequest(), timeout=TIMEOUT)
        watch.initial_metadata()
        server.process.terminate()
        self.assertEqual([change.status for change in watch], [HealthCheckResponse.NOT_SERVING])


class OverGrpc(Case):
    def test_reflection_and_health_know_the_service(self):
        self.assertEqual(set(self.client.methods), set(ROUTES))
        self.assertLessEqual(
            {SERVICE, "grpc.health.v1.Health"}, set(self.client.reflection.get_services())
        )
        v1 = self.client.channel.stream_stream(
            "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
        )
        self.assertIn(SERVICE.encode(), next(v1(iter([encode({7: b""})]))))
        health = HealthStub(self.client.channel)
        self.assertEqual(health.Check(HealthCheckRequest()).status, HealthCheckResponse.SERVING)

    def test_every_watch_is_told_that_the_server_stops(self):
        self.addCleanup(self.restart)
        watch = HealthStub(self.client.channel).Watch
        request = HealthCheckRequest(service=SERVICE)
        # With many watches, the shutdown may catch one in the middle of a call to the engine.
        watches = [watch(request, timeout=TIMEOUT) for _ in range(50)]
        self.assertEqual({next(one).status for one in watches}, {HealthCheckResponse.SERVING})
        self.server.process.terminate()
        rest = {tuple(change.status for change in one) for one in watches}
        self.assertEqual(rest, {(HealthCheckResponse.NOT_SERVING,)})
        self.assertEqual(self.server.process.wait(TIMEOUT), 0)

    def test_clients_with_the_old_field_numbers_work(self):
        self.create()
        queue = self.name.encode()
        raw = self.client.raw
        # A 1.1.0 client knows one of the ids in GetNextMessage's reply, and a 1.1.1 client three.
        # Each sends those ids back in the same order.
        for known in 1, 3:
            self.post("m")
            stale = decode(raw("GetNextMessage", encode({1: queue})))
            self.on_queue("AcknowledgeMessage", message_id="m", state="ERRORED")
            fresh = decode(raw("GetNextMessage", encode({1: queue})))

            def echo(job, first, known=known):
                return {first + n: job.get(2 + n, b"junk") for n in range(known)}

            ack = {1: queue, 2: b"m", 3: 3}
            self.refused(
                "FAILED_PRECONDITION",
                "mismatch",
                raw,
                "AcknowledgeMessage",
                encode(ack | echo(stale, 4)),
            )
            self.assertEqual(
                decode(raw("SendMessageHeartBeat", encode({1: queue, 2: b"m"} | echo(fresh, 3))))[
                    2
                ],
                2,
            )
            self.assertEqual(
                decode(raw("AcknowledgeMessage", encode(ack | echo(fresh, 4)))), {1: 1}
            )

    def test_bytes_that_mean_nothing_are_refused(self):
        self.create()
        self.refused("INVALID_ARGUMENT", "decode", self.client.raw, "PostMessage", b"\xff")
        self.refused("UNIMPLEMENTED", "Nothing", self.client.raw, "Nothing", b"")
        data = encode({1: encode({1: b"n", 2: b"\x11" + struct.pack("<d", float("nan"))})})
        post = encode(
            {1: self.name.encode(), 2: encode({1: b"m", 3: encode({1: encode({2: data})})})}
        )
        self.refused("INVALID_ARGUMENT", "NaN", self.client.raw, "PostMessage", post)
        self.assertEqual(self.counts(), {})


class OverRest(Case):
    def test_bad_requests_get_their_status_and_change_nothing(self):
        self.create()
        post = f"/v1/queues/{self.name}/messages"
        deep = '{"messageId":"m","metadata":{"payload":{"data":' + '{"a":' * 120 + "1" + "}" * 123
        for method, path, body, status, code, expected_text in [
            ("POST", post, "{", 400, 3, "JSON"),
            ("POST", post, "[]", 400, 3, "object"),
            ("POST", post, "[" * 100_000, 400, 3, "JSON"),
            ("POST", post, deep, 400, 3, ""),
            ("POST", post, '{"colour":1}', 400, 3, "colour"),
            ("POST", post, '{"metadata":{"leaseDuration":"soon"}}', 400, 3, "leaseDuration"),
            ("GET", f"{post}:peek?limit=many", "", 400, 3, "limit"),
            ("GET", "/v1/queues/%FF/state", "", 400, 3, "UTF-8"),
            ("GET", "/v1/nothing", "", 404, 5, "/v1/nothing"),
            ("PUT", "/v1/queues", "", 501, 12, "method"),
        ]:
            found, _, text = self.server.http(method, path, body.encode())
            self.assertEqual((found, json.loads(text)["code"]), (status, code), text)
            self.assertIn(expected_text, text)
        status, _, text = self.server.http(
            "POST", f"{post}:getNext", headers={"Origin": "http://example.org"}
        )
        self.assertEqual((status, json.loads(text)["code"]), (403, 7))
        self.assertEqual(self.counts(), {})

    def test_what_plain_http_clients_rely_on(self):
        self.create()
        self.post("m", {"n": 1})
        path = f"/v1/queues/{self.name}/messages"
        self.assertIn('"data":{"n":1}', self.server.http("GET", f"{path}:peek?colour=red")[2])
        _, headers, text = self.server.http("POST", f"{path}:getNext")
        job = json.loads(text)
        self.assertEqual(
            [headers["X-Worker-ID"], headers["X-Attempt-ID"]], [job["workerId"], job["attemptId"]]
        )
        ack = {"message_id": "m", "state": 3}
        self.refused(
            "FAILED_PRECONDITION",
            "mismatch",
            self.on_queue,
            "AcknowledgeMessage",
            **ack,
            streamEntryId="1-0",
        )
        self.on_queue("AcknowledgeMessage", **ack, stream_entry_id=job["streamEntryId"])
        self.assertEqual(
            self.server.http("POST", f"{path}:getNext", "\ufeff{}\r\n".encode())[2], "{}"
        )
        health = {"status": "healthy", "service": "chronoqueue", "version": "2.0"}
        self.assertEqual(json.loads(self.server.http("GET", "/health")[2]), health)
