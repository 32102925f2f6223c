"""Runs real clients against the server: stomp.py, @stomp/stompjs, netcat and the examples."""

import base64
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
import unittest
import uuid
from pathlib import Path

import stomp

from tests.servers import ROOT, TIMEOUT, Server

HERE = Path(__file__).parent
HEADERS = {"trace-id": "a:b\\d é", "content-type": "application/x-test"}
BODIES = [b"", "héllo\r\n".encode(), b"\n\nnot: a header\n", bytes(range(256)), b"\xff" * 300_000]


def setUpModule():
    global SERVER
    data = unittest.enterModuleContext(tempfile.TemporaryDirectory())
    SERVER = Server("--data", data)
    unittest.addModuleCleanup(SERVER.stop)


def api(path, request=None):
    """Calls the native API: a POST of `request` if there is one, and otherwise a GET."""
    return SERVER.call("GET" if request is None else "POST", f"/api/{path}", request)


def unfinished(name):
    return sum(api(f"queues/{name}")["counts"].values())


def to_base64(body):
    return base64.b64encode(body).decode()


class Http:
    def send(self, name):
        fields = {"content_type": HEADERS["content-type"], "headers": dict(HEADERS)}
        del fields["headers"]["content-type"]
        messages = [{"body_base64": to_base64(body), **fields} for body in BODIES]
        api(f"queues/{name}/send", {"messages": messages})

    def receive(self, name, count):
        jobs = api(f"queues/{name}/receive", {"max": count})["messages"]
        api(f"queues/{name}/ack", {"receipts": [job["receipt"] for job in jobs]})
        for job in jobs:
            body = job["body"].encode() if "body" in job else base64.b64decode(job["body_base64"])
            yield body, {**job["headers"], "content-type": job["content_type"]}


