"""The options of a job, and how they are written in the server's JSON."""

from __future__ import annotations

import base64
import difflib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from . import _celery
from ._server import to_json
from ._times import Duration, format_time, seconds

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A message in the server's JSON, with its queue.
Wire = dict[str, Any]


class Named(Protocol):
    """A `Bundle`, as far as options are concerned."""

    name: str

    @property
    def is_empty(self) -> bool: ...


class TaskOptions(TypedDict, total=False):
    """The options that a task can give to all its jobs. None leaves one to the queue."""

    priority: int | None
    """Jobs with a higher priority run first. The lowest, and the default, is 0."""
    key: str | None
    """Jobs with the same key run one at a time, in order."""
    max_attempts: int | None
    """How often a job is tried before it is dead, or -1 for ever. A new queue has 20."""
    backoff: tuple[Duration, Duration] | None
    """The first and the longest wait before a retry. A new queue has ("1s", "1h")."""
    timeout: Duration | None
    """The longest that one attempt may run."""
    lease: Duration | None
    """How long after its worker has vanished a job comes again. A new queue has 30 seconds."""
    delay: Duration | None
    """How long after the send the job may start."""
    ttl: Duration | None
    """How long after the send the job is dead, if no attempt is running by then."""
    replace: bool | None
    """Whether a job takes the place of one that still waits, with the same task and `key`."""
    max_delay: Duration | None
    """The longest that replacing can put a job off."""
    headers: Mapping[str, str] | None


class JobOptions(TaskOptions, total=False):
    """The options of one send."""

    id: str | None
    """An id of your own. If the queue knows it already, nothing is stored."""
    deliver_at: datetime | None
    """When the job may start. It needs a time zone."""
    bundle: str | Named | None
    """The bundle of which the job is a member."""
    after: str | Named | Sequence[str | Named] | None
    """The bundles whose members have to be done before the job starts."""
    after_any: bool | None
    """Whether the job starts however those members have ended."""


_NAMES = sorted(JobOptions.__optional_keys__)
_DURATIONS = frozenset(["timeout", "lease", "delay", "ttl", "max_delay"])
_TYPES = {"priority": int, "max_attempts": int, "key": str, "id": str}


def to_wire(options: Mapping[str, Any]) -> Wire:
    """Checks options, and returns those that are set as fields of a message."""
    wire: Wire = {}
    for name, value in options.items():
        if name not in _NAMES:
            near = difflib.get_close_matches(name, [*_NAMES, "queue", "conn"], 1)
            advice = _celery.OPTIONS.get(name) or (near[0] if near else f"one of {_NAMES}")
            raise TypeError(f"there is no option `{name}`; use {advice}")
        if value is None:
            continue
        if name in _DURATIONS:
            value = seconds(name, value)
        elif name in _TYPES and not isinstance(value, _TYPES[name]):
            raise TypeError(f"`{name}` is {value!r}; give a value of type {_TYPES[name].__name__}")
        elif name == "deliver_at":
            value = format_time(name, value)
        elif name == "backoff":
            value = backoff(value)
        elif name == "headers":
            value = dict(value)
        elif name == "bundle":
            value = _name_of(value)
        elif name == "after":
            is_several = isinstance(value, Iterable) and not isinstance(value, str)
            names = [(_name_of(it), it) for it in (value if is_several else [value])]
            # The server does not know a bundle that has had no member.
            value = [name for name, it in names if isinstance(it, str) or not it.is_empty]
        wire[name] = value
    if wire.get("after") == []:
        del wire["after"]
        wire.pop("after_any", None)
    return wire


def backoff(bounds: tuple[Duration, Duration]) -> dict[str, float]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f'`backoff` is {bounds!r}; give the first and longest wait: ("1s", "1h")')
    return {"min": seconds("backoff", bounds[0]), "max": seconds("backoff", bounds[1])}


def _name_of(bundle: str | Named) -> str:
    if isinstance(bundle, str):
        return bundle
    if not hasattr(bundle, "is_empty"):
        raise TypeError(
            f"{bundle!r} is not a bundle; send it `with app.bundle() as step:`, and give `after=step`"
        )
    return bundle.name


class NewMessage:
    """A message with options of its own, for a batch or a schedule.

    A body that is text or bytes is stored as it is, and any other as JSON.
    """

    def __init__(
        self, body: object, *, content_type: str | None = None, **options: Unpack[JobOptions]
    ) -> None:
        self.wire = to_wire(options)
        if isinstance(body, str):
            self.wire["body"] = body
        elif isinstance(body, bytes | bytearray | memoryview):
            self.wire["body_base64"] = base64.b64encode(body).decode()
        else:
            self.wire.update(body=to_json(body), content_type="application/json")
        if content_type:
            self.wire["content_type"] = content_type


def wires_of(messages: Iterable[object]) -> list[Wire]:
    """Returns the JSON of messages, each of which is a `NewMessage` or a bare body."""
    if isinstance(messages, str | bytes | Mapping):
        raise TypeError(f"the batch is one {type(messages).__name__}; give a list of messages")
    return [(it if isinstance(it, NewMessage) else NewMessage(it)).wire for it in messages]
