"""A job that the worker holds: its lease, and the deadlines that follow from that.

An *exclusive* job has a key or is under its queue's `concurrency`, so its runs must not overlap.

| when | the job |
|---|---|
| its lease ends with no word from the server | runs on; it can be extended and settled late |
| it is exclusive, and that or its `timeout` is near | is stopped, so as to have ended by then |
| it is exclusive, and may have been delivered long ago | starts only after an extension |
| its lease lapsed, and the next attempt comes to this same worker | runs on as that attempt |
| an extension is refused, or its `timeout` passes | is stopped |
"""

import time
from dataclasses import dataclass
from typing import Any

from .._times import parse_duration

CRASH = "the worker's process"
"""How the error of a job begins, if it was running when its process crashed."""

# The longest time between extensions, even of a long lease. Extensions are how a cancel is noticed.
# And after an outage the server keeps a lapsed job for its worker only briefly.
_LONGEST_INTERVAL = 3.0
# How long before its lease or its `timeout` ends an exclusive job is stopped, unless a third of
# that length is less.
_LEASE_NOTICE, _TIMEOUT_NOTICE = 2.0, 0.8
# How long a job waits for a free slot before it is given back, for a worker that has one.
_LONGEST_WAIT = 0.25

# How long a job runs on after its lease was found lost. Its next attempt may be on its way here.
_LAST_CHANCE = 0.25

# After a task is told to stop: when it is interrupted, and when its process is given up.
_INTERRUPT_AFTER, _GIVE_UP_AFTER = 0.5, 2.5
_EXCLUSIVE_GIVE_UP_AFTER = 0.5


@dataclass
class Stop:
    """How far the stopping of a running job has got."""

    why: str
    interrupt_at: float | None
    """When to interrupt the task, or None once that is done."""
    give_up_at: float
    is_shutdown: bool
    """Whether the job is stopped for the worker's sake, and so keeps its attempt."""
    is_runner_alive: bool = False
    """Whether the runner has answered the interrupt."""
    is_given_up: bool = False


class HeldJob:
    """Times are those of `time.monotonic`."""

    def __init__(self, number: int, delivery: dict[str, Any], asked_at: float, now: float) -> None:
        self.number = number
        self.delivery = delivery
        self.queue: str = delivery["queue"]
        self.receipt: str = delivery["receipt"]
        self.is_exclusive: bool = delivery.get("exclusive", False)
        self.is_last_attempt = 0 <= delivery["max_attempts"] <= delivery["attempt"]
        # Most workers that vanish were killed for no fault of their jobs, and running all of those
        # alone would take long. So a job gets one more chance among others, if it can afford that.
        has_chance = delivery["attempt"] <= 2 and not self.is_last_attempt
        has_crashed = (delivery["last_error"] or "").startswith(CRASH)
        self.is_suspect = has_crashed or ("suspect" in delivery and not has_chance)
        """Whether it may have crashed a worker, and so has to run alone."""

        self._lease = parse_duration(delivery["lease"]) or float("inf")
        self.interval = min(_LONGEST_INTERVAL, self._lease / 3)
        # The worker may have been frozen while the delivery lay unread. That matters only to a job
        # whose runs must not overlap.
        self._renewed_at = asked_at if self.is_exclusive else now
        self.extend_at = self._renewed_at + self.interval
        self._timeout = parse_duration(delivery.get("timeout") or "none") or float("inf")
        self._times_out_at = now + self._timeout
        self.start_by = now + min(_LONGEST_WAIT, self._timeout / 10, self._lease / 6)

        self.started_at = 0.0
        self.progress: str | None = None
        """The JSON of its latest progress, if the server does not have that yet."""
        self.refusal: str | None = None
        """What the server answered, if it has refused to extend the lease."""
        self._refused_at = 0.0
        self.is_finishing = False
        """Whether its task's transaction has acked it, after which it is no longer extended."""
        self.stop: Stop | None = None

    def __str__(self) -> str:
        return f"job {self.delivery['id']!r} of queue {self.queue!r}"

    @property
    def overdue_at(self) -> float:
        """When a whole interval will have passed since its extension was due."""
        return self.extend_at + self.interval

    def note_extension(self, outcome: str, asked_at: float) -> None:
        self.extend_at = asked_at + self.interval
        if outcome == "ok":
            self._renewed_at = asked_at
        elif not self.is_finishing:
            self.refusal, self._refused_at = outcome, time.monotonic()

    def take_over(self, delivery: dict[str, Any], now: float) -> bool:
        """Goes on under the lease of `delivery`, and returns True, if that is its own next attempt."""
        is_same_job = all(delivery[it] == self.delivery[it] for it in ("id", "queue", "created_at"))
        is_next = is_same_job and delivery["attempt"] == self.delivery["attempt"] + 1
        # An attempt that has timed out, or is being ended in another way, must not run on.
        if (
            not is_next
            or self.stop
            or self.is_finishing
            or now >= self._times_out_at - self.interval
        ):
            return False
        self.delivery, self.receipt, self.refusal = delivery, delivery["receipt"], None
        # The delivery may have lain unread for longer than its own lease.
        self.extend_at = now
        return True

    def can_start(self, now: float) -> bool:
        return not self.is_exclusive or now < self._renewed_at + self._lease / 3

    def reason_to_stop(self, now: float) -> str | None:
        notice = min(_TIMEOUT_NOTICE, self._timeout / 3) if self.is_exclusive else 0
        # The server's timeout comes a moment before ours, and its refusal then means the same.
        if now >= self._times_out_at - (self.interval if self.refusal == "lease_lost" else notice):
            return f"it has reached its timeout of {self.delivery['timeout']}"
        if self.refusal == "gone":
            return "it was canceled"
        if self.refusal and (self.is_exclusive or now >= self._refused_at + _LAST_CHANCE):
            return "its lease was lost"
        if self.is_exclusive and now >= self._lease_ends_at - min(_LEASE_NOTICE, self._lease / 3):
            return "its lease could not be extended, and the next job must not overlap it"
        return None

    def begin_stop(self, why: str, now: float, is_shutdown: bool) -> None:
        interrupt_at, give_up_at = now + _INTERRUPT_AFTER, now + _GIVE_UP_AFTER
        if self.is_exclusive and not is_shutdown:
            # The rest of the time allows for the supervisor's tick, and for the way of the delivery.
            time_left = min(self._times_out_at, self._lease_ends_at) - now
            give_up_at = now + min(_EXCLUSIVE_GIVE_UP_AFTER, time_left / 2)
            interrupt_at = now + (give_up_at - now) / 5
        self.stop = Stop(why, interrupt_at, give_up_at, is_shutdown)

    @property
    def _lease_ends_at(self) -> float:
        # A job that its task's transaction has locked cannot be given to anybody else.
        return float("inf") if self.is_finishing else self._renewed_at + self._lease
