"""The calls on schedules and schemas."""

from collections.abc import Mapping
from typing import Literal

from .._lookups import listing
from .._options import wires_of
from .._replies import ScheduleInfo, SchemaInfo
from .._server import path
from .._steps import Steps, operation
from . import Calls, given


class CatalogCalls(Calls):
    @operation
    def set_schedule(
        self,
        name: str,
        queue: str,
        message: object,
        *,
        cron: str | None = None,
        calendar: Mapping[str, object] | None = None,
        timezone: str | None = None,
        overlap: Literal["allow", "skip"] | None = None,
        max_runs: int | None = None,
    ) -> Steps[ScheduleInfo]:
        """Has a body or a `NewMessage` sent at the times of a `cron` expression or a `calendar`."""
        timing = given(
            cron=cron, calendar=calendar, timezone=timezone, overlap=overlap, max_runs=max_runs
        )
        request = {**timing, "queue": queue, "message": wires_of([message])[0]}
        return self._server.call("PUT", path("schedules", name), request)

    @operation
    def schedule(self, name: str) -> Steps[ScheduleInfo]:
        return self._server.call("GET", path("schedules", name))

    @operation
    def schedules(self) -> Steps[list[ScheduleInfo]]:
        return listing(self._server, path("schedules"), "schedules")

    @operation
    def run_schedule(self, name: str) -> Steps[ScheduleInfo]:
        """Sends a schedule's message now, and leaves its next run as it is."""
        return self._once("POST", path("schedules", name, "run"), {})

    @operation
    def pause_schedule(self, name: str) -> Steps[ScheduleInfo]:
        return self._server.call("POST", path("schedules", name, "pause"), {})

    @operation
    def resume_schedule(self, name: str) -> Steps[ScheduleInfo]:
        return self._server.call("POST", path("schedules", name, "resume"), {})

    @operation
    def delete_schedule(self, name: str) -> Steps[ScheduleInfo]:
        return self._once("DELETE", path("schedules", name))

    @operation
    def set_schema(self, name: str, schema: Mapping[str, object]) -> Steps[SchemaInfo]:
        """Adds a version of a JSON Schema, unless the latest is the same."""
        return self._server.call("PUT", path("schemas", name), schema)

    @operation
    def schema(self, name: str) -> Steps[SchemaInfo]:
        """Reads the latest version of a schema, or the one in a name such as "order@2"."""
        return self._server.call("GET", path("schemas", name))

    @operation
    def schemas(self) -> Steps[list[SchemaInfo]]:
        return listing(self._server, path("schemas"), "schemas")

    @operation
    def delete_schema(self, name: str) -> Steps[SchemaInfo]:
        return self._once("DELETE", path("schemas", name))
