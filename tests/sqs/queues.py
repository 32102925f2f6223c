"""The actions on queues: creating and listing them, attributes, tags and permissions."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from tests.servers import Refused
from tests.sqs.harness import REGION, Base, entries


class Queues(Base):
    def test_a_new_queue_has_the_defaults_of_sqs(self):
        url = self.queue()
        name = url.removeprefix(f"{self.server.url}/000000000000/")
        found = self.attributes(url)
        self.assertEqual(found.pop("CreatedTimestamp"), found.pop("LastModifiedTimestamp"))
        self.assertEqual(
            found,
            {
                "QueueArn": f"arn:aws:sqs:{REGION}:000000000000:{name}",
                "VisibilityTimeout": "30",
                "DelaySeconds": "0",
                "MessageRetentionPeriod": "345600",
                "MaximumMessageSize": "1048576",
                "ReceiveMessageWaitTimeSeconds": "0",
                "SqsManagedSseEnabled": "false",
                "ApproximateNumberOfMessages": "0",
                "ApproximateNumberOfMessagesNotVisible": "0",
                "ApproximateNumberOfMessagesDelayed": "0",
            },
        )
        self.assertEqual(self.sqs.get_queue_url(QueueName=name)["QueueUrl"], url)
        self.assertEqual(self.arn(name), self.arn(f"https://sqs.example.org/123456789012/{name}/"))

    def test_creating_again_succeeds_only_with_the_same_attributes(self):
        name = self.name()
        given = {"QueueName": name, "Attributes": {"VisibilityTimeout": "5"}, "tags": {"a": "b"}}
        with ThreadPoolExecutor(4) as pool:
            urls = set(pool.map(lambda _: self.sqs.create_queue(**given)["QueueUrl"], range(4)))
        self.assertEqual(urls, {self.sqs.create_queue(QueueName=name)["QueueUrl"]})
        for other in ({"Attributes": {"VisibilityTimeout": "6"}}, {"tags": {"a": "c"}}):
            with self.refused("QueueAlreadyExists"):
                self.sqs.create_queue(**given | other)

    def test_bad_names_and_attributes_create_nothing(self):
        name = self.name()
        for code, suffix, attributes in [
            ("InvalidParameterValue", " x", {}),
            ("InvalidParameterValue", "x" * 60, {}),
            ("InvalidParameterValue", ".fifo", {}),
            ("InvalidParameterValue", "", {"FifoQueue": "true"}),
            ("InvalidAttributeName", "", {"Colour": "blue"}),
            ("InvalidAttributeName", "", {"QueueArn": "x"}),
            ("InvalidAttributeName", "", {"ContentBasedDeduplication": "true"}),
            ("InvalidAttributeValue", "", {"VisibilityTimeout": "43201"}),
            ("InvalidAttributeValue", "", {"DelaySeconds": "soon"}),
            ("InvalidAttributeValue", "", {"MessageRetentionPeriod": "59"}),
            ("InvalidAttributeValue", "", {"Policy": "{"}),
        ]:
            with self.subTest(attributes), self.refused(code):
                self.sqs.create_queue(QueueName=name + suffix, Attributes=attributes)
        self.assertNotIn("QueueUrls", self.sqs.list_queues(QueueNamePrefix=name))

    def test_only_creating_creates_a_queue(self):
        url = self.queue()
        self.send(url)
        handle = {"ReceiptHandle": self.take(url)["ReceiptHandle"]}
        self.native("DELETE", url)
        for action, fields in [
            ("send_message", {"MessageBody": "x"}),
            ("send_message_batch", {"Entries": entries([{"MessageBody": "x"}])}),
            ("receive_message", {}),
            ("delete_message", handle),
            ("set_queue_attributes", {"Attributes": {"DelaySeconds": "1"}}),
            ("tag_queue", {"Tags": {"a": "b"}}),
            ("get_queue_attributes", {}),
            ("purge_queue", {}),
            ("delete_queue", {}),
        ]:
            with self.subTest(action), self.refused("NonExistentQueue"):
                getattr(self.sqs, action)(QueueUrl=url, **fields)
        with self.assertRaises(self.sqs.exceptions.QueueDoesNotExist):
            self.sqs.get_queue_url(QueueName=url.rsplit("/", 1)[1])
        with self.assertRaisesRegex(Refused, "not_found"):
            self.native("GET", url)

    def test_queues_are_listed_by_prefix_in_pages(self):
        prefix = self.name()
        urls = [
            self.sqs.create_queue(QueueName=f"{prefix}{end}")["QueueUrl"] for end in ("", "-a", "b")
        ]
        self.server.call("PUT", f"/api/queues/{prefix}%C3%A9%2Fx", {})
        urls.append(f"{urls[0]}%C3%A9%2Fx")
        pages = self.sqs.get_paginator("list_queues").paginate(
            QueueNamePrefix=prefix, PaginationConfig={"PageSize": 3}
        )
        self.assertEqual([page["QueueUrls"] for page in pages], [urls[:3], urls[3:]])
        self.assertLessEqual(set(urls), set(self.sqs.list_queues()["QueueUrls"]))
        self.assertTrue(self.arn(urls[3]).endswith("é/x"))
        self.sqs.delete_queue(QueueUrl=urls[1])
        self.assertNotIn("QueueUrls", self.sqs.list_queues(QueueNamePrefix=f"{prefix}-"))

    def test_attributes_are_settings_and_take_effect_at_once(self):
        url = self.queue()
        self.send(url, "x" * 2000)
        new = {
            "VisibilityTimeout": "0",
            "DelaySeconds": "900",
            "MaximumMessageSize": "1024",
            "ReceiveMessageWaitTimeSeconds": "1",
        }
        self.sqs.set_queue_attributes(QueueUrl=url, Attributes=new)
        self.assertEqual(self.attributes(url, *new), new)
        with self.refused("InvalidParameterValue"):
            self.send(url, "x" * 2000)
        self.send(url, "delayed")
        self.assertEqual([len(self.receive(url)) for _ in range(3)], [1, 1, 1])
        self.assertEqual(self.counts(url), [1, 0, 1])
        self.native("PUT", url, request={"lease": "2m"})
        self.assertEqual(self.attributes(url)["VisibilityTimeout"], "120")
        with self.refused("InvalidAttributeName"):
            self.attributes(url, "Colour")
        self.sqs.purge_queue(QueueUrl=url)
        self.assertEqual(self.counts(url), [0, 0, 0])

    def test_retention_counts_from_the_send_and_a_change_reaches_what_is_there(self):
        url = self.queue(MessageRetentionPeriod=60)
        route = f"/messages/{self.send(url)['MessageId']}"

        def retention():
            job = self.native("GET", url, route)
            sent, expires = (datetime.fromisoformat(job[at]) for at in ("created_at", "expires_at"))
            return (expires - sent).total_seconds()

        self.assertEqual(retention(), 60)
        self.sqs.set_queue_attributes(
            QueueUrl=url, Attributes={"MessageRetentionPeriod": "1209600"}
        )
        self.assertEqual(retention(), 1209600)

    def test_encryption_is_never_claimed(self):
        url = self.queue(SqsManagedSseEnabled="true")
        self.assertEqual(self.attributes(url)["SqsManagedSseEnabled"], "false")

    def test_tags_that_are_set_at_once_are_all_kept_beside_the_attributes(self):
        url = self.fifo()
        tags = {f"key {n}": f"<é {n}>" for n in range(8)} | {"empty": ""}
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(lambda key: self.sqs.tag_queue(QueueUrl=url, Tags={key: tags[key]}), tags)
            )
        self.assertEqual(self.sqs.list_queue_tags(QueueUrl=url)["Tags"], tags)
        with self.refused("InvalidParameterValue"):
            self.sqs.tag_queue(QueueUrl=url, Tags={"sqs:ContentBasedDeduplication": "false"})
        self.sqs.untag_queue(QueueUrl=url, TagKeys=[*tags, "sqs:ContentBasedDeduplication"])
        self.assertNotIn("Tags", self.sqs.list_queue_tags(QueueUrl=url))
        self.assertEqual(self.attributes(url)["ContentBasedDeduplication"], "true")

    def test_permissions_are_statements_of_the_policy(self):
        url = self.queue()
        permission = {
            "QueueUrl": url,
            "Label": "ours",
            "AWSAccountIds": ["1"],
            "Actions": ["SendMessage", "*"],
        }
        self.sqs.add_permission(**permission)
        [statement] = json.loads(self.attributes(url)["Policy"])["Statement"]
        self.assertEqual(
            (statement["Sid"], statement["Action"]), ("ours", ["SQS:SendMessage", "SQS:*"])
        )
        with self.refused("InvalidParameterValue"):
            self.sqs.add_permission(**permission)
        self.sqs.remove_permission(QueueUrl=url, Label="ours")
        self.assertNotIn("Policy", self.attributes(url))
        with self.refused("InvalidParameterValue"):
            self.sqs.remove_permission(QueueUrl=url, Label="ours")
