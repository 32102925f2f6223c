"""The schedules that an app declares, and how the server is brought into line with them."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, ParamSpec

from ._errors import Forbidden, InvalidRequest, NotFound
from ._lookups import listing
from ._options import Wire
from ._server import Server, log, path, to_json
from ._steps import Steps

P = ParamSpec("P")

# A declared schedule's message has these headers. The first says which app may delete the schedule,
# and the second lets a worker see that it is up to date.
_APP = "x-app"
_DIGEST = "x-declaration"


class Schedule(Generic[P]):
    """The times at which a task runs. `Task.schedule` declares one."""

    def __init__(
        self,
        name: str,
        timing: Mapping[str, str],
        message: Callable[[tuple[object, ...], Mapping[str, object]], Wire],
    ) -> None:
        self.name = name
        self._timing = timing
        self._message = message
        self._arguments: tuple[tuple[object, ...], Mapping[str, object]] = (), {}

    def with_arguments(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Sets the arguments that the task gets at each run."""
        self._arguments = args, kwargs

    def _request(self) -> dict[str, Any]:
        try:
            message = self._message(*self._arguments)
        except TypeError as error:
            raise TypeError(f"schedule {self.name!r}: {error}; use `with_arguments`") from None
        return {**self._timing, "queue": message.pop("queue"), "message": message}


def apply(
    server: Server, app: str, queues: Collection[str], declared: Mapping[str, Mapping[str, Any]]
) -> Steps[None]:
    """Sets the schedules that have changed, and deletes those that `app` no longer declares.

    Nothing is written while all is up to date, so the role `worker` is then enough.
    """
    stored = {it["name"]: it for it in (yield from listing(server, "/api/schedules", "schedules"))}
    try:
        for name, request in declared.items():
            digest = hashlib.sha256(to_json(request).encode()).hexdigest()[:16]
            marks = {_APP: app, _DIGEST: digest}
            if name not in stored or not marks.items() <= _headers(stored[name]).items():
                yield from _set(server, name, request, marks)
        for name in stored.keys() - declared.keys():
            yield from _prune(server, app, queues, stored[name])
    except Forbidden as error:
        raise Forbidden(
            f"the app's schedules have changed, but {error}. Run `python -m millpond schedule "
            f"{app}` with an admin's token first"
        ) from None


def _set(
    server: Server, name: str, request: Mapping[str, Any], marks: Mapping[str, str]
) -> Steps[None]:
    message = {**request["message"], "headers": {**request["message"]["headers"], **marks}}
    try:
        yield from server.call("PUT", path("schedules", name), {**request, "message": message})
    except InvalidRequest as error:
        raise InvalidRequest(f"schedule {name!r}: {error}") from None
    log.info("set the schedule %r", name)


def _prune(
    server: Server, app: str, queues: Collection[str], schedule: Mapping[str, Any]
) -> Steps[None]:
    """Deletes a schedule that the app does not declare, if it is certain that it once did.

    That takes both the app's name and one of its queues, since two projects can share either.
    """
    name, declarer = schedule["name"], _headers(schedule).get(_APP)
    signs = [declarer == app, declarer is not None and schedule["queue"] in queues]
    if all(signs):
        with contextlib.suppress(NotFound):
            yield from server.call("DELETE", path("schedules", name))
            log.info("deleted the schedule %r, which the app no longer declares", name)
    elif any(signs):
        advice = "Unless it is another project's, delete it with `millpond schedule delete`"
        log.warning("the schedule %r of %s is not one of this app's. %s", name, declarer, advice)


def _headers(schedule: Mapping[str, Any]) -> dict[str, str]:
    return schedule["message"].get("headers") or {}
