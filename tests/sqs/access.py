"""Signatures, by botocore's own signer, and what a server without users or behind a proxy takes."""

import datetime
import json
import os
import signal
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from botocore.auth import SigV4Auth, SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.servers import TIMEOUT, Server, eventually
from tests.sqs.harness import REGION, Base, client_of

LIST = b"Action=ListQueues"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
JSON = {"Content-Type": "application/x-amz-json-1.0", "X-Amz-Target": "AmazonSQS.ListQueues"}


class Access(Base, unittest.TestCase):
    def setUp(self):
        self.config = Path(self.enterContext(tempfile.TemporaryDirectory()), "millpond.toml")

    def start(self, settings="", *users):
        """Starts a server, and returns the access keys of its users."""
        self.config.write_text(settings)
        keys = [self.user(f"add {user} --key") for user in users]
        self.server = self.enterContext(Server("--memory", "--config", str(self.config)))
        self.sqs = client_of(self.server, *keys[:1])
        return keys

    def user(self, words):
        command = [os.environ["BINARY"], "user", *words.split(), "--config", self.config, "--json"]
        key = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        return key["access_key_id"], key["secret_access_key"]

    def signed(
        self,
        key,
        method="POST",
        path="/",
        body=LIST,
        headers=FORM,
        signer=SigV4Auth,
        service="sqs",
        minutes_ago=0,
        **options,
    ):
        """Returns the arguments of `Server.http` for a signed request."""
        request = AWSRequest(method, self.server.url + path, dict(headers), body)
        auth = signer(Credentials(*key), service, REGION, **options)
        then = datetime.datetime.now(datetime.UTC) - datetime.timedelta(minutes=minutes_ago)
        modify = auth._modify_request_before_signing

        def at_that_time(request):
            request.context["timestamp"] = then.strftime("%Y%m%dT%H%M%SZ")
            modify(request)

        with mock.patch.object(auth, "_modify_request_before_signing", at_that_time):
            auth.add_auth(request)
        path = urlsplit(request.url)._replace(scheme="", netloc="").geturl()
        return {"method": method, "path": path, "body": body, "headers": dict(request.headers)}

    def assert_answered(self, request, status, text):
        found, _, reply = self.server.http(**request)
        self.assertTrue(found == status and text in reply, (request, found, reply))

    def test_wrong_expired_and_altered_signatures_are_refused(self):
        [key] = self.start("", "ada --role admin")
        url = self.queue()
        form, as_json = self.signed(key), self.signed(key, body=b"{}", headers=JSON)
        in_url = {
            "method": "GET",
            "path": "/?Action=ListQueues&A=%C3%A9%20~",
            "body": None,
            "headers": {},
            "signer": SigV4QueryAuth,
        }
        link = self.signed(key, **in_url, expires=3600, minutes_ago=59)
        spaced = self.signed(key, path="/000000000000/a%20b", headers=FORM | {"X-Note": "a   b"})
        for request in [form, as_json, link, spaced, self.signed(key, minutes_ago=14)]:
            self.assert_answered(request, 200, url)

        def with_header(request, name, value):
            return request | {"headers": request["headers"] | {name: value}}

        for request in [
            self.signed((key[0], key[1] + "x")),
            self.signed(key, service="s3"),
            self.signed(key, minutes_ago=16),
            self.signed(key, minutes_ago=-16),
            self.signed(key, **in_url, expires=3600, minutes_ago=61),
            link | {"path": link["path"].replace("Expires=3600", "Expires=7200")},
            link | {"path": link["path"].replace("ListQueues", "PurgeQueue")},
            form | {"body": b"Action=PurgeQueue"},
            form | {"path": "/?QueueNamePrefix=a"},
            form | {"path": "/000000000000/a"},
            with_header(form, "Host", "elsewhere"),
            with_header(form, "X-Amz-Target", "AmazonSQS.PurgeQueue"),
            with_header(as_json, "X-Amz-Target", "AmazonSQS.PurgeQueue"),
            with_header(form, "Authorization", f"AWS4-HMAC-SHA256 Credential={key[0]}"),
        ]:
            self.assert_answered(request, 403, "SignatureDoesNotMatch")
        self.assert_answered(self.signed(("OTHER", key[1])), 403, "InvalidClientTokenId")
        self.assert_answered(form | {"headers": FORM}, 403, "MissingAuthenticationToken")

    def test_a_key_stays_private_and_ends_when_it_is_replaced(self):
        self.config.touch()
        self.config.chmod(0o644)
        [old] = self.start("", "ada --role admin")
        self.assertEqual(self.config.stat().st_mode & 0o777, 0o640)
        url = self.queue()
        new = self.user("key ada --replace")
        self.server.process.send_signal(signal.SIGHUP)
        eventually(lambda: url in self.server.http(**self.signed(new))[2])
        self.assert_answered(self.signed(old), 403, "InvalidClientTokenId")

    def test_a_keys_id_alone_cannot_use_up_the_servers_room(self):
        _, leaked = self.start(
            "max_bytes_in_flight = '16MiB'", "ada --role admin", "bob --role producer"
        )
        head = f"POST / HTTP/1.1\r\nHost: localhost\r\nAuthorization: AWS4-HMAC-SHA256 Credential={leaked[0]}\r\n"
        answers = []
        for _ in range(4):
            connection = socket.create_connection(("127.0.0.1", self.server.http_port), TIMEOUT)
            self.enterContext(connection)
            connection.sendall(
                f"{head}Content-Length: 4000000\r\nExpect: 100-continue\r\n\r\n".encode()
            )
            answers.append(connection.recv(12))
        self.assertEqual(answers, [b"HTTP/1.1 100"] + [b"HTTP/1.1 400"] * 3)
        self.send(self.queue(), "x" * 1_000_000)

    def test_an_unknown_key_is_anonymous_and_a_wrong_secret_is_not(self):
        [key] = self.start("anonymous = ['open*']", "ada --role admin")
        closed = self.queue()
        self.sqs = client_of(self.server)
        url = self.sqs.create_queue(QueueName="open")["QueueUrl"]
        self.assertEqual(self.sqs.list_queues()["QueueUrls"], [url])
        with self.refused("AccessDenied", 403):
            self.send(closed)
        with self.refused("SignatureDoesNotMatch", 403):
            client_of(self.server, (key[0], "wrong")).list_queues()

    def test_no_web_page_gets_at_a_server_without_users(self):
        self.start()
        url, key = self.queue(), ("any", "thing")
        get = {
            "method": "GET",
            "path": f"{urlsplit(url).path}?Action=DeleteQueue",
            "body": None,
            "headers": {},
        }
        self.assert_answered(get, 403, "MissingAuthenticationToken")
        self.assert_answered(
            self.signed(key, **get, signer=SigV4QueryAuth), 403, "MissingAuthenticationToken"
        )
        self.assert_answered(
            self.signed(key, headers=FORM | {"Origin": "http://example.org"}), 403, "AccessDenied"
        )
        self.assert_answered(
            self.signed(key, headers=FORM | {"Host": "example.org"}), 403, "AccessDenied"
        )
        self.assert_answered(self.signed(key, **get), 200, "<DeleteQueueResponse")

    def test_a_queues_url_has_the_host_that_its_client_can_reach(self):
        self.start()
        self.sqs = client_of(self.server, url=self.server.url.replace("127.0.0.1", "localhost"))
        self.assertTrue(self.queue().startswith(f"http://localhost:{self.server.http_port}/0"))
        self.start("public_url = 'https://queues.example.org/'")
        self.assertTrue(self.queue().startswith("https://queues.example.org/0"))

    def test_malformed_requests_get_errors_in_their_own_protocol(self):
        self.start()
        send = JSON | {"X-Amz-Target": "AmazonSQS.SendMessage"}
        half_a_pair = json.dumps({"QueueUrl": self.queue(), "MessageBody": "\ud800"}).encode()
        for headers, body, expected in [
            (FORM, b"Action=Fly", "<Code>InvalidAction</Code>"),
            (FORM, b"Action=SendMessage", "<Code>MissingParameter</Code>"),
            (FORM, LIST + b"&a" * 2, "<Code>InvalidParameterValue</Code>"),
            (
                JSON | {"X-Amz-Target": "AmazonSQS.Fly"},
                b"{}",
                "com.amazon.coral.service#UnknownOperationException",
            ),
            (send, b"{", "com.amazon.coral.service#InvalidParameterValueException"),
            (send, b'{"a":[' + b'"",' * 10_000 + b"0]}", "at most 2000 parameters"),
            (send, b"", "com.amazon.coral.service#MissingRequiredParameterException"),
            (send, half_a_pair, "com.amazonaws.sqs#InvalidMessageContents"),
        ]:
            self.assert_answered(
                {"method": "POST", "path": "/", "body": body, "headers": headers}, 400, expected
            )
