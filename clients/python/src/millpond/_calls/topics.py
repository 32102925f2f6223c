"""The calls on topics and their groups. A group reads through a `Reader`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Literal, TypedDict
from urllib.parse import urlencode

from .. import _lookups, _sending
from .._options import NewMessage, wires_of
from .._replies import Event, GroupInfo, TopicInfo, read_event
from .._server import path
from .._steps import Steps, operation
from .._times import Duration, format_time, seconds
from . import Calls, settings_json

if TYPE_CHECKING:
    from typing_extensions import Unpack

Place = int | datetime | Literal["start", "end"]


class TopicSettings(TypedDict, total=False):
    """docs/topics.md has the meaning and the default of each."""

    retain_for: Duration
    retain_bytes: int | str
    drop_unread: bool


class GroupSettings(TypedDict, total=False):
    """docs/topics.md has the meaning and the default of each."""

    max_attempts: int | Literal["none"]
    backoff: tuple[Duration, Duration]
    dead_letter_queue: str


class TopicCalls(Calls):
    @operation
    def publish(
        self,
        topic: str,
        body: object,
        *,
        conn: object = None,
        content_type: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Steps[int | None]:
        """Appends an event, and returns its offset; or None with `conn`, where it has none yet.

        Unlike a send, this is not repeated if its reply is lost, since it would be stored twice.
        """
        message = NewMessage(body, content_type=content_type, headers=headers)
        offsets = yield from self._publish(topic, [message], conn)
        return offsets[0] if offsets else None

    @operation
    def publish_batch(
        self, topic: str, messages: Iterable[object], *, conn: object = None
    ) -> Steps[list[int]]:
        """Appends up to 10,000 events, or none of them. Each is a body, or a `NewMessage`."""
        return self._publish(topic, messages, conn)

    @operation
    def events(
        self, topic: str, start: Place = "start", *, limit: int = 256, wait: Duration = 0
    ) -> Steps[list[Event]]:
        """Reads events from a place on, with no group. To go on, start after the last offset."""
        wait = seconds("wait", wait)
        query = urlencode({"from": _place(start), "limit": limit, "wait": f"{wait:.3f}"})
        route = f"{path('topics', topic, 'messages')}?{query}"
        reply = yield from self._server.call("GET", route, wait=wait)
        return [read_event(raw) for raw in reply["messages"]]

    @operation
    def topic(self, topic: str) -> Steps[TopicInfo]:
        return self._server.call("GET", path("topics", topic))

    @operation
    def topics(self) -> Steps[list[TopicInfo]]:
        return _lookups.listing(self._server, path("topics"), "topics")

    @operation
    def set_topic(self, topic: str, **settings: Unpack[TopicSettings]) -> Steps[TopicInfo]:
        return self._server.call("PUT", path("topics", topic), settings_json(settings))

    @operation
    def delete_topic(self, topic: str) -> Steps[TopicInfo]:
        return self._once("DELETE", path("topics", topic))

    @operation
    def group(self, topic: str, group: str) -> Steps[GroupInfo]:
        return self._server.call("GET", path("topics", topic, "groups", group))

    @operation
    def set_group(
        self, topic: str, group: str, **settings: Unpack[GroupSettings]
    ) -> Steps[GroupInfo]:
        route = path("topics", topic, "groups", group)
        return self._server.call("PUT", route, settings_json(settings))

    @operation
    def seek(self, topic: str, group: str, to: Place) -> Steps[GroupInfo]:
        """Moves a group to an offset, a time, "start" or "end"."""
        route = path("topics", topic, "groups", group, "seek")
        return self._once("POST", route, {"to": _place(to)})

    @operation
    def delete_group(self, topic: str, group: str) -> Steps[GroupInfo]:
        return self._once("DELETE", path("topics", topic, "groups", group))

    def _publish(self, topic: str, messages: Iterable[object], conn: object) -> Steps[list[int]]:
        wires = [_sending.traced(wire) for wire in wires_of(messages)]
        return _sending.publish(self._server, topic, wires, conn)


def _place(place: Place) -> int | str:
    return format_time("place", place) if isinstance(place, datetime) else place
