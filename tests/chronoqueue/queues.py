"""Tests of queues, posting and dead letters in ChronoQueue's API."""

import json

from tests.chronoqueue.harness import Case, message
from tests.servers import eventually

LATER = "2100-01-01T00:00:00Z"


class Queues(Case):
    def test_a_queue_shows_what_it_was_given_and_what_it_was_changed_to(self):
        policy = {"baseLease": "5s", "extendStep": "1.500s", "maxRenewals": 2}
        retention = {"mode": "RETAIN_DURATION", "retentionSeconds": "60"}
        given = {"leasePolicy": policy, "messageRetentionPolicy": retention, "maxPayloadSize": 99}
        self.create(**given)
        self.refused("ALREADY_EXISTS", "already exists", self.create)
        self.call("CreateQueue", name=self.name[:-1])
        self.restart()
        queues = self.call("ListQueues", prefix=self.name)["queues"]
        self.assertEqual(
            queues, [{"name": self.name, "metadata": {**given, "defaultMaxAttempts": 3}}]
        )
        native = self.server.call("PUT", f"/api/queues/{self.name}", {"max_attempts": -1})
        self.assertHas(native["settings"], lease="5s", dedupe_window="0s", keep_finished="1m")
        self.assertEqual(
            self.call("ListQueues", prefix=self.name)["queues"][0]["metadata"][
                "defaultMaxAttempts"
            ],
            -1,
        )
        self.call("DeleteQueue", name=self.name)
        self.assertEqual(self.call("ListQueues", prefix=self.name), {})

    def test_a_queue_that_cannot_be_honoured_is_refused(self):
        for policy in "WEIGHTED", "AGING", "HYBRID":
            self.refused("UNIMPLEMENTED", policy, self.create, priority_config={"policy": policy})
        for expected_text, metadata in {
            "exclusivity_key": {"type": "EXCLUSIVE"},
            "`type`": {"type": 7},
            "lease_duration": {"lease_duration": "-1s"},
            "default_max_attempts": {"default_max_attempts": -2},
            "image/png": {"allowed_content_types": ["image/png"]},
        }.items():
            self.refused(
                "INVALID_ARGUMENT", expected_text, self.create, auto_create_dlq=True, **metadata
            )
        self.assertEqual(self.call("ListQueues", prefix=self.name), {})

    def test_an_unknown_queue_is_not_found_and_not_created(self):
        id = {"message_id": "m"}
        dlq = {"dlq_name": self.name}
        for rpc, fields in {
            "GetQueueState": {},
            "PostMessage": {"message": message("m")},
            "PostMessagesBulk": {"messages": [message("m")]},
            "GetNextMessage": {},
            "PeekQueueMessages": {},
            "AcknowledgeMessage": {**id, "state": "COMPLETED"},
            "CancelMessage": id,
            "RenewMessageLease": id,
            "SendMessageHeartBeat": id,
        }.items():
            self.refused("NOT_FOUND", "queue not found", self.on_queue, rpc, **fields)
        for rpc, fields in {
            "DeleteQueue": {"name": self.name},
            "GetDLQMessages": dlq,
            "GetDLQStats": dlq,
            "PurgeDLQ": dlq,
            "RequeueFromDLQ": dlq | id,
            "DeleteFromDLQ": dlq | id,
        }.items():
            self.refused("NOT_FOUND", "queue not found", self.call, rpc, **fields)
        self.assertEqual(self.call("ListQueues", prefix=self.name), {})

    def test_a_message_comes_back_as_it_was_posted(self):
        self.create()
        payload = {
            "data": {"n": [1, -2.5, 1e300, 0.1 + 0.2, None, True], "é\0": {"": "<b>"}},
            "metadata": {"trace": "abc", "count": 3, "chronoqueue": "mine", "": {"a": []}},
            "contentType": "Text/Plain; charset=utf-8",
        }
        given = {"payload": payload, "priority": "2147483647", "maxAttempts": 5, "attemptsLeft": 2}
        given |= {"leaseDuration": "90s", "leasePolicy": {"maxRenewals": 1}}
        self.post("email:1", state="COMPLETED", **given)
        self.restart()
        metadata = {**given, "state": "PENDING", "priorityLevel": 2147483647}
        self.assertEqual(self.peek(), [{"messageId": "email:1", "metadata": metadata}])
        for left in 2, 1:
            job = self.get()
            self.assertHas(job["message"]["metadata"], payload=payload, attemptsLeft=left)
            self.ack(job, "ERRORED")
        self.assertEqual(self.counts(), {"ERRORED": 1})

    def test_priority_goes_first_then_age_and_a_retry_joins_the_back(self):
        self.create()
        for id, priority in ("a", 0), ("b", 100), ("c", 4), ("d", 100), ("e", 0):
            self.post(id, priority=priority)
        self.post("later", priority=500, scheduled_time=LATER)
        self.ack(self.get(), "ERRORED")
        self.assertEqual(self.ids(self.peek()), ["d", "b", "c", "a", "e", "later"])
        self.assertEqual(self.ids(self.peek(limit=2)), ["d", "b"])
        self.assertEqual(self.ids(self.peek(limit=1, priority_range={"min": 1, "max": 9})), ["c"])
        self.assertEqual(self.ids(self.peek(priority_range={"min": 101})), ["later"])
        self.assertHas(self.peek()[-1]["metadata"], state=None, scheduledTime=LATER)
        self.assertEqual(self.on_queue("GetQueueState")["earliestDeadline"], LATER)
        self.assertEqual(self.ids(self.get()["message"] for _ in range(5)), list("dbcae"))
        self.assertEqual(self.get(), {})
        self.assertEqual(self.counts(), {"RUNNING": 5, "INVISIBLE": 1})

    def test_a_repeated_id_stores_nothing_until_its_message_is_gone(self):
        self.create()
        for n in 1, 2:
            self.assertEqual(self.post("m", {"n": n}), {"success": True})
        job = self.get()
        self.assertEqual(
            (job["message"]["metadata"]["payload"]["data"], self.get()), ({"n": 1}, {})
        )
        self.ack(job)
        self.post("m")
        self.assertEqual(self.counts(), {"PENDING": 1})

    def test_retention_keeps_finished_messages_and_cancel_takes_any_unfinished(self):
        self.create(message_retention_policy={"mode": "RETAIN_FOREVER"}, default_max_attempts=1)
        for id in "done", "dead", "running", "pending":
            self.post(id)
        self.post("later", scheduled_time=LATER)
        self.ack(self.get())
        self.ack(self.get(), "ERRORED")
        running = self.get()
        for id in "dead", "running", "pending", "later", "later":
            self.on_queue("CancelMessage", message_id=id)
        self.refused(
            "FAILED_PRECONDITION",
            "cannot cancel",
            self.on_queue,
            "CancelMessage",
            message_id="done",
        )
        self.refused(
            "NOT_FOUND", "message not found", self.on_queue, "CancelMessage", message_id="x"
        )
        self.refused("FAILED_PRECONDITION", "CANCELED", self.ack, running)
        self.post("done")
        self.assertEqual(self.counts(), {"COMPLETED": 1, "CANCELED": 4})

    def test_a_bad_message_is_refused_and_changes_nothing(self):
        self.create(allowed_content_types=["application/json"])
        deep = {}
        for _ in range(27):
            deep = {"a": deep}
        for expected_text, bad in [
            ("message_id", message("")),
            ("message_id", message("a b")),
            ("payload", {"message_id": "m", "metadata": {}}),
            ("priority", message("m", priority=2**31)),
            ("priority", message("m", priority=-1)),
            ("lease_duration", message("m", lease_duration="0.5s")),
            ("max_attempts", message("m", max_attempts=-2)),
            ("attempts_left", message("m", attempts_left=4)),
            ("text/plain", message("m", payload={"content_type": "text/plain"})),
            ("max_payload_size", message("m", {"a": "x" * 2**18})),
            ("send less", message("m", {"a": "x" * 5_000_000})),
            ("nested", message("m", {"a": deep})),
        ]:
            self.refused(
                "INVALID_ARGUMENT", expected_text, self.on_queue, "PostMessage", message=bad
            )
        self.assertEqual(self.counts(), {})
        self.post("m", deep)
        self.assertEqual(self.get()["message"]["metadata"]["payload"]["data"], deep)

    def test_a_bulk_post_is_atomic_unless_it_asks_not_to_be(self):
        self.create()
        self.server.call("PUT", f"/api/queues/{self.name}", {"max_messages": 2})
        messages = [
            message("a"),
            message("b", priority=-1),
            message("a"),
            message("c"),
            message("d"),
        ]
        bulk = self.on_queue, "PostMessagesBulk"
        self.refused("INVALID_ARGUMENT", "message 2 of 5", *bulk, messages=messages)
        self.refused("RESOURCE_EXHAUSTED", "max_messages", *bulk, messages=messages[2:])
        for count in 0, 1001:
            self.refused("INVALID_ARGUMENT", "1 to 1000", *bulk, messages=[message("a")] * count)
        self.assertEqual(self.counts(), {})
        reply = self.on_queue("PostMessagesBulk", messages=messages, transaction_mode="BEST_EFFORT")
        self.assertHas(reply, success=True, successfulCount=3, failedCount=2)
        codes = [None, "VALIDATION_FAILED", "DUPLICATE_MESSAGE_ID", None, "INTERNAL_ERROR"]
        self.assertEqual([result.get("errorCode") for result in reply["results"]], codes)
        self.assertEqual(self.ids(self.peek()), ["a", "c"])

        self.server.call("PUT", f"/api/queues/{self.name}", {"max_messages": None})
        self.on_queue("PostMessagesBulk", messages=[message(f"m{n}") for n in range(1000)])
        self.assertEqual(len(self.peek(limit=5000)), 1002)

    def test_these_are_the_same_queues_as_the_native_ones(self):
        self.create()
        self.post("m", payload={"data": {"b": 1, "a": [0.5]}, "metadata": {"trace": "x"}})
        [job] = self.server.call("POST", f"/api/queues/{self.name}/receive", {})["messages"]
        self.assertHas(job, id="m", body='{"a":[0.5],"b":1}', headers={"trace": "x"})
        self.assertEqual(job["content_type"], "application/json")
        big = json.dumps({"id": 2**53 + 1})
        deep = '{"a":' * 50 + "1" + "}" * 50
        for sent, data, kind in [
            ({"json": {"a": 1}}, {"a": 1}, "application/json"),
            ({"body": '{"a":1}'}, {"a": 1}, "application/json"),
            ({"json": [1, "x"]}, {"value": [1, "x"]}, "application/json"),
            ({"body": "42"}, {"value": "42"}, "text/plain"),
            ({"body": "{}", "content_type": "text/csv"}, {"value": "{}"}, "text/csv"),
            ({"body": big, "content_type": "application/json"}, {"value": big}, "text/plain"),
            ({"body": deep}, {"value": deep}, "text/plain"),
            ({"body_base64": "/wA="}, {"value_base64": "/wA="}, "application/octet-stream"),
        ]:
            headers = {"chronoqueue": "not ours"}
            self.server.call("POST", f"/api/queues/{self.name}/send", {**sent, "headers": headers})
            job = self.get()
            payload = {"data": data, "contentType": kind, "metadata": headers}
            self.assertEqual(job["message"]["metadata"]["payload"], payload)
            self.ack(job)

    def test_dead_letters_answer_to_four_names(self):
        self.create(dead_letter_queue_name=f"{self.name}.failed", auto_create_dlq=True)
        self.assertEqual(len(self.call("ListQueues", prefix=self.name)["queues"]), 2)
        for id in "abcd":
            self.post(id, {"id": id}, max_attempts=1)
            self.ack(self.get(), "ERRORED")
        self.post("lapsed", max_attempts=1)
        self.get(lease_duration="0.01s")
        eventually(lambda: self.counts() == {"ERRORED": 5})
        for end in "", "-dlq", "_dlq", ".failed":
            dlq = {"dlq_name": self.name + end}
            dead = self.call("GetDLQMessages", **dlq, limit=3)["messages"]
            self.assertEqual(self.ids(dead), ["lapsed", "d", "c"])
            self.assertHas(dead[0]["metadata"], state="ERRORED", attemptsLeft=None)
            self.assertHas(self.call("GetDLQStats", **dlq), name=self.name + end, messageCount="5")

        self.call("RequeueFromDLQ", **dlq, message_id="a")
        self.assertHas(self.peek()[0]["metadata"], state="PENDING", attemptsLeft=1)
        for rpc in "RequeueFromDLQ", "DeleteFromDLQ":
            self.refused("FAILED_PRECONDITION", "PENDING", self.call, rpc, **dlq, message_id="a")
            self.refused("NOT_FOUND", "message not found", self.call, rpc, **dlq, message_id="x")
        other = f"other-{self.name}"
        move = {**dlq, "message_id": "b", "target_queue": other}
        self.refused("NOT_FOUND", "queue not found", self.call, "RequeueFromDLQ", **move)
        self.call("CreateQueue", name=other)
        self.on_queue("PostMessage", queue_name=other, message=message("b"))
        self.refused("ALREADY_EXISTS", other, self.call, "RequeueFromDLQ", **move)
        self.on_queue("CancelMessage", queue_name=other, message_id="b")
        self.call("RequeueFromDLQ", **move)
        self.assertEqual(self.peek(queue_name=other)[0]["metadata"]["payload"]["data"], {"id": "b"})
        self.call("DeleteFromDLQ", **dlq, message_id="c")
        self.assertEqual(self.counts(), {"PENDING": 1, "ERRORED": 2})
        self.call("PurgeDLQ", **dlq)
        self.assertEqual(self.counts(), {"PENDING": 1})

    def test_a_dead_letter_frees_its_id_and_moves_only_by_its_new_queues_rules(self):
        self.create(default_max_attempts=1, message_retention_policy={"mode": "RETAIN_FOREVER"})
        dead = {"dlq_name": self.name, "message_id": "m"}
        for leave in "DeleteFromDLQ", None:
            self.post("m", {"text": "x" * 100})
            self.ack(self.get(), "ERRORED")
            if leave:
                self.call(leave, **dead)
        small = f"small-{self.name}"
        lenient = f"lenient-{self.name}"
        self.call("CreateQueue", name=small, metadata={"max_payload_size": 50})
        self.call("CreateQueue", name=lenient, metadata={"default_max_attempts": 7})
        move = self.call, "RequeueFromDLQ"
        self.refused("INVALID_ARGUMENT", "limit is 50", *move, **dead, target_queue=small)
        self.call("RequeueFromDLQ", **dead, target_queue=lenient)
        self.assertHas(self.peek(queue_name=lenient)[0]["metadata"], attemptsLeft=7)
        self.assertEqual(self.counts(), {})

    def test_what_would_have_no_effect_is_refused(self):
        weights = {"priority_weights": {"1": 5}}
        seconds = {"retention_seconds": 5}
        self.refused("UNIMPLEMENTED", "weights", self.create, priority_config=weights)
        self.refused("INVALID_ARGUMENT", "mode", self.create, message_retention_policy=seconds)
        self.create()
        self.refused("INVALID_ARGUMENT", "priority_level", self.post, "m", priority_level=2)
        self.post("m", priority=2, priority_level=2, scheduled_time="9999-12-31T23:59:59Z")
        self.assertEqual(self.counts(), {"INVISIBLE": 1})

    def test_json_that_protobuf_would_round_or_swell_arrives_as_text(self):
        self.create()
        digits = "1234567890" * 3
        for body, is_text in [
            (f'{{"n":{digits}}}', True),
            (f'{{"n":[{"0," * 400_000}0]}}', True),
            (f'{{"\\"{digits}":0.{digits},"n":{-(2**70)}}}', False),
        ]:
            self.server.call("POST", f"/api/queues/{self.name}/send", {"body": body})
            data = self.get()["message"]["metadata"]["payload"]["data"]
            self.assertEqual(data == {"value": body}, is_text, body[:80])
