"""Imports the app that a command line names."""

import importlib
from typing import Any, TypedDict

from .._app import App


class Description(TypedDict):
    """What a supervisor needs to know of an app."""

    login: list[Any]
    tasks: list[str]
    queues: list[str]
    schedules: dict[str, dict[str, Any]]


def load_app(target: str) -> App:
    """Returns the app of a target such as "shop.tasks:app", or exits with the reason."""
    name, _, attribute = target.partition(":")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SystemExit(
            f"millpond: there is no module {name!r}; name the app as MODULE:APP, such as "
            "shop.tasks:app, from the directory in which that can be imported"
        ) from None
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        raise SystemExit(
            f"millpond: `{attribute}` in {name} is not a millpond.App; name the variable "
            f"that is, as in {name}:jobs"
        )
    return app


def describe(app: App) -> Description:
    """Checks an app's tasks and schedules, and describes it; or exits with the reason."""
    try:
        for task in app.tasks.values():
            task._signature.check()
        _ = app._server.endpoint
        schedules = {schedule.name: schedule._request() for schedule in app._schedules}
    except (TypeError, ValueError, OSError) as error:
        raise SystemExit(f"millpond: {error}") from None
    login, tasks = list(app._server.login), sorted(app.tasks)
    return Description(login=login, tasks=tasks, queues=app._queues(), schedules=schedules)
