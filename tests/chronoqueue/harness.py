"""Clients for ChronoQueue's API over gRPC and REST, and a base class for its tests.

Both clients take and return messages in protobuf's JSON form.
"""

import json
import re
import tempfile
import unittest
import uuid
from urllib.parse import quote, urlencode

import grpc
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.servers import ROOT, TIMEOUT, Postgres, Refused, Server

SERVICE = "chronoqueue.api.queueservice.v1.QueueService"
# The REST routes are read from the manual, so the tests also check the manual's table.
MANUAL = (ROOT / "docs/chronoqueue.md").read_text()
ROUTES = {name: route for name, *route in re.findall(r"\| (\w+) \| `([A-Z]+) (/v1/.*?)`", MANUAL)}
CODES = {status.value[0]: status.name for status in grpc.StatusCode}
HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


def start_server(*flags):
    """Starts a server with two HTTP ports, as ChronoQueue has: one for REST and one for gRPC."""
    return Server(*flags, http_listeners=2)


class Grpc:
    """A gRPC client that knows only the service's name, and learns the rest by reflection."""

    def __init__(self, server, certificate=None, methods=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        address = f"127.0.0.1:{server.http_ports[-1]}"
        self.headers = {}
        if certificate:
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(certificate), options
            )
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.reflection = ProtoReflectionDescriptorDatabase(self.channel)
        pool = DescriptorPool(self.reflection)
        self.methods = methods or pool.FindServiceByName(SERVICE).methods_by_name

    def raw(self, name, request):
        """Makes a call with an encoded request, and returns the encoded reply."""
        try:
            call = self.channel.unary_unary(f"/{SERVICE}/{name}")
            return call(request, timeout=TIMEOUT, metadata=list(self.headers.items()))
        except grpc.RpcError as error:
            raise Refused(error.code().name, error.details()) from None

    def call(self, name, fields):
        kinds = self.methods[name].input_type, self.methods[name].output_type
        request, response = map(message_factory.GetMessageClass, kinds)
        reply = self.raw(name, json_format.ParseDict(fields, request()).SerializeToString())
        return json_format.MessageToDict(response.FromString(reply))

    def close(self):
        self.channel.close()


class Rest:
    """A REST client that uses the routes that the manual lists."""

    def __init__(self, server):
        self.server = server
        self.headers = {}

    def call(self, name, fields):
        method, path = ROUTES[name]
        path = re.sub(r"\{(\w+)\}", lambda m: quote(str(fields.pop(m[1], 0)), safe=":"), path)
        if method == "POST":
            body = json.dumps(fields["message"] if name == "PostMessage" else fields).encode()
        else:
            body = None
            path = f"{path}?{urlencode(list(flatten(fields)))}"
        status, _, text = self.server.http(method, path, body, self.headers)
        reply = json.loads(text)
        if status != 200:
            assert status == HTTP_STATUS.get(CODES[reply["code"]]), (status, reply)
            raise Refused(CODES[reply["code"]], reply["message"])
        return reply

    def close(self):
        pass


def flatten(fields, prefix=""):
    """Yields nested fields as query parameters with dotted names."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def directory():
    """Returns the server's flags for a new data directory."""
    return ["--data", unittest.enterModuleContext(tempfile.TemporaryDirectory())]


def postgres():
    """Starts a private PostgreSQL cluster, and returns the server's flags for it."""
    return ["--postgres", unittest.enterModuleContext(Postgres()).url]


def message(id, data=None, **metadata):
    return {"message_id": id, "metadata": {"payload": {"data": data or {}}, **metadata}}


def seconds(duration):
    return float(duration.removesuffix("s"))


class Case:
    """Helpers for the tests. Each test has a unique `name` for its queue, schedule and schema."""

    def setUp(self):
        self.name = f"n{uuid.uuid4().hex}"

    def call(self, rpc, /, **fields):
        reply = self.client.call(rpc, fields)
        self.succeeded.add(rpc)
        return reply

    def refused(self, code, expected_text, call, /, *arguments, **fields):
        """Asserts that `call` fails with status `code` and a message that has `expected_text`."""
        with self.assertRaises(Refused) as caught:
            call(*arguments, **fields)
        self.assertEqual(caught.exception.args[0], code, caught.exception)
        self.assertIn(expected_text, caught.exception.args[1])

    def restart(self):
        self.client.close()
        self.server.kill_if_running()
        self.server.start()
        type(self).client = type(self.client)(self.server)

    def create(self, **metadata):
        self.call("CreateQueue", name=self.name, metadata=metadata)

    def on_queue(self, rpc, /, **fields):
        """Makes a call on this test's queue, unless `fields` names another."""
        return self.call(rpc, **{"queue_name": self.name, **fields})

    def post(self, id, data=None, **metadata):
        return self.on_queue("PostMessage", message=message(id, data, **metadata))

    def get(self, **fields):
        return self.on_queue("GetNextMessage", **fields)

    def attempt_fields(self, job):
        return {"message_id": job["message"]["messageId"], "attempt_id": job["attemptId"]}

    def ack(self, job, state="COMPLETED"):
        return self.on_queue("AcknowledgeMessage", state=state, **self.attempt_fields(job))

    def peek(self, **fields):
        return self.on_queue("PeekQueueMessages", **fields).get("messages", [])

    def counts(self):
        """Returns the number of the queue's messages in each state that has any."""
        counts = self.on_queue("GetQueueState")["stateCounts"]
        self.assertEqual(len(counts), 6)
        return {state: count for state, count in counts.items() if count}

    def ids(self, messages):
        return [message["messageId"] for message in messages]

    def assertHas(self, actual, **expected):
        """Asserts that `actual` has the expected fields. `None` stands for an absent field."""
        self.assertEqual({name: actual.get(name) for name in expected}, expected)
