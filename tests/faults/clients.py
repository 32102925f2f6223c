"""A small client for each protocol. They share one queue, so each receives the others' jobs."""

import contextlib
import functools
import json
import socket
import time
import uuid
from typing import ClassVar

import websocket
from botocore.exceptions import ClientError

from tests.chronoqueue import harness
from tests.faults.history import body, serial_in
from tests.servers import TIMEOUT, JsonConnection, Refused
from tests.sqs.harness import client_of, entries

# TLQ's routes can reach only the queue with this name.
QUEUE = "tlq"
ROUTE = f"/api/queues/{QUEUE}"
TOPIC = "/api/topics/events"


class Client:
    """The base of all clients. `send` sends messages, and `work` receives and acks some."""

    def __init__(self, server, history):
        self.server = server
        self.history = history
        self.name = type(self).__name__
        self.exit_stack = contextlib.ExitStack()

    def connect(self):
        self.http = self.exit_stack.enter_context(contextlib.closing(JsonConnection(self.server)))


class Native(Client):
    def send(self):
        batch = self.history.new_batch(3)
        self.http.call("POST", f"{ROUTE}/send", {"messages": [{"body": body(n)} for n in batch]})
        self.history.confirm(self.name, batch)

    def work(self):
        asked_at = self.history.next_number()
        jobs = self.http.call("POST", f"{ROUTE}/receive", {"max": 10, "wait": 0.05})["messages"]
        serials = [self.history.deliver(self.name, j["body"], asked_at, j["receipt"]) for j in jobs]
        if jobs:
            answer = self.http.call(
                "POST", f"{ROUTE}/ack", {"receipts": [j["receipt"] for j in jobs]}
            )
            for serial, result in zip(serials, answer["results"], strict=True):
                if result == "ok":
                    self.history.ack(serial)


class Topic(Client):
    """Publishes to a topic and reads it by offset, through the native API."""

    def send(self):
        serials = [self.history.next_number(), self.history.next_number()]
        answer = self.http.call(
            "POST", f"{TOPIC}/publish", {"messages": [{"body": body(n)} for n in serials]}
        )
        for offset, serial in zip(answer["offsets"], serials, strict=True):
            self.history.record_offset(offset, serial)

    def work(self):
        page = self.http.call("GET", f"{TOPIC}/messages?from={self.history.events_read}")
        for event in page["messages"]:
            assert event["offset"] == self.history.events_read, "the topic has a gap"
            self.history.record_offset(event["offset"], serial_in(event["body"]))
            self.history.events_read += 1
        return page["messages"]


class Tlq(Client):
    def send(self):
        batch = self.history.new_batch(1)
        self.http.call("POST", "/add", {"body": body(*batch)})
        self.history.confirm(self.name, batch)

    def work(self):
        asked_at = self.history.next_number()
        for job in self.http.call("POST", "/get", {}):
            self.history.deliver(self.name, job["body"], asked_at)
            # The reply to /delete does not say whether the job was deleted, so no ack is recorded.
            self.http.call("POST", "/delete", {"ids": [job["id"]]})


class Sqs(Client):
    # Clients are slow to make, and can be shared between threads.
    client_of = staticmethod(functools.cache(client_of))

    def connect(self):
        self.sqs = self.client_of(self.server)

    def call(self, action, **fields):
        try:
            return getattr(self.sqs, action)(QueueUrl=QUEUE, **fields)
        except ClientError as error:
            raise Refused(error.response["Error"]["Code"], str(error)) from error

    def send(self):
        batch = self.history.new_batch(3)
        reply = self.call(
            "send_message_batch", Entries=entries({"MessageBody": body(n)} for n in batch)
        )
        assert len(reply["Successful"]) == 3, reply
        self.history.confirm(self.name, batch)

    def work(self):
        asked_at = self.history.next_number()
        for job in self.call("receive_message", WaitTimeSeconds=1).get("Messages", []):
            handle = job["ReceiptHandle"]
            serial = self.history.deliver(self.name, job["Body"], asked_at, handle)
            # A delete succeeds even if another worker has the job by then. So it counts as an ack only if it
            # came while the job was surely hidden.
            hidden_at = time.monotonic()
            self.call("change_message_visibility", ReceiptHandle=handle, VisibilityTimeout=3)
            self.call("delete_message", ReceiptHandle=handle)
            if time.monotonic() < hidden_at + 2:
                self.history.ack(serial)


class Rest(Client):
    """Uses ChronoQueue's API over REST."""

    transport = harness.Rest

    def connect(self):
        self.rpc = self.exit_stack.enter_context(contextlib.closing(self.transport(self.server)))

    def call(self, name, **fields):
        return self.rpc.call(name, {"queue_name": QUEUE, **fields})

    def send(self):
        batch = self.history.new_batch(1)
        self.call(
            "PostMessage", message=harness.message(str(uuid.uuid4()), json.loads(body(*batch)))
        )
        self.history.confirm(self.name, batch)

    def work(self):
        asked_at = self.history.next_number()
        job = self.call("GetNextMessage")
        if message := job.get("message"):
            text = json.dumps(message["metadata"]["payload"]["data"])
            serial = self.history.deliver(self.name, text, asked_at, job["attemptId"])
            ids = {"message_id": message["messageId"], "attempt_id": job["attemptId"]}
            self.call("AcknowledgeMessage", state="COMPLETED", **ids)
            self.history.ack(serial)


