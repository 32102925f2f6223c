"""The calls of `Client` and `AsyncClient`, by subject."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from .._options import backoff
from .._server import Server
from .._steps import Steps, operation
from .._times import Duration, seconds

# On PostgreSQL, a call that goes through a whole queue has this many seconds.
LONG_CALL = 120


class Calls:
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
        retry_for: Duration = 10,
    ) -> None:
        self._server = Server(url, token, ca_cert, retry_for)

    @operation
    def request(self, method: str, path: str, body: object = None) -> Steps[Any]:
        """Calls any route of the HTTP API, and returns its reply's JSON."""
        return self._server.call(method, path, body, is_repeatable=method in ("GET", "PUT"))

    def _once(self, method: str, path: str, body: object = None) -> Steps[Any]:
        """Makes a call that could undo others' work if it ran twice, and that may take long."""
        return self._server.call(method, path, body, wait=LONG_CALL, is_repeatable=False)


def given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def optional_seconds(name: str, duration: Duration | None) -> float | None:
    return None if duration is None else seconds(name, duration)


def settings_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns settings as JSON. The server checks them, and reads texts such as "forever"."""
    plain = {
        name: value.total_seconds() if isinstance(value, timedelta) else value
        for name, value in settings.items()
    }
    if isinstance(settings.get("backoff"), tuple):
        plain["backoff"] = backoff(settings["backoff"])
    return plain
