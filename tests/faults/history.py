"""What clients did and were told, and whether a queue that loses nothing could have told them so."""

import collections
import itertools
import json
import random
import threading


def padding(serial):
    rng = random.Random(serial)
    return rng.choice("abcdef") * rng.choice([10, 100, 300, 8000])


def body(serial):
    return json.dumps({"serial": str(serial), "padding": padding(serial)})


def serial_in(text):
    fields = json.loads(text)
    serial = int(fields["serial"])
    assert fields["padding"] == padding(serial), f"the body of {serial} has changed"
    return serial


class History:
    def __init__(self):
        self.lock = threading.Lock()
        self.numbers = itertools.count()
        self.batches = []
        self.confirmed = set()
        self.delivered = set()
        self.receipts = set()
        self.acked_at = {}
        self.offsets = {}
        self.events_read = 0
        self.counts = collections.Counter()

    def next_number(self):
        with self.lock:
            return next(self.numbers)

    def new_batch(self, size):
        self.batches.append(batch := [self.next_number() for _ in range(size)])
        return batch

    def confirm(self, protocol, batch):
        with self.lock:
            self.confirmed.update(batch)
            self.counts[f"sent by {protocol}"] += len(batch)

    def deliver(self, protocol, text, asked_at, receipt=None):
        serial = serial_in(text)
        with self.lock:
            assert self.acked_at.get(serial, asked_at) >= asked_at, (
                f"{serial} is back after its ack"
            )
            assert receipt not in self.receipts, f"the receipt {receipt} is issued again"
            if receipt:
                self.receipts.add(receipt)
            self.counts["delivered again"] += serial in self.delivered
            self.counts[f"received by {protocol}"] += 1
            self.delivered.add(serial)
        return serial

    def ack(self, serial):
        self.acked_at.setdefault(serial, self.next_number())

    def record_offset(self, offset, serial):
        """Whether it was published there, or read from there."""
        known = self.offsets.setdefault(offset, serial)
        assert known == serial, f"offset {offset} holds both {known} and {serial}"

    def check(self):
        """Once the queue is drained, and the topic has been read to its end."""
        assert not (lost := self.confirmed - self.delivered), f"lost: {sorted(lost)}"
        for batch in self.batches:
            assert len({serial in self.delivered for serial in batch}) == 1, f"split: {batch}"
        assert self.delivered <= set(itertools.chain(*self.batches)), "a job was never sent"
        assert max(self.offsets) < self.events_read, "the topic has lost its end"