class Grpc(Rest):
    """Uses ChronoQueue's API over gRPC."""

    # The service's method descriptors, which are fetched once and never freed: protobuf can crash
    # if descriptors are garbage-collected while other threads run.
    cached_methods: ClassVar = []

    def transport(self, server):
        rpc = harness.Grpc(server, methods=self.cached_methods[0] if self.cached_methods else None)
        self.cached_methods.append(rpc.methods)
        return rpc


class Stomp(Client):
    LOGIN = "CONNECT\naccept-version:1.2\n\n"
    COLON = ":"
    CONFIRMATION = "RECEIPT"
    SUBSCRIBE = (
        f"SUBSCRIBE\nid:0\nack:client-individual\nprefetch-count:2\ndestination:/queue/{QUEUE}\n\n"
    )

    def connect(self):
        self.unread = b""
        self.jobs = []
        self.subscribed_at = None
        self.open()
        self.write(self.LOGIN)
        self.read_frame()

    def open(self):
        connection = socket.create_connection(("127.0.0.1", self.server.stomp_port), TIMEOUT)
        self.socket = self.exit_stack.enter_context(connection)

    def write(self, *frames):
        self.socket.sendall("".join(f"{frame}\0" for frame in frames).encode())

    def read(self):
        return self.socket.recv(1 << 16)

    def read_frame(self):
        while b"\0" not in self.unread:
            if not (more := self.read()):
                raise ConnectionResetError
            self.unread += more
        frame, self.unread = self.unread.split(b"\0", 1)
        head, _, text = frame.decode().lstrip("\n").partition("\n\n")
        first, *lines = head.split("\n")
        headers = dict(line.split(self.COLON, 1) for line in lines if line)
        if first.startswith("ERROR"):
            raise Refused("ERROR", frame.decode())
        if first.startswith("MESSAGE"):
            self.jobs.append(
                (self.history.deliver(self.name, text, self.subscribed_at), headers["ack"])
            )
        return first, headers

    def confirmed(self, *frames):
        """Sends frames, waits for the server's confirmation, and returns its headers."""
        self.write(*frames)
        while not (answer := self.read_frame())[0].startswith(self.CONFIRMATION):
            pass
        return answer[1]

    def send(self):
        batch = self.history.new_batch(2)
        sends = [f"SEND\ndestination:/queue/{QUEUE}\ntransaction:t\n\n{body(n)}" for n in batch]
        self.confirmed("BEGIN\ntransaction:t\n\n", *sends, "COMMIT\ntransaction:t\nreceipt:0\n\n")
        self.history.confirm(self.name, batch)

    def subscribe(self):
        self.write(self.SUBSCRIBE)

    def work(self):
        if self.subscribed_at is None:
            self.subscribed_at = self.history.next_number()
            self.subscribe()
        while not self.jobs:
            self.read_frame()
        self.ack(*self.jobs.pop(0))

    def ack(self, serial, ack_id):
        # The server refuses an ack whose lease has ended only if the ack is in a transaction.
        ack = f"ACK\nid:{ack_id}\ntransaction:t\n\n"
        self.confirmed("BEGIN\ntransaction:t\n\n", ack, "COMMIT\ntransaction:t\nreceipt:0\n\n")
        self.history.ack(serial)


class WebSocket(Stomp):
    def open(self):
        connection = socket.create_connection(("127.0.0.1", self.server.http_port), TIMEOUT)
        self.socket = websocket.WebSocket()
        url = f"ws://127.0.0.1:{self.server.http_port}/ws"
        self.socket.connect(
            url, socket=self.exit_stack.enter_context(connection), suppress_origin=True
        )

    def write(self, *frames):
        self.socket.send("".join(f"{frame}\0" for frame in frames))

    def read(self):
        opcode, data = self.socket.recv_data()
        return b"" if opcode == websocket.ABNF.OPCODE_CLOSE else data


class Ttmp(Stomp):
    LOGIN = "LOGIN /\nlogin: guest\npasscode: guest"
    COLON = ": "
    CONFIRMATION = "OK"

    def send(self):
        batch = self.history.new_batch(1)
        self.confirmed(f"SEND /queue/{QUEUE}\n\n{body(*batch)}")
        self.history.confirm(self.name, batch)

    def subscribe(self):
        self.confirmed(f"SUBSCRIBE /queue/{QUEUE}")

    def ack(self, serial, ack_id):
        self.confirmed(f"ACK {ack_id}")
        self.history.ack(serial)


# The clients that use the shared queue, which is all but `Topic`.
ON_THE_QUEUE = [Native, Tlq, Sqs, Rest, Grpc, Stomp, WebSocket, Ttmp]
