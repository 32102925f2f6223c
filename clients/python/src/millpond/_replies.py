"""What the server answers. docs/http-api.md has the meaning of each field."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypedDict

from ._times import parse_time

State = Literal["scheduled", "ready", "leased", "done", "dead", "canceled"]
Settled = Literal["ok", "lease_lost", "gone"]


@dataclass(frozen=True)
class Sent:
    queue: str
    id: str
    state: State
    duplicate: bool
    """Whether the queue knew the id already, so that nothing was stored."""
    replaced: bool
    """Whether the message took the place of an earlier one."""


@dataclass(frozen=True)
class Attempt:
    attempt: int
    worker: str | None
    started_at: datetime
    ended_at: datetime | None
    outcome: Literal["done", "failed", "lapsed", "timed_out", "canceled"] | None
    error: str | None


@dataclass(frozen=True)
class Member:
    """A job of a bundle."""

    queue: str
    id: str
    state: State
    result: Any


@dataclass(frozen=True)
class _Stored:
    body: bytes
    content_type: str | None
    headers: Mapping[str, str]
    created_at: datetime
    attempt: int
    """The number of the latest attempt, from 1; or 0 before the first."""
    receipt: str | None
    """The name of the lease, if the message has just been received."""

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Event(_Stored):
    """A message of a topic."""

    offset: int


@dataclass(frozen=True)
class Message(_Stored):
    """A message of a queue. It has its `attempts`, `progress` and `result` if read by its id."""

    queue: str
    id: str
    state: State
    key: str | None
    priority: int
    bundle: str | None
    deliver_at: datetime | None
    finished_at: datetime | None
    last_error: str | None
    attempts: list[Attempt]
    progress: Any
    result: Any
    raw: Mapping[str, Any]
    """The server's JSON, which has the rarer fields too."""


def body_of(raw: Mapping[str, Any]) -> bytes:
    return base64.b64decode(raw["body_base64"]) if "body_base64" in raw else raw["body"].encode()


def _stored(raw: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "body": body_of(raw),
        "content_type": raw["content_type"],
        "headers": raw["headers"] or {},
        "created_at": parse_time(raw["created_at"]),
        "attempt": raw.get("attempt") or 0,
        "receipt": raw.get("receipt"),
    }


def _time(text: str | None) -> datetime | None:
    return parse_time(text) if text else None


def read_event(raw: Mapping[str, Any]) -> Event:
    return Event(offset=raw["offset"], **_stored(raw))


def read_message(queue: str, raw: Mapping[str, Any]) -> Message:
    return Message(
        queue=queue,
        id=raw["id"],
        state=raw["state"],
        key=raw["key"],
        priority=raw["priority"],
        bundle=raw.get("bundle"),
        deliver_at=_time(raw.get("deliver_at")),
        finished_at=_time(raw["finished_at"]),
        last_error=raw["last_error"],
        attempts=[_read_attempt(attempt) for attempt in raw.get("attempts") or ()],
        progress=raw.get("progress"),
        result=raw.get("result"),
        raw=raw,
        **_stored(raw),
    )


def _read_attempt(raw: Mapping[str, Any]) -> Attempt:
    started_at, ended_at = parse_time(raw["started_at"]), _time(raw["ended_at"])
    return Attempt(
        raw["attempt"], raw["worker"], started_at, ended_at, raw["outcome"], raw["error"]
    )


class QueueCounts(TypedDict):
    scheduled: int
    ready: int
    leased: int
    dead: int


class QueueInfo(TypedDict):
    name: str
    paused: bool
    counts: QueueCounts
    settings: dict[str, Any]


class BundleCounts(TypedDict):
    waiting: int
    leased: int
    done: int
    dead: int
    canceled: int


class GroupInfo(TypedDict):
    name: str
    cursor: int
    lag: int
    skipped: int
    overdue: int
    stuck: dict[str, Any] | None
    max_attempts: int
    backoff: dict[str, str]
    dead_letter_queue: str


class TopicInfo(TypedDict):
    name: str
    start_offset: int
    end_offset: int
    fault: str | None
    groups: list[GroupInfo]
    retain_for: str
    retain_bytes: Any
    drop_unread: bool


class ScheduleInfo(TypedDict):
    name: str
    queue: str
    message: dict[str, Any]
    timezone: str
    overlap: str
    paused: bool
    runs: int
    skipped: int
    next_runs: list[str]
    history: list[dict[str, str]]
    last_error: str | None


class SchemaInfo(TypedDict):
    name: str
    version: int
    created_at: str
    schema: Any
