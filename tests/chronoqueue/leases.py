"""Tests of attempts and leases in ChronoQueue's API. Leases that must not expire last hours."""

import time

from tests.chronoqueue.harness import Case, seconds
from tests.servers import eventually

HOUR = 3600


def hours(count):
    return f"{count * HOUR}s"


class Leases(Case):
    def beat(self, job):
        """Sends a heartbeat, and returns the hours left on the lease."""
        return self.hours_left(self.on_queue("SendMessageHeartBeat", **self.attempt_fields(job)))

    def renew(self, **fields):
        """Renews the lease of message "m", and returns the hours left on it."""
        return self.hours_left(self.on_queue("RenewMessageLease", message_id="m", **fields))

    def hours_left(self, reply):
        self.assertEqual(reply["state"], "RUNNING")
        return round(seconds(reply["remainingTime"]) / HOUR)

    def test_a_delivery_names_its_attempt_which_outlives_a_restart(self):
        self.create(lease_duration=hours(1))
        self.post("m")
        job = self.get()
        self.assertRegex(
            f"{job['workerId']} {job['attemptId']}", "^worker-[0-9a-f]{8} [0-9a-f]{32}$"
        )
        metadata = job["message"]["metadata"]
        self.assertHas(
            metadata, state="RUNNING", attemptsLeft=3, maxAttempts=3, leaseDuration=hours(1)
        )
        self.assertAlmostEqual(int(metadata["leaseExpiry"]) / 1000, time.time() + HOUR, delta=60)
        self.assertHas(
            metadata["currentAttempt"], workerId=job["workerId"], attemptId=job["attemptId"]
        )
        self.restart()
        self.assertEqual(self.peek(), [job["message"]])
        self.refused("INVALID_ARGUMENT", "COMPLETED or ERRORED", self.ack, job, "CANCELED")
        self.assertEqual(self.ack(job), {"success": True})
        self.refused("NOT_FOUND", "message not found", self.ack, job)

    def test_a_stale_attempt_changes_nothing(self):
        self.create(default_max_attempts=-1)
        self.post("m")
        stale = self.get(lease_duration="0.01s", worker_id="same")
        eventually(lambda: self.counts() == {"PENDING": 1})
        self.refused("DEADLINE_EXCEEDED", "expired", self.ack, stale)
        self.refused("DEADLINE_EXCEEDED", "expired", self.beat, stale)
        job = self.get(lease_duration=hours(1), worker_id="same", attempt_id="my own")
        self.assertHas(job, workerId="same", attemptId="my own")
        for state in "COMPLETED", "ERRORED":
            self.refused("FAILED_PRECONDITION", "attempt mismatch", self.ack, stale, state)
        self.refused("FAILED_PRECONDITION", "attempt mismatch", self.beat, stale)
        self.assertEqual(self.peek(), [job["message"]])
        for _ in range(4):
            self.ack(job, "ERRORED")
            self.refused("FAILED_PRECONDITION", "PENDING", self.renew)
            job = self.get()
            self.assertHas(job["message"]["metadata"], attemptsLeft=-1, maxAttempts=-1)

    def test_the_attempt_id_counts_or_else_the_worker_id_or_else_nothing(self):
        self.create()

        def ack(**ids):
            return self.on_queue("AcknowledgeMessage", message_id="m", state="COMPLETED", **ids)

        for ids in {"worker_id": "junk", "attempt_id": "a"}, {"worker_id": "w"}, {"attempt_id": ""}:
            self.post("m")
            self.refused("FAILED_PRECONDITION", "PENDING", ack, **ids)
            self.get(worker_id="w", attempt_id="a")
            self.refused("FAILED_PRECONDITION", "mismatch", ack, worker_id="w", attempt_id="junk")
            self.refused("FAILED_PRECONDITION", "mismatch", ack, worker_id="junk")
            ack(**ids)
        self.post("m")
        self.refused("INVALID_ARGUMENT", "worker_id", self.get, worker_id="w" * 300)
        self.assertEqual(self.counts(), {"PENDING": 1})

    def test_heartbeats_add_steps_and_renewals_are_counted_up_to_the_policy(self):
        policy = {"base_lease": hours(9), "max_extension": hours(3), "extend_step": hours(2)}
        self.create(lease_policy=policy)
        self.post("m", lease_policy={"base_lease": hours(1), "max_renewals": 2})
        job = self.get()
        self.assertEqual([self.beat(job) for _ in range(3)], [3, 4, 4])
        self.refused("FAILED_PRECONDITION", "max_extension", self.renew, lease_duration=hours(5))
        self.assertEqual([self.renew(lease_duration=hours(1)), self.renew()], [1, 3])
        self.refused("FAILED_PRECONDITION", "max_renewals", self.renew)
        self.assertEqual(self.beat(job), 4)
        metadata = self.peek()[0]["metadata"]
        self.assertHas(metadata, leaseRenewalCount=2, leaseDuration=hours(1))
        self.assertHas(metadata["currentAttempt"], leaseRenewalCount=2, leaseExtensionUsed=hours(3))

    def test_with_no_policy_a_lease_can_be_kept_for_ever(self):
        self.create()
        self.post("m", lease_duration=hours(1))
        job = self.get(lease_duration=hours(2))
        self.assertEqual(
            [self.beat(job), self.renew(lease_duration=hours(90)), self.beat(job), self.renew()],
            [2, 90, 90, 2],
        )

    def test_heartbeats_cannot_save_up_a_lease(self):
        self.create(lease_policy={"base_lease": hours(1), "extend_step": hours(2)})
        self.post("m")
        job = self.get()
        self.assertEqual([self.beat(job) for _ in range(3)], [3, 3, 3])

    def test_a_gap_in_the_heartbeats_ends_the_attempt(self):
        self.create(lease_policy={"base_lease": hours(5), "heartbeat_timeout": hours(1)})
        self.post("m")
        job = self.get()
        attempt = job["message"]["metadata"]["currentAttempt"]
        self.assertEqual(int(attempt["leaseExpiry"]) - int(attempt["heartbeatExpiry"]), 4000 * HOUR)
        self.assertHas(self.peek()[0]["metadata"], leaseExpiry=attempt["leaseExpiry"])
        self.assertEqual(self.beat(job), 1)
        self.post("silent", lease_policy={"heartbeat_timeout": "0.05s"})
        self.get()
        self.assertHas(eventually(self.get)["message"]["metadata"], attemptsLeft=2)

    def test_an_exclusive_queue_has_one_consumer_at_a_time_who_has_the_key(self):
        self.create(type="EXCLUSIVE", exclusivity_key="k")
        self.post("a")
        self.post("b")
        for key in "", "wrong":
            self.refused("PERMISSION_DENIED", "exclusivity_key", self.get, exclusivity_key=key)
        job = self.get(exclusivity_key="k")
        self.assertEqual(self.get(exclusivity_key="k"), {})
        self.ack(job)
        self.assertEqual(self.get(exclusivity_key="k")["message"]["messageId"], "b")
