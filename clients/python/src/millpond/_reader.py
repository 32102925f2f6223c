"""Reads a topic for a group, and settles each event by how the loop's body ends.

| the body | its event |
|---|---|
| runs to its end, so that the loop asks for the next | is acked, together with others |
| raises an `Exception` out of the block | is nacked with the traceback |
| is left in any other way, such as `break` or Ctrl-C | is released, or nacked if a new loop begins |

A `break` looks just like an exception that is caught within the block, so neither can be an ack.
"""

from __future__ import annotations

import time
import traceback
from collections import deque
from typing import TYPE_CHECKING, Any

from ._errors import Unavailable
from ._replies import Event, read_event
from ._server import Server, log, path
from ._steps import Steps, run, run_async
from ._times import Duration, seconds

if TYPE_CHECKING:
    from typing_extensions import Self

# How long an idle reader waits in one poll.
_WAIT = 20
# How often acks are sent and leases extended, while a batch is being worked through.
_REPORT_INTERVAL = 1.0


class _Reading:
    def __init__(
        self, server: Server, topic: str, group: str, batch: int, lease: Duration, until_end: bool
    ) -> None:
        self._server = server
        self._group = "topics", topic, "groups", group
        self._lease = seconds("lease", lease)
        self._poll = {"max": batch, "lease": self._lease}
        self._until_end = until_end
        self._is_entered = False
        self._has_new_loop = False
        self._unread: deque[Event] = deque()
        self._current: Event | None = None
        self._handled: list[Event] = []
        self._report_at = 0.0

    def ack(self) -> None:
        """Counts the present event as handled. Call it before leaving the loop early."""
        if self._current:
            self._handled.append(self._current)
            self._current = None

    def _next(self) -> Steps[Event | None]:
        if not self._is_entered:
            raise RuntimeError("loop over a reader within a `with` block, which settles its events")
        if self._current and self._has_new_loop:
            yield from self._fail("a loop was left at this event, with no `ack()`", dead=False)
        self._has_new_loop = False
        self.ack()
        while True:
            try:
                if not self._unread or time.monotonic() >= self._report_at:
                    yield from self._report()
                if not self._unread:
                    yield from self._fill(0 if self._until_end else _WAIT)
                if not self._unread and self._until_end:
                    # An event that waits out its backoff, or is another reader's, may still come.
                    group = yield from self._server.call("GET", path(*self._group))
                    if group["lag"] == 0:
                        return None
                    yield from self._fill(_REPORT_INTERVAL)
            except Unavailable:
                # A reader that runs for ever rides out an outage of any length.
                if self._until_end or not self._server.retry_for:
                    raise
                continue
            if self._unread:
                self._current = self._unread.popleft()
                return self._current

    def _fail(self, error: str, dead: bool) -> Steps[None]:
        if self._current is None:
            raise RuntimeError("there is no event to fail; call this once, in the loop's body")
        failed, self._current = self._current, None
        yield from self._send_acks()
        fields = {"error": error.encode(errors="backslashreplace").decode()}
        yield from self._settle("nack", [failed], fields | ({"dead": True} if dead else {}))
        # Later events wait behind the one that failed, which keeps a lone reader in order.
        yield from self._release()

    def _leave(self, error: BaseException | None) -> Steps[None]:
        self._is_entered = False
        if self._current and isinstance(error, Exception):
            yield from self._fail("".join(traceback.format_exception(error)), dead=False)
        elif self._current:
            self._unread.appendleft(self._current)
            self._current = None
        yield from self._send_acks()
        yield from self._release()

    def _fill(self, wait: float) -> Steps[None]:
        route, request = path(*self._group, "poll"), {**self._poll, "wait": wait}
        reply = yield from self._server.call("POST", route, request, wait=wait)
        if reply["skipped"]:
            log.warning("%d events of %r were dropped unread", reply["skipped"], self._group[1])
        self._unread += map(read_event, reply["messages"])
        self._report_at = time.monotonic() + min(_REPORT_INTERVAL, self._lease / 3)

    def _report(self) -> Steps[None]:
        yield from self._send_acks()
        outcomes = yield from self._settle("extend", list(self._unread), {"lease": self._lease})
        kept = zip(self._unread, outcomes, strict=True)
        self._unread = deque(event for event, outcome in kept if outcome == "ok")
        self._report_at = time.monotonic() + min(_REPORT_INTERVAL, self._lease / 3)

    def _send_acks(self) -> Steps[None]:
        yield from self._settle("ack", self._handled, {})
        self._handled = []

    def _release(self) -> Steps[None]:
        unread, self._unread = list(self._unread), deque()
        yield from self._settle("release", unread, {})

    def _settle(self, verb: str, events: list[Event], fields: dict[str, Any]) -> Steps[list[str]]:
        if not events:
            return []
        request = {"receipts": [event.receipt for event in events], "late": True, **fields}
        reply = yield from self._server.call("POST", path(*self._group, verb), request)
        return list(reply["results"])


class Reader(_Reading):
    """A group's events, in order. An event is acked once the loop's body has ended without error.

    Leases are extended between events, so each event has to be handled within `lease`.
    """

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        run(self._leave(error))

    def __iter__(self) -> Self:
        self._has_new_loop = True
        return self

    def __next__(self) -> Event:
        event = run(self._next())
        if event is None:
            raise StopIteration
        return event

    def fail(self, error: str, *, dead: bool = False) -> None:
        """Has the present event come again after the group's backoff, or gives it up as `dead`."""
        run(self._fail(error, dead))


class AsyncReader(_Reading):
    """A `Reader` for `async with` and `async for`."""

    async def __aenter__(self) -> Self:
        self._is_entered = True
        return self

    async def __aexit__(
        self, _kind: object, error: BaseException | None, _traceback: object
    ) -> None:
        await run_async(self._leave(error))

    def __aiter__(self) -> Self:
        self._has_new_loop = True
        return self

    async def __anext__(self) -> Event:
        event = await run_async(self._next())
        if event is None:
            raise StopAsyncIteration
        return event

    async def fail(self, error: str, *, dead: bool = False) -> None:
        await run_async(self._fail(error, dead))
