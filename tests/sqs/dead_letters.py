"""Dead-letter queues, and the tasks that move their messages back."""

import json

from tests.servers import eventually
from tests.sqs.harness import Base, bodies, entries


class DeadLetters(Base):
    def policy(self, target, count=1):
        return json.dumps({"deadLetterTargetArn": self.arn(target), "maxReceiveCount": count})

    def bury(self, url, count):
        """Sends messages to a queue whose `maxReceiveCount` is 1, and fails them."""
        self.sqs.send_message_batch(
            QueueUrl=url,
            Entries=entries({"MessageBody": str(n), "MessageGroupId": "a"} for n in range(count)),
        )
        for message in self.receive(url):
            self.hide(url, message, 0)

    def ended_task(self, dead):
        def look():
            [task] = self.sqs.list_message_move_tasks(SourceArn=self.arn(dead))["Results"]
            return task["Status"] not in ("RUNNING", "CANCELLING") and task

        return eventually(look)

    def test_a_message_moves_after_its_last_receive_and_its_count_goes_on(self):
        dead = self.queue()
        url = self.queue(RedrivePolicy=self.policy(dead, "2"), VisibilityTimeout=0)
        self.assertEqual(
            json.loads(self.attributes(url)["RedrivePolicy"]), json.loads(self.policy(dead, 2))
        )
        self.send(url, MessageAttributes={"n": {"DataType": "Number", "StringValue": "1"}})
        first = self.take(url)
        self.take(url)
        self.assertEqual(self.receive(url), [])
        letter = self.take(dead)
        added = {"ApproximateReceiveCount": "3", "DeadLetterQueueSourceArn": self.arn(url)}
        self.assertEqual(
            letter,
            first
            | {"Attributes": first["Attributes"] | added, "ReceiptHandle": letter["ReceiptHandle"]},
        )

        self.assertEqual(self.sqs.list_dead_letter_source_queues(QueueUrl=dead)["queueUrls"], [url])
        self.sqs.set_queue_attributes(QueueUrl=url, Attributes={"RedrivePolicy": ""})
        self.assertNotIn("RedrivePolicy", self.attributes(url))
        self.assertFalse(self.sqs.list_dead_letter_source_queues(QueueUrl=dead).get("queueUrls"))

    def test_a_redrive_policy_needs_another_queue_of_the_same_kind(self):
        url, other = self.queue(), self.queue()
        missing = self.policy(other).replace(":q", ":missing")
        for policy in [
            "x",
            "{}",
            missing,
            self.policy(url),
            self.policy(self.fifo()),
            self.policy(other, 0),
        ]:
            with self.subTest(policy), self.refused("InvalidParameterValue"):
                self.sqs.set_queue_attributes(QueueUrl=url, Attributes={"RedrivePolicy": policy})

    def test_a_task_moves_each_message_back_to_its_source_as_a_new_one(self):
        dead = self.fifo()
        sources = [self.fifo(RedrivePolicy=self.policy(dead)) for _ in range(2)]
        for url in sources:
            self.bury(url, 3)
        eventually(lambda: self.counts(dead) == [6, 0, 0])
        self.sqs.start_message_move_task(SourceArn=self.arn(dead))
        task = self.ended_task(dead)
        self.assertEqual(
            [
                task[name]
                for name in (
                    "Status",
                    "ApproximateNumberOfMessagesMoved",
                    "ApproximateNumberOfMessagesToMove",
                )
            ],
            ["COMPLETED", 6, 6],
        )
        self.assertEqual(self.counts(dead), [0, 0, 0])
        for url in sources:
            messages = self.receive(url, AttributeNames=["All"])
            self.assertEqual(bodies(messages), ["0", "1", "2"])
            self.assertEqual(messages[0]["Attributes"]["ApproximateReceiveCount"], "1")
            self.assertNotIn("DeadLetterQueueSourceArn", messages[0]["Attributes"])

    def test_a_slow_task_runs_alone_and_can_be_cancelled(self):
        dead, other = self.queue(), self.queue()
        url = self.queue(RedrivePolicy=self.policy(dead))
        for _ in range(6):
            self.bury(url, 10)
        eventually(lambda: self.counts(dead) == [60, 0, 0])
        task = {
            "SourceArn": self.arn(dead),
            "DestinationArn": self.arn(other),
            "MaxNumberOfMessagesPerSecond": 1,
        }
        handle = self.sqs.start_message_move_task(**task)["TaskHandle"]
        with self.refused("InvalidParameterValue"):
            self.sqs.start_message_move_task(**task)
        [running] = self.sqs.list_message_move_tasks(SourceArn=task["SourceArn"])["Results"]
        self.assertLessEqual(
            (task | {"Status": "RUNNING", "TaskHandle": handle}).items(), running.items()
        )
        eventually(lambda: self.counts(other)[0])
        self.sqs.cancel_message_move_task(TaskHandle=handle)
        ended = self.ended_task(dead)
        moved = ended["ApproximateNumberOfMessagesMoved"]
        self.assertEqual(
            (ended["Status"], self.counts(other), self.counts(dead)),
            ("CANCELLED", [moved, 0, 0], [60 - moved, 0, 0]),
        )
        with self.refused("ResourceNotFoundException", 404):
            self.sqs.cancel_message_move_task(TaskHandle=handle)

    def test_a_task_that_cannot_go_on_leaves_its_messages(self):
        dead = self.queue()
        url = self.queue(RedrivePolicy=self.policy(dead))
        with self.refused("InvalidParameterValue"):
            self.sqs.start_message_move_task(SourceArn=self.arn(url))
        with self.refused("ResourceNotFoundException", 404):
            self.sqs.start_message_move_task(
                SourceArn=self.arn(dead), DestinationArn=self.arn(url) + "x"
            )
        self.send(dead)
        self.sqs.start_message_move_task(SourceArn=self.arn(dead))
        self.assertIn("has no source", self.ended_task(dead)["FailureReason"])
        self.assertEqual(self.take(dead)["Attributes"]["ApproximateReceiveCount"], "1")

    def test_a_deleted_source_is_named_and_keeps_no_other_from_its_messages(self):
        dead = self.queue()
        gone, kept = (self.queue(RedrivePolicy=self.policy(dead)) for _ in range(2))
        for url in (gone, kept):
            self.bury(url, 2)
        eventually(lambda: self.counts(dead) == [4, 0, 0])
        self.sqs.delete_queue(QueueUrl=gone)
        self.sqs.start_message_move_task(SourceArn=self.arn(dead))
        self.assertIn(gone.rsplit("/", 1)[1], self.ended_task(dead)["FailureReason"])
        self.assertEqual([self.counts(dead), self.counts(kept)], [[2, 0, 0]] * 2)
