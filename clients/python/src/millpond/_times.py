"""Lengths and points of time, as users write them and as the server does."""

import functools
import re
from datetime import datetime, timedelta

Duration = str | float | timedelta
"""A length of time: a number of seconds, a `timedelta`, or a text such as "250ms" or "1h 30m"."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(r"(\d+(?:\.\d+)?) *(ms|[smhdw]) *")
# The server refuses a longer delay, since that is probably a time since 1970.
_LONGEST = 1e9


def seconds(name: str, duration: Duration) -> float:
    """Returns a duration in seconds. `name` is the argument to blame if it is not one."""
    length: object = duration
    if isinstance(duration, timedelta):
        length = duration.total_seconds()
    elif isinstance(duration, str):
        length = parse_duration(duration)
    if (
        isinstance(length, bool)
        or not isinstance(length, int | float)
        or not 0 <= length < _LONGEST
    ):
        raise ValueError(
            f"`{name}` is {duration!r}, which is not a duration from 0 to 31 years; give seconds, "
            'a timedelta, or a text with ms, s, m, h, d or w, such as "1h 30m"'
        )
    return length


@functools.lru_cache(maxsize=256)
def parse_duration(text: str) -> float | None:
    """Returns the seconds of a text such as "1h 30m", or None for any other, such as "none"."""
    text = text.strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"(?:{_PART.pattern})+", text):
        return None
    return sum(float(count) * _UNITS[unit] for count, unit in _PART.findall(text))


def format_time(name: str, time: datetime) -> str:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise ValueError(
            f"`{name}` is {time!r}; give a datetime with a time zone, such as "
            "datetime.now(timezone.utc)"
        )
    return time.isoformat()


def parse_time(text: str) -> datetime:
    # Python 3.10 reads neither a "Z" nor a fraction that does not have three or six digits.
    text = re.sub(r"\.(\d+)", lambda fraction: f".{fraction[1]:0<6.6}", text)
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
