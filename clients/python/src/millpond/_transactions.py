"""Sends, publishes and acks on the caller's own PostgreSQL connection.

No driver is imported: a connection is known by its class. Each call is one statement, whose one
parameter is a JSON array of rows, so that nothing depends on how a driver converts values. The
statement does nothing unless the connection's database is the server's.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ._errors import BY_SQLSTATE, WrongDatabase
from ._options import Wire
from ._server import Server, to_json
from ._steps import Steps


def _statement(columns: str, call: str) -> str:
    return f"""
        select cast(json_agg(to_json(called) order by m.position) as text)
        from json_to_recordset(cast(cast(ROWS as text) as json))
                as m(position integer, database text, {columns}),
            {call}
        where m.database = millpond.database_id()"""


_MESSAGE = "body text, body_base64 text, content_type text, headers jsonb"
_BODY = "coalesce(convert_to(m.body, 'UTF8'), decode(m.body_base64, 'base64'))"
_SECOND = "interval '1 second'"

SEND = _statement(
    f"""{_MESSAGE}, queue text, id text, key text, priority integer, delay float8,
        deliver_at timestamptz, ttl float8, max_attempts integer, lease float8, timeout float8,
        backoff json, bundle text, after text[], after_any boolean, replace boolean,
        max_delay float8""",
    f"""millpond.send_returning(m.queue, {_BODY}, content_type => m.content_type,
        headers => m.headers, id => m.id, key => m.key, priority => coalesce(m.priority, 0),
        delay => m.delay * {_SECOND}, deliver_at => m.deliver_at, ttl => m.ttl * {_SECOND},
        max_attempts => m.max_attempts, lease => m.lease * {_SECOND},
        timeout => m.timeout * {_SECOND},
        backoff_min => cast(m.backoff ->> 'min' as float8) * {_SECOND},
        backoff_max => cast(m.backoff ->> 'max' as float8) * {_SECOND},
        bundle => m.bundle, after_all => m.after, after_any => coalesce(m.after_any, false),
        replace => coalesce(m.replace, false), max_delay => m.max_delay * {_SECOND}) called""",
)
PUBLISH = _statement(
    f"{_MESSAGE}, topic text",
    f"millpond.publish(m.topic, {_BODY}, m.content_type, m.headers) called",
)
EXTEND = _statement(
    "queue text, receipt text, progress text",
    "millpond.extend(m.queue, m.receipt, late => true, progress => cast(m.progress as jsonb)) called",
)
ACK = _statement(
    "queue text, receipt text, result text",
    "millpond.ack(m.queue, m.receipt, late => true, result => cast(m.result as jsonb)) called",
)

# PostgreSQL's codes for a schema and a function that do not exist.
_NOT_INSTALLED = ("3F000", "42883")
_FIX = "Connect to the database that `millpond serve --postgres` was given, or leave out `conn`"


def execute(server: Server, conn: object, statement: str, rows: list[Wire]) -> Steps[list[Any]]:
    """Runs one of the statements above for each row, and returns what each call has returned."""
    server = server.actual
    step = _Statement(conn, _driver_of(conn), statement)
    # The id changes when PostgreSQL restarts, so one that does not match is asked for again.
    for database in [server.database_id, None] if server.database_id else [None]:
        database = database or (yield from _ask_for_database(server))
        numbered = [{**row, "position": at, "database": database} for at, row in enumerate(rows)]
        step.rows = to_json(numbered)
        try:
            called = yield step
        except Exception as error:
            _explain(error)
            raise
        if called is not None:
            return list(json.loads(called))
    raise WrongDatabase(f"`conn` is not on the database that {server.endpoint} uses. {_FIX}")


def _ask_for_database(server: Server) -> Steps[str]:
    reply = yield from server.call("GET", "/api/database")
    if reply["id"] is None:
        raise WrongDatabase(
            f"{server.endpoint} does not keep its jobs in PostgreSQL, so it would never see what "
            "is sent on `conn`. Start it with `--postgres URL`, or leave out `conn`"
        )
    server.database_id = database = str(reply["id"])
    return database


def _explain(error: BaseException) -> None:
    """Raises millpond's own error in place of a driver's, if there is one."""
    # SQLAlchemy and Django wrap the driver's error.
    cause: BaseException | None = error
    while cause:
        state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if state in _NOT_INSTALLED:
            raise WrongDatabase(f"`conn` is on a database without millpond. {_FIX}") from error
        if state in BY_SQLSTATE:
            raise BY_SQLSTATE[state](str(cause).partition("\n")[0]) from error
        cause = cause.__cause__


_Driver = Literal["psycopg", "async psycopg", "asyncpg", "sqlalchemy", "async sqlalchemy", "django"]

# Each driver's connections, by the packages and names of their classes. Pools and engines are left
# out, since a statement on those is not part of the caller's transaction.
_DRIVERS: dict[tuple[str, str], _Driver] = {
    ("psycopg", "Connection"): "psycopg",
    ("psycopg2", "connection"): "psycopg",
    ("psycopg", "AsyncConnection"): "async psycopg",
    ("asyncpg", "Connection"): "asyncpg",
    ("asyncpg", "PoolConnectionProxy"): "asyncpg",
    ("sqlalchemy", "Connection"): "sqlalchemy",
    ("sqlalchemy", "Session"): "sqlalchemy",
    ("sqlalchemy", "scoped_session"): "sqlalchemy",
    ("sqlalchemy", "AsyncConnection"): "async sqlalchemy",
    ("sqlalchemy", "AsyncSession"): "async sqlalchemy",
    ("sqlalchemy", "async_scoped_session"): "async sqlalchemy",
    ("django", "BaseDatabaseWrapper"): "django",
    ("django", "ConnectionProxy"): "django",
}


def _driver_of(conn: Any) -> _Driver:
    # Tracing libraries wrap connections in proxies, which give the real class as `__class__`.
    for kind in conn.__class__.__mro__:
        if driver := _DRIVERS.get((kind.__module__.partition(".")[0], kind.__name__)):
            return driver
    raise TypeError(
        f"`conn` is a {conn.__class__.__module__}.{conn.__class__.__name__}; give a connection of "
        "psycopg, asyncpg or Django, or a connection or session of SQLAlchemy"
    )


@dataclass
class _Statement:
    """A step that runs a statement, and gives its one value."""

    conn: Any
    driver: _Driver
    sql: str
    rows: str = ""

    def run(self) -> Any:
        if self.driver.startswith("async"):
            raise TypeError("`conn` is for asyncio; use the async form of this call, and await it")
        if self.driver == "sqlalchemy":
            _require_postgres(self._dialect())
            return self.conn.scalar(self._text(), {"rows": self.rows})
        if self.driver == "django":
            _require_postgres(self.conn.vendor)
        with self.conn.cursor() as cursor:
            cursor.execute(self.sql.replace("ROWS", "%s"), [self.rows])
            return _only_value(cursor.fetchone())

    async def run_async(self) -> Any:
        if not self.driver.startswith("async"):
            raise TypeError("`conn` is not for asyncio; use the blocking form of this call")
        if self.driver == "async sqlalchemy":
            _require_postgres(self._dialect())
            return await self.conn.scalar(self._text(), {"rows": self.rows})
        if self.driver == "asyncpg":
            return await self.conn.fetchval(self.sql.replace("ROWS", "$1"), self.rows)
        async with self.conn.cursor() as cursor:
            await cursor.execute(self.sql.replace("ROWS", "%s"), [self.rows])
            return _only_value(await cursor.fetchone())

    def _text(self) -> Any:
        return sys.modules["sqlalchemy"].text(self.sql.replace("ROWS", ":rows"))

    def _dialect(self) -> Any:
        is_session = hasattr(self.conn, "get_bind")
        return (self.conn.get_bind() if is_session else self.conn).dialect.name


def _require_postgres(vendor: str) -> None:
    if vendor != "postgresql":
        raise WrongDatabase(f"`conn` is on {vendor}, but jobs can only be in PostgreSQL. {_FIX}")


def _only_value(row: Any) -> Any:
    """Returns the value of a row with one column, in whichever form the connection gives rows."""
    if isinstance(row, Mapping):
        row = list(row.values())
    return row[0] if isinstance(row, tuple | list) else row
