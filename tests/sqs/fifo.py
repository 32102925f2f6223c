"""FIFO queues: order within groups, deduplication, and repeated receives."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from tests.servers import eventually
from tests.sqs.harness import Base, bodies, entries


class Fifo(Base):
    def fill(self, url, names):
        """Sends a message for each name, whose first letter is its group."""
        batch = entries({"MessageBody": name, "MessageGroupId": name[0]} for name in names.split())
        return self.sqs.send_message_batch(QueueUrl=url, Entries=batch)["Successful"]

    def test_a_group_comes_in_order_and_gives_no_more_while_any_is_in_flight(self):
        url = self.fifo()
        sent = self.fill(url, "a1 b1 a2 b2 a3") + self.fill(url, "b3")
        numbers = [int(entry["SequenceNumber"]) for entry in sent]
        self.assertEqual(numbers, sorted(set(numbers)))
        first = self.receive(url, MaxNumberOfMessages=5, AttributeNames=["All"])
        self.assertEqual(bodies(first), ["a1", "a2", "a3", "b1", "b2"])
        self.assertLessEqual(
            {
                "MessageGroupId": "a",
                "SequenceNumber": str(numbers[0]),
                "MessageDeduplicationId": hashlib.sha256(b"a1").hexdigest(),
            }.items(),
            first[0]["Attributes"].items(),
        )
        self.delete(url, first[3])
        self.assertEqual(self.receive(url), [])
        self.hide(url, first[4], 0)
        self.assertEqual(
            [bodies(self.receive(url, VisibilityTimeout=0)) for _ in range(2)], [["b2", "b3"]] * 2
        )

    def test_consumers_that_compete_see_each_group_in_order(self):
        url = self.fifo()
        for n in range(0, 40, 2):
            self.fill(
                url, " ".join(f"{group}{n + more:02}" for group in "abcde" for more in (0, 1))
            )
        seen = []

        def consume():
            for message in self.receive(url, MaxNumberOfMessages=3):
                seen.append(message["Body"])
                self.delete(url, message)
            return len(seen) >= 200

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(eventually, [consume] * 4))
        self.assertEqual(
            sorted(seen, key=lambda name: name[0]),
            [f"{group}{n:02}" for group in "abcde" for n in range(40)],
        )

    def test_a_repeat_gets_the_first_messages_id_and_its_own_checksum(self):
        url = self.fifo(ContentBasedDeduplication="false")
        first = self.send(url, "one", MessageGroupId="a", MessageDeduplicationId="x")
        self.delete(url, self.take(url))
        again = self.send(url, "two", MessageGroupId="b", MessageDeduplicationId="x")
        self.assertEqual(
            [
                again[name] == first[name]
                for name in ("MessageId", "SequenceNumber", "MD5OfMessageBody")
            ],
            [True, True, False],
        )
        self.assertEqual(self.counts(url), [0, 0, 0])
        self.sqs.purge_queue(QueueUrl=url)
        self.assertNotEqual(
            self.send(url, MessageGroupId="a", MessageDeduplicationId="x")["MessageId"],
            first["MessageId"],
        )
        self.assertEqual(self.native("GET", url)["settings"]["dedupe_window"], "5m")

    def test_deduplication_can_count_within_each_group(self):
        url = self.fifo(DeduplicationScope="messageGroup")
        for group in "aab":
            self.send(url, MessageGroupId=group * 128, MessageDeduplicationId="x" * 128)
        self.assertEqual(self.counts(url), [2, 0, 0])

    def test_a_fifo_message_needs_a_group_and_takes_its_queues_delay(self):
        url = self.fifo(ContentBasedDeduplication="false", DelaySeconds=900)
        whole = {"MessageGroupId": "a", "MessageDeduplicationId": "x"}
        for code, fields in [
            ("MissingParameter", {"MessageDeduplicationId": "x"}),
            ("InvalidParameterValue", {"MessageGroupId": "a"}),
            ("InvalidParameterValue", whole | {"DelaySeconds": 1}),
        ]:
            with self.subTest(fields), self.refused(code):
                self.send(url, **fields)
        self.send(url, **whole, DelaySeconds=0)
        self.assertEqual(self.counts(url), [0, 0, 1])
        with self.refused("InvalidAttributeValue"):
            self.sqs.set_queue_attributes(QueueUrl=url, Attributes={"FifoQueue": "false"})

    def test_a_handle_that_has_lapsed_does_not_delete(self):
        url = self.fifo()
        self.fill(url, "a1")
        lapsed = self.take(url, VisibilityTimeout=0)
        with self.refused("InvalidParameterValue"):
            self.delete(url, lapsed)
        self.take(url)
        self.delete(url, lapsed)
        self.assertEqual(self.counts(url), [0, 1, 0])

    def test_a_receive_can_be_repeated_until_one_of_its_messages_changes(self):
        url = self.fifo()
        self.fill(url, "a1 a2")
        first = self.receive(url, ReceiveRequestAttemptId="x")
        for _ in range(2):
            self.assertEqual(self.receive(url, ReceiveRequestAttemptId="x"), first)
        self.assertEqual(self.receive(url, ReceiveRequestAttemptId="y"), [])
        self.hide(url, first[1], 600)
        self.assertEqual(self.receive(url, ReceiveRequestAttemptId="x"), [])
        for message in first:
            self.delete(url, message)
        self.assertEqual(self.counts(url), [0, 0, 0])
        self.assertEqual(self.receive(self.queue(), ReceiveRequestAttemptId="is ignored"), [])
