"""A boto3 client for a server, and a base class for the tests that use one."""

import contextlib
import time
import uuid

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.servers import TIMEOUT

REGION = "eu-west-3"


def client_of(server, key=("any", "thing"), url=None, **config):
    """Returns a client that neither retries nor checks parameters, so the server sees each fault."""
    session = boto3.Session(*key, region_name=REGION)
    settings = {"retries": {"total_max_attempts": 1}, "parameter_validation": False, "proxies": {}}
    return session.client("sqs", endpoint_url=url or server.url, config=Config(**settings | config))


def bodies(messages):
    return [message["Body"] for message in messages]


def entries(all_fields):
    return [{"Id": str(n), **fields} for n, fields in enumerate(all_fields)]


class Base:
    """Shorthands for a test that has `server` and `sqs`, its client."""

    def name(self):
        return f"q{uuid.uuid4().hex}"

    def queue(self, suffix="", **attributes):
        """Creates a queue of its own for a test, and returns the URL."""
        attributes = {name: str(value) for name, value in attributes.items()}
        return self.sqs.create_queue(QueueName=self.name() + suffix, Attributes=attributes)[
            "QueueUrl"
        ]

    def fifo(self, **attributes):
        return self.queue(
            ".fifo", **{"FifoQueue": "true", "ContentBasedDeduplication": "true"} | attributes
        )

    def attributes(self, url, *names):
        return self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=names or ["All"]).get(
            "Attributes", {}
        )

    def arn(self, url):
        return self.attributes(url, "QueueArn")["QueueArn"]

    def counts(self, url):
        """Returns how many messages are visible, in flight and delayed."""
        found = self.attributes(url)
        return [
            int(found[f"ApproximateNumberOfMessages{kind}"])
            for kind in ("", "NotVisible", "Delayed")
        ]

    def send(self, url, body="job", **more):
        return self.sqs.send_message(QueueUrl=url, MessageBody=body, **more)

    def receive(self, url, **more):
        return self.sqs.receive_message(QueueUrl=url, **{"MaxNumberOfMessages": 10} | more).get(
            "Messages", []
        )

    def take(self, url, **more):
        """Waits for one message, and returns it with all its attributes."""
        wanted = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"]}
        deadline = time.monotonic() + TIMEOUT
        while not (
            found := self.receive(url, MaxNumberOfMessages=1, WaitTimeSeconds=20, **wanted | more)
        ):
            self.assertLess(time.monotonic(), deadline, "no message comes")
        return found[0]

    def delete(self, url, message):
        self.sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])

    def hide(self, url, message, seconds):
        self.sqs.change_message_visibility(
            QueueUrl=url, ReceiptHandle=message["ReceiptHandle"], VisibilityTimeout=seconds
        )

    def native(self, method, url, route="", request=None):
        """Calls the native API on the queue that has this URL."""
        return self.server.call(method, f"/api/queues/{url.rsplit('/', 1)[1]}{route}", request)

    @contextlib.contextmanager
    def refused(self, code, status=400):
        with self.assertRaises(ClientError) as caught:
            yield
        reply = caught.exception.response
        found = reply["Error"]["Code"].removeprefix("AWS.SimpleQueueService.")
        self.assertEqual(
            (found, reply["ResponseMetadata"]["HTTPStatusCode"]), (code, status), reply
        )
