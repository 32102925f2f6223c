"""Records what clients sent and received, and checks that no message was lost or changed."""

import collections
import itertools
import json
import random
import threading


def padding(serial):
    """Returns filler text that depends only on `serial`, so that a receiver can verify it."""
    rng = random.Random(serial)
    return rng.choice("abcdef") * rng.choice([10, 100, 300, 8000])


def body(serial):
    return json.dumps({"serial": str(serial), "padding": padding(serial)})


def serial_in(text):
    """Returns the serial number in a message's body, and checks that the body is intact."""
    fields = json.loads(text)
    serial = int(fields["serial"])
    assert fields["padding"] == padding(serial), f"the body of {serial} has changed"
    return serial


class History:
    """What all clients have sent, received and acked. A serial number identifies each message."""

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
        """Returns a number above all earlier ones, for use as a serial number or a logical time."""
        with self.lock:
            return next(self.numbers)

    def new_batch(self, size):
        """Returns serial numbers for jobs that must be stored all together or not at all."""
        self.batches.append(batch := [self.next_number() for _ in range(size)])
        return batch

    def confirm(self, protocol, batch):
        """Records that the server has confirmed the send of a batch."""
        with self.lock:
            self.confirmed.update(batch)
            self.counts[f"sent by {protocol}"] += len(batch)

    def deliver(self, protocol, text, asked_at, receipt=None):
        """Records a delivery that was requested at logical time `asked_at`. Returns its serial."""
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
        """Records the message published or read at a topic's offset, which must never change."""
        known = self.offsets.setdefault(offset, serial)
        assert known == serial, f"offset {offset} holds both {known} and {serial}"

    def check(self):
        """Checks the whole history. Call it once the queue is drained and the topic fully read."""
        assert not (lost := self.confirmed - self.delivered), f"lost: {sorted(lost)}"
        for batch in self.batches:
            assert len({serial in self.delivered for serial in batch}) == 1, f"split: {batch}"
        assert self.delivered <= set(itertools.chain(*self.batches)), "a job was never sent"
        assert max(self.offsets) < self.events_read, "the topic has lost its end"
