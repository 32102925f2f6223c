"""Sending, receiving and deleting on standard queues."""

import hashlib
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.sqs.harness import Base, bodies, entries


def text(value, data_type="String"):
    return {"DataType": data_type, "StringValue": value}


def md5_of(attributes):
    """Works out the checksum of attributes as the SDKs that verify it do."""

    def sized(value):
        value = value if isinstance(value, bytes) else value.encode()
        return len(value).to_bytes(4, "big") + value

    parts = [
        sized(name)
        + sized(value["DataType"])
        + (
            b"\2" + sized(value["BinaryValue"])
            if "BinaryValue" in value
            else b"\1" + sized(value["StringValue"])
        )
        for name, value in sorted(attributes.items())
    ]
    return hashlib.md5(b"".join(parts)).hexdigest()


class Messages(Base):
    def test_a_body_comes_back_exactly(self):
        url = self.queue()
        for body in ["a\r\nb\t<&>\"'+%20 é\U0001f438\ufffd", " ", "é" * (1 << 19)]:
            sent = self.send(url, body)
            message = self.take(url)
            self.assertEqual((message["MessageId"], message["Body"]), (sent["MessageId"], body))
            self.assertEqual(
                {sent["MD5OfMessageBody"], message["MD5OfBody"]},
                {hashlib.md5(body.encode()).hexdigest()},
            )
            self.assertEqual(str(uuid.UUID(message["MessageId"])), message["MessageId"])
            self.assertFalse(
                {"MessageAttributes", "MD5OfMessageAttributes", "SequenceNumber"}
                & {*sent, *message}
            )
            self.delete(url, message)
        self.assertNotIn("Messages", self.sqs.receive_message(QueueUrl=url))
        self.assertEqual(self.counts(url), [0, 0, 0])

    def test_attributes_keep_their_types_and_come_as_they_are_asked_for(self):
        url = self.queue(VisibilityTimeout=0)
        known = self.send(self.queue(), MessageAttributes={"Foo": text("Bar")})
        self.assertEqual(known["MD5OfMessageAttributes"], "ae7155c6026991b6d54b11589678bf9c")
        attributes = {
            "a.plain": text("é\r"),
            "a.long": text("12", "Number.java.lang.Long"),
            "Bytes": {"DataType": "Binary.gzip", "BinaryValue": bytes(range(256)) * 2000},
            "large": text('"' * 300_000),
            "body-encoding": text("x"),
            "x-attributes": text("y"),
            "x-source-queue": text("z"),
        }
        trace = {"AWSTraceHeader": text("Root=1")}
        sent = self.send(url, MessageAttributes=attributes, MessageSystemAttributes=trace)
        self.assertEqual(sent["MD5OfMessageAttributes"], md5_of(attributes))
        self.assertEqual(sent["MD5OfMessageSystemAttributes"], md5_of(trace))
        for asked, names in [
            (["All"], attributes),
            ([".*"], attributes),
            (["a.*", "Bytes", "no"], ["a.plain", "a.long", "Bytes"]),
        ]:
            message = self.take(url, MessageAttributeNames=asked)
            expected = {name: attributes[name] for name in names}
            self.assertEqual(
                (message["MessageAttributes"], message["MD5OfMessageAttributes"]),
                (expected, md5_of(expected)),
            )
        self.assertEqual(message["Attributes"]["AWSTraceHeader"], "Root=1")
        self.assertNotIn("DeadLetterQueueSourceArn", message["Attributes"])
        self.assertEqual(
            set(self.receive(url)[0]), {"MessageId", "ReceiptHandle", "Body", "MD5OfBody"}
        )

    def test_bad_messages_are_refused(self):
        url = self.queue()
        bad_attributes = [
            {"a": text("")},
            {"a": text("x", "Text")},
            {"a": text("x", "Number")},
            {"a": text("x", "Binary")},
            {"AWS.a": text("x")},
            {"a..b": text("x")},
            {"a b": text("x")},
            {f"a{n}": text("x") for n in range(11)},
        ]
        for code, fields in [
            ("MissingParameter", {"body": ""}),
            ("InvalidMessageContents", {"body": "\0"}),
            ("InvalidMessageContents", {"body": "\uffff"}),
            ("InvalidMessageContents", {"MessageAttributes": {"a": text("\1")}}),
            (
                "InvalidParameterValue",
                {"body": "x" * (1 << 20), "MessageAttributes": {"a": text("b")}},
            ),
            ("InvalidParameterValue", {"DelaySeconds": 901}),
            ("InvalidParameterValue", {"MessageDeduplicationId": "a"}),
            ("InvalidParameterValue", {"MessageGroupId": "a b"}),
            ("InvalidParameterValue", {"MessageGroupId": ""}),
            ("InvalidParameterValue", {"MessageSystemAttributes": {"SenderId": text("a")}}),
            *[("InvalidParameterValue", {"MessageAttributes": bad}) for bad in bad_attributes],
        ]:
            with self.subTest(str(fields)[:100]), self.refused(code):
                self.send(url, **fields)
        for fields in [
            {"MaxNumberOfMessages": 11},
            {"WaitTimeSeconds": 21},
            {"VisibilityTimeout": -1},
        ]:
            with self.subTest(fields), self.refused("InvalidParameterValue"):
                self.receive(url, **fields)
        self.assertEqual(self.counts(url), [0, 0, 0])

    def test_a_bad_entry_fails_alone_and_a_bad_batch_whole(self):
        url = self.queue()
        self.server.call("PUT", "/api/schemas/numbers", {"type": "number"})
        self.native("PUT", url, request={"schema": "numbers"})
        reply = self.sqs.send_message_batch(
            QueueUrl=url, Entries=entries({"MessageBody": body} for body in ["1", "\0", "x", "2"])
        )
        self.assertEqual([entry["Id"] for entry in reply["Successful"]], ["0", "3"])
        failures = [(entry["Id"], entry["Code"], entry["SenderFault"]) for entry in reply["Failed"]]
        self.assertEqual(
            failures, [("1", "InvalidMessageContents", True), ("2", "InvalidParameterValue", True)]
        )
        for code, batch in [
            ("EmptyBatchRequest", []),
            ("TooManyEntriesInBatchRequest", entries([{"MessageBody": "1"}] * 12)),
            ("BatchEntryIdsNotDistinct", [{"Id": "a", "MessageBody": "1"}] * 2),
            ("InvalidBatchEntryId", [{"Id": "a b", "MessageBody": "1"}]),
            ("BatchRequestTooLong", entries([{"MessageBody": "1" * 600_000}] * 2)),
        ]:
            with self.subTest(code), self.refused(code):
                self.sqs.send_message_batch(QueueUrl=url, Entries=batch)

        first, second = ({"ReceiptHandle": it["ReceiptHandle"]} for it in self.receive(url))
        changes = [first | {"VisibilityTimeout": 0}, second | {"VisibilityTimeout": 600}, second]
        reply = self.sqs.change_message_visibility_batch(QueueUrl=url, Entries=entries(changes))
        self.assertEqual([entry["Code"] for entry in reply["Failed"]], ["MissingParameter"])
        reply = self.sqs.delete_message_batch(
            QueueUrl=url, Entries=entries([{"ReceiptHandle": "x"}, second])
        )
        self.assertEqual(
            (reply["Failed"][0]["Code"], reply["Successful"]),
            ("ReceiptHandleIsInvalid", [{"Id": "1"}]),
        )
        self.assertEqual(self.counts(url), [1, 0, 0])

    def test_a_handle_counts_until_its_message_is_received_again(self):
        url = self.queue()
        self.send(url)
        lapsed = self.take(url, VisibilityTimeout=0)
        self.hide(url, lapsed, 600)
        self.assertEqual(self.counts(url), [0, 1, 0])
        with self.refused("InvalidParameterValue"):
            self.hide(url, lapsed, 43_201)
        self.hide(url, lapsed, 1)
        latest = self.take(url, VisibilityTimeout=0)
        self.assertEqual(
            latest["Attributes"], lapsed["Attributes"] | {"ApproximateReceiveCount": "2"}
        )

        self.delete(url, lapsed)
        with self.refused("InvalidParameterValue"):
            self.hide(url, lapsed, 600)
        self.assertEqual(self.counts(url), [1, 0, 0])
        with self.refused("ReceiptHandleIsInvalid", 404):
            self.delete(self.queue(), latest)
        self.delete(url, latest)
        self.delete(url, latest)
        with self.refused("InvalidParameterValue"):
            self.hide(url, latest, 600)
        self.assertEqual(self.counts(url), [0, 0, 0])

    def test_messages_that_have_lapsed_come_back_together(self):
        url = self.queue()
        self.sqs.send_message_batch(QueueUrl=url, Entries=entries([{"MessageBody": "x"}] * 10))
        self.assertEqual([len(self.receive(url, VisibilityTimeout=0)) for _ in range(2)], [10, 10])

    def test_a_messages_own_delay_beats_the_queues_and_wakes_a_long_poll(self):
        url = self.queue(DelaySeconds=900, ReceiveMessageWaitTimeSeconds=20)
        with ThreadPoolExecutor() as pool:
            poll = pool.submit(self.receive, url)
            self.send(url, "later")
            self.send(url, "soon", DelaySeconds=1)
            self.assertEqual(bodies(poll.result()), ["soon"])
        self.send(url, "now", DelaySeconds=0)
        self.assertEqual(bodies(self.receive(url, WaitTimeSeconds=0)), ["now"])

    def test_a_quiet_tenant_is_not_kept_behind_a_noisy_one(self):
        url = self.queue()
        for _ in range(10):
            self.sqs.send_message_batch(
                QueueUrl=url,
                Entries=entries([{"MessageBody": "noisy", "MessageGroupId": "a"}] * 10),
            )
        self.send(url, "quiet", MessageGroupId="b")
        self.assertEqual(bodies(self.receive(url)), ["noisy"] * 10)
        self.assertEqual(self.take(url)["Attributes"]["MessageGroupId"], "b")
        self.assertEqual([len(self.receive(url)) for _ in range(10)], [10] * 9 + [0])

    def test_an_extension_that_the_queues_timeout_cuts_short_is_refused(self):
        url = self.queue()
        self.native("PUT", url, request={"timeout": "1m"})
        self.send(url)
        with self.refused("InvalidParameterValue"):
            self.hide(url, self.take(url), 600)

    def test_a_full_queue_asks_the_client_to_try_again(self):
        url = self.queue()
        self.native("PUT", url, request={"max_messages": 0})
        with self.refused("RequestThrottled"):
            self.send(url)

    def test_other_workers_take_the_same_jobs_and_see_their_stories(self):
        url = self.queue()
        sent = self.send(url, MessageGroupId="acme", MessageAttributes={"task": text("report")})
        self.hide(url, self.take(url), 0)
        [job] = self.native("POST", url, "/receive", {})["messages"]
        self.assertEqual(
            (job["id"], job["key"], job["headers"], job["attempt"]),
            (sent["MessageId"], "acme", {"task": "report"}, 2),
        )
        story = self.native("GET", url, f"/messages/{job['id']}")["attempts"]
        self.assertEqual([attempt["outcome"] for attempt in story], ["failed", None])

    def test_what_other_protocols_send_is_made_fit_or_else_dead(self):
        url = self.queue(VisibilityTimeout=0)
        headers = {"fit": "yes", "not fit": "x", "empty": "", "control": "\1", "x-attributes": "{"}
        jobs = [
            {"body_base64": "/w=="},
            {"body": ""},
            {"body": "job", "id": "order 7", "headers": headers},
        ]
        self.native("POST", url, "/send", {"messages": jobs})
        first, second = self.take(url), self.take(url)
        self.assertEqual(
            (second["Body"], second["MessageAttributes"]), ("job", {"fit": text("yes")})
        )
        self.assertEqual(str(uuid.UUID(first["MessageId"])), second["MessageId"])
        self.delete(url, second)
        self.assertEqual(
            self.native("GET", url)["counts"], {"scheduled": 0, "ready": 0, "leased": 0, "dead": 2}
        )