class Session(stomp.ConnectionListener):
    """A stomp.py connection, which ends with a confirmed DISCONNECT."""

    def __init__(self, connection):
        self.connection = connection
        self.messages = queue.Queue()
        self.answers = queue.Queue()
        self.on_message = self.messages.put
        self.on_receipt = self.answers.put
        self.on_error = self.answers.put
        connection.set_listener("session", self)
        connection.connect("guest", "pass:with\\both", wait=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.confirmed(self.connection.disconnect)

    def confirmed(self, call, *arguments, **named):
        """Makes a stomp.py call with a `receipt` header, and waits for the RECEIPT frame."""
        call(*arguments, receipt=str(uuid.uuid4()), **named)
        answer = self.answers.get(timeout=TIMEOUT)
        assert answer.cmd == "RECEIPT", answer

    def next(self):
        return self.messages.get(timeout=TIMEOUT)


class StompPy:
    def __init__(self, kind):
        self.kind = kind

    def open(self, **options):
        return Session(self.kind([("127.0.0.1", SERVER.stomp_port)], auto_decode=False, **options))

    def ack_arguments(self, frame):
        """Returns the arguments that identify a message to ack or nack in this STOMP version."""
        return {
            stomp.Connection10: [frame.headers["message-id"]],
            stomp.Connection11: [frame.headers["message-id"], frame.headers["subscription"]],
            stomp.Connection12: [frame.headers["ack"]],
        }[self.kind]

    def send(self, name):
        with self.open() as session:
            for body in BODIES:
                session.confirmed(session.connection.send, f"/queue/{name}", body, **HEADERS)

    def receive(self, name, count):
        with self.open() as session:
            session.connection.subscribe(f"/queue/{name}", id="1", ack="client")
            frames = [session.next() for _ in range(count)]
            session.connection.ack(*self.ack_arguments(frames[-1]))
        return [(frame.body, frame.headers) for frame in frames]


class StompJs:
    def run(self, *arguments, given=""):
        command = [
            "node",
            HERE / "stompjs.js",
            f"ws://127.0.0.1:{SERVER.http_port}/ws",
            *map(str, arguments),
        ]
        return subprocess.check_output(command, input=given, text=True, timeout=TIMEOUT)

    def send(self, name):
        messages = [{"body": to_base64(body), "headers": HEADERS} for body in BODIES]
        self.run("send", name, given=json.dumps(messages))

    def receive(self, name, count):
        messages = json.loads(self.run("receive", name, count))
        return [(base64.b64decode(message["body"]), message["headers"]) for message in messages]


class Netcat:
    LOGIN = b"LOGIN ttmp://localhost/\nlogin: guest\npasscode: guest\0\n"

    def command(self):
        return ["nc", "-N", "-w", str(TIMEOUT), "127.0.0.1", str(SERVER.stomp_port)]

    def send(self, name):
        head = f"SEND /queue/{name}\n" + "".join(f"{k}: {v}\n" for k, v in HEADERS.items())
        typed = self.LOGIN
        for body in BODIES:
            rest = b"\n" + body
            if b"\0" in body:
                rest = b"body-encoding: base64\n\n" + base64.encodebytes(body)
            typed += head.encode() + rest + b"\0\n"
        answers = subprocess.check_output(self.command(), input=typed)
        assert answers.count(b"OK\nmessage-id: ") == len(BODIES), answers

    def receive(self, name, count):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(self.command(), **pipes) as netcat:
            netcat.stdin.write(self.LOGIN + f"SUBSCRIBE /queue/{name}\0\n".encode())
            unread = b""
            while count:
                while b"\0\n" not in unread:
                    more = netcat.stdout.read(1 << 16)
                    assert more, "netcat has ended"
                    unread += more
                frame, unread = unread.split(b"\0\n", 1)
                head, body = frame.split(b"\n\n", 1)
                first, *lines = head.decode().split("\n")
                headers = dict(line.split(": ", 1) for line in lines)
                assert not first.startswith("ERROR"), first
                if first.startswith("MESSAGE"):
                    yield base64.b64decode(body) if "body-encoding" in headers else body, headers
                    netcat.stdin.write(f"ACK {headers['ack']}\0\n".encode())
                    count -= 1
            netcat.communicate(b"LOGOUT\0\n")


CLIENTS = {
    "http": Http(),
    "stomp.py-1.0": StompPy(stomp.Connection10),
    "stomp.py-1.1": StompPy(stomp.Connection11),
    "stomp.py-1.2": StompPy(stomp.Connection12),
    "stompjs": StompJs(),
    "netcat": Netcat(),
}


class Clients(unittest.TestCase):
    def test_what_each_sends_every_other_receives_byte_for_byte(self):
        for name, receiver in CLIENTS.items():
            with self.subTest(name):
                for sender in CLIENTS.values():
                    sender.send(name)
                received = list(receiver.receive(name, len(CLIENTS) * len(BODIES)))
                self.assertTrue([body for body, _ in received] == BODIES * len(CLIENTS))
                for _, headers in received:
                    self.assertEqual(headers["trace-id"], HEADERS["trace-id"])
                    self.assertEqual(headers["content-type"], HEADERS["content-type"])
                self.assertEqual(unfinished(name), 0)

    def test_stomp_py_can_nack_and_commit_with_heart_beats(self):
        for name in ["stomp.py-1.1", "stomp.py-1.2"]:
            client = CLIENTS[name]
            with self.subTest(name), client.open(heartbeats=(1000, 1000)) as session:
                connection = session.connection
                jobs = f"{name}.jobs"
                connection.subscribe(f"/queue/{jobs}", id="1", ack="client-individual")
                connection.subscribe("/topic/done", id="2")
                connection.send(f"/queue/{jobs}", "job")
                connection.nack(*client.ack_arguments(session.next()))
                job = session.next()
                self.assertEqual(job.headers["redelivered"], "true")

                transaction = connection.begin()
                connection.send(f"/queue/{name}.next", "result", transaction=transaction)
                connection.ack(*client.ack_arguments(job), transaction=transaction)
                session.confirmed(connection.commit, transaction)
                self.assertEqual((unfinished(jobs), unfinished(f"{name}.next")), (0, 1))
                connection.send("/topic/done", name)
                self.assertEqual(session.next().body, name.encode())

    def test_stomp_py_works_over_websocket(self):
        connection = stomp.WSConnection([("127.0.0.1", SERVER.http_port)], ws_path="/ws")
        with Session(connection) as session:
            connection.subscribe("/queue/websocket", id="1")
            connection.send("/queue/websocket", "hello")
            self.assertEqual(session.next().body, "hello")

    def test_the_manuals_worker_outlasts_its_heart_beats_in_a_long_job(self):
        manual = (ROOT / "docs/stomp.md").read_text()
        example = (
            manual.split("```python")[1].split("```")[0].replace("61613", str(SERVER.stomp_port))
        )
        # Simulate a job of 40 s with heart-beats every 10 s, at ten times the speed.
        example = example.replace("10000", "1000").replace("print(", "time.sleep(4); print(")
        command = [sys.executable, "-c", f"import time\n{example}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            first_line = worker.stdout.readline()
            deadline = time.monotonic() + TIMEOUT
            while api("queues/emails")["counts"]["leased"] and time.monotonic() < deadline:
                time.sleep(0.01)
            worker.terminate()
        self.assertEqual((first_line, unfinished("emails")), (b"working on hello\n", 0))

    def test_the_workers_to_copy_ack_a_good_job_and_nack_a_bad_one(self):
        variables = {**os.environ, "MILLPOND_URL": SERVER.url, "no_proxy": "*"}
        for program, file in [(sys.executable, "py"), ("node", "mjs"), ("bash", "sh")]:
            name = f"a/b {file}"
            path = f"queues/a%2Fb%20{file}"
            bodies = [b"not JSON", b"\xff", b'{"to":"ada"}', b'{"to":"bob"}']
            jobs = [{"body_base64": to_base64(body), "max_attempts": 1} for body in bodies]
            api(f"{path}/send", {"messages": jobs})
            command = [program, ROOT / f"examples/worker.{file}", name]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with self.subTest(file), subprocess.Popen(command, env=variables, **pipes) as worker:
                lines = [worker.stdout.readline() for _ in range(2)]
                worker.terminate()
                self.assertEqual(lines, [b"writing to ada\n", b"writing to bob\n"])
                counts = api(path)["counts"]
                # The worker may have been stopped before it acked the last job.
                self.assertEqual((counts["dead"], counts["ready"]), (2, 0))
                self.assertLessEqual(counts["leased"], 1)

    def test_the_reader_to_copy_goes_on_in_order_after_a_crash(self):
        variables = {**os.environ, "MILLPOND_URL": SERVER.url, "no_proxy": "*"}
        api("topics/replayed/publish", {"messages": [{"body": body} for body in "abc"]})
        api("topics/replayed/publish", {"body_base64": "/w=="})
        leased = api("topics/replayed/groups/g/poll", {"max": 2, "lease": "1h"})["messages"]
        api("topics/replayed/groups/g/ack", {"receipts": [leased[0]["receipt"]]})
        command = [sys.executable, ROOT / "examples/reader.py", "replayed", "g"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as reader:
            lines = [reader.stdout.readline() for _ in range(3)]
            reader.terminate()
        self.assertEqual(lines, [b"1 b\n", b"2 c\n", b"3 /w==\n"])

    def test_stompjs_can_request_reply_nack_and_commit(self):
        CLIENTS["stompjs"].run("tour", "tour")
        self.assertEqual(unfinished("tour"), 0)


if __name__ == "__main__":
    unittest.main()
