"""The calls on queues, their messages, and bundles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from .. import _lookups, _sending
from .._options import JobOptions, NewMessage, wires_of
from .._replies import BundleCounts, Member, Message, QueueInfo, Sent, Settled, State, read_message
from .._server import path
from .._steps import Steps, operation
from .._times import Duration, seconds
from . import Calls, given, optional_seconds, settings_json

if TYPE_CHECKING:
    from typing_extensions import Unpack

Limit = int | Literal["none"]


class QueueSettings(TypedDict, total=False):
    """docs/lifecycle.md has the meaning and the default of each."""

    lease: Duration
    timeout: Duration
    delay: Duration
    ttl: Duration
    max_attempts: Limit
    backoff: tuple[Duration, Duration]
    dedupe_window: Duration
    keep_finished: Duration
    keep_dead: Duration
    keep_results: Duration
    keep_last: int
    dead_letter_queue: str | None
    max_messages: Limit
    concurrency: Limit
    key_concurrency: Limit
    key_share: Limit
    rate: Mapping[str, object] | Literal["none"]
    key_rate: Mapping[str, object] | Literal["none"]
    schema: str | None
    labels: Mapping[str, str]


class QueueCalls(Calls):
    @operation
    def send(
        self,
        queue: str,
        body: object,
        *,
        conn: object = None,
        content_type: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Steps[Sent]:
        """Stores a message. A body that is text or bytes is kept as it is, and any other as JSON."""
        message = NewMessage(body, content_type=content_type, **options)
        return (yield from self._send(queue, [message], conn))[0]

    @operation
    def send_batch(
        self, queue: str, messages: Iterable[object], *, conn: object = None
    ) -> Steps[list[Sent]]:
        """Stores up to 10,000 messages, or none of them. Each is a body, or a `NewMessage`."""
        return self._send(queue, messages, conn)

    @operation
    def receive(
        self,
        queue: str,
        max: int = 1,
        *,
        wait: Duration = 0,
        lease: Duration | None = None,
        worker: str | None = None,
    ) -> Steps[list[Message]]:
        """Leases up to `max` messages. If there is none, it waits up to `wait` for one."""
        wait = seconds("wait", wait)
        request = given(max=max, wait=wait, lease=optional_seconds("lease", lease), worker=worker)
        route = path("queues", queue, "receive")
        reply = yield from self._server.call("POST", route, request, wait=wait)
        return [read_message(queue, raw) for raw in reply["messages"]]

    @operation
    def ack(self, message: Message, result: object = None) -> Steps[Settled]:
        """Marks a received message as done."""
        return self._settle("ack", message, result=result)

    @operation
    def nack(
        self,
        message: Message,
        error: str | None = None,
        *,
        delay: Duration | None = None,
        dead: bool | None = None,
    ) -> Steps[Settled]:
        """Fails a received message's attempt. It comes again after its backoff, or `delay`."""
        delay = optional_seconds("delay", delay)
        return self._settle("nack", message, error=error, delay=delay, dead=dead)

    @operation
    def release(self, message: Message, *, delay: Duration | None = None) -> Steps[Settled]:
        """Gives a received message back, without using up its attempt."""
        return self._settle("release", message, delay=optional_seconds("delay", delay))

    @operation
    def extend(
        self, message: Message, lease: Duration | None = None, *, progress: object = None
    ) -> Steps[Settled]:
        """Makes a received message's lease end `lease` from now, by default its own length."""
        lease = optional_seconds("lease", lease)
        return self._settle("extend", message, lease=lease, progress=progress)

    @operation
    def message(self, queue: str, id: str, *, wait: Duration = 0) -> Steps[Message]:
        """Reads a message with its story. With `wait`, it first waits that long for its end."""
        return _lookups.message(self._server, queue, id, seconds("wait", wait))

    @operation
    def messages(
        self,
        queue: str,
        *,
        state: State | None = None,
        key: str | None = None,
        error: str | None = None,
        limit: int | None = 100,
    ) -> Steps[list[Message]]:
        """Lists a queue's first `limit` messages that match, or all with None. It leases nothing."""
        route = path("queues", queue, "messages")
        found = yield from _lookups.listing(
            self._server, route, "messages", limit, state=state, key=key, error=error
        )
        return [read_message(queue, raw) for raw in found]

    @operation
    def retry(self, queue: str, id: str) -> Steps[Message]:
        """Makes a scheduled or dead message ready now."""
        raw = yield from self._once("POST", path("queues", queue, "messages", id, "retry"), {})
        return read_message(queue, raw)

    @operation
    def cancel(self, queue: str, *ids: str) -> Steps[int]:
        """Cancels messages, and returns how many were not yet done or canceled."""
        return self._count(path("queues", queue, "cancel"), {"ids": ids})

    @operation
    def redrive(
        self, queue: str, *ids: str, error: str | None = None, all: bool = False
    ) -> Steps[int]:
        """Gives dead messages a fresh start: by id, by a part of their `error`, or `all`."""
        which = given(ids=ids or None, error=error, all=all or None)
        return self._count(path("queues", queue, "redrive"), which)

    @operation
    def purge(self, queue: str, *, state: State | None = None, all: bool = False) -> Steps[int]:
        """Removes the messages in one `state`, or `all`, and returns how many."""
        return self._count(path("queues", queue, "purge"), given(state=state, all=all or None))

    @operation
    def errors(self, queue: str) -> Steps[dict[str, int]]:
        """Counts a queue's dead messages by the causes of their errors, commonest first."""
        reply = yield from self._server.call("GET", path("queues", queue, "errors"))
        return {cause["error"]: cause["count"] for cause in reply["errors"]}

    @operation
    def queue(self, queue: str) -> Steps[QueueInfo]:
        return self._server.call("GET", path("queues", queue))

    @operation
    def queues(self) -> Steps[list[QueueInfo]]:
        return _lookups.listing(self._server, path("queues"), "queues")

    @operation
    def set_queue(self, queue: str, **settings: Unpack[QueueSettings]) -> Steps[QueueInfo]:
        """Changes the settings that are given, and creates the queue if there is none."""
        return self._server.call("PUT", path("queues", queue), settings_json(settings))

    @operation
    def pause(self, queue: str) -> Steps[QueueInfo]:
        return self._server.call("POST", path("queues", queue, "pause"), {})

    @operation
    def resume(self, queue: str) -> Steps[QueueInfo]:
        return self._server.call("POST", path("queues", queue, "resume"), {})

    @operation
    def delete_queue(self, queue: str) -> Steps[QueueInfo]:
        """Removes a queue with all its messages."""
        return self._once("DELETE", path("queues", queue))

    @operation
    def bundle_counts(self, bundle: str) -> Steps[BundleCounts]:
        return _lookups.bundle_counts(self._server, bundle)

    @operation
    def bundle_members(self, bundle: str) -> Steps[list[Member]]:
        """Lists a bundle's members with their states and results, in the order of sending."""
        return _lookups.members(self._server, bundle)

    @operation
    def cancel_bundle(self, bundle: str) -> Steps[int]:
        """Cancels a bundle's members and followers that are not done, and returns how many."""
        return self._count(path("bundles", bundle, "cancel"), {})

    def _send(self, queue: str, messages: Iterable[object], conn: object) -> Steps[list[Sent]]:
        wires = [_sending.traced({**wire, "queue": queue}) for wire in wires_of(messages)]
        return _sending.send(self._server, wires, conn)

    def _settle(self, verb: str, message: Message, **fields: object) -> Steps[Settled]:
        if message.receipt is None:
            raise ValueError(
                f"message {message.id!r} has no lease; settle only what `receive` gave"
            )
        request = given(receipts=[message.receipt], late=True, **fields)
        reply = yield from self._server.call("POST", path("queues", message.queue, verb), request)
        outcome: Settled = reply["results"][0]
        return outcome

    def _count(self, route: str, request: Mapping[str, Any]) -> Steps[int]:
        return int((yield from self._once("POST", route, request))["count"])
