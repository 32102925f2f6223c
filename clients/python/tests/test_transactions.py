"""Sending and finishing on the caller's own connection, with each driver."""

import asyncio
import contextlib
import sqlite3
from datetime import datetime, timedelta, timezone

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
import sqlalchemy.orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from tests.servers import TIMEOUT, Server, eventually

import millpond

app = millpond.App()


@app.task
def echo(text: str) -> str:
    return text


@pytest.fixture
def millpond_postgres(new_database):
    return new_database()


def engine_url(url, driver):
    return url.replace("postgres:", f"postgresql+{driver}:")


# Each of these gives a connection in a transaction, which commits unless the block raises.
@contextlib.contextmanager
def with_psycopg(url):
    with psycopg.connect(url, row_factory=psycopg.rows.dict_row) as conn:
        yield conn


@contextlib.contextmanager
def with_psycopg2(url):
    conn = psycopg2.connect(url, cursor_factory=psycopg2.extras.DictCursor)
    with contextlib.closing(conn), conn:
        yield conn


@contextlib.contextmanager
def with_sqlalchemy(url):
    with sqlalchemy.create_engine(
        engine_url(url, "psycopg"), poolclass=sqlalchemy.NullPool
    ).begin() as conn:
        yield conn


@contextlib.contextmanager
def with_session(url):
    engine = sqlalchemy.create_engine(engine_url(url, "psycopg2"), poolclass=sqlalchemy.NullPool)
    with sqlalchemy.orm.Session(engine) as session, session.begin():
        yield session


@contextlib.asynccontextmanager
async def with_async_psycopg(url):
    async with await psycopg.AsyncConnection.connect(url) as conn:
        yield conn


@contextlib.asynccontextmanager
async def with_asyncpg(url):
    async with (
        asyncpg.create_pool(url, min_size=1) as pool,
        pool.acquire() as conn,
        conn.transaction(),
    ):
        yield conn


@contextlib.asynccontextmanager
async def with_async_session(url):
    engine = create_async_engine(engine_url(url, "asyncpg"), poolclass=sqlalchemy.NullPool)
    async with AsyncSession(engine) as session, session.begin():
        yield session


BLOCKING = [with_psycopg, with_psycopg2, with_sqlalchemy, with_session]
ASYNC = [with_async_psycopg, with_asyncpg, with_async_session]


class Undo(Exception):
    pass


def send(driver, url, text, *, then_undo=False, **options):
    async def send_async():
        async with driver(url) as conn:
            return end(await echo.options(conn=conn, **options).send_async(text))

    def end(job):
        if then_undo:
            raise Undo
        return job

    if driver in ASYNC:
        return asyncio.run(send_async())
    with driver(url) as conn:
        return end(echo.options(conn=conn, **options).send(text))


@pytest.mark.parametrize("driver", BLOCKING + ASYNC)
def test_a_job_commits_with_its_transaction_or_not_at_all(
    pond, millpond_postgres, new_database, driver
):
    text = "it's 100% :text $1 \\ \0 ROWS 🦆"
    with pytest.raises(Undo):
        send(driver, millpond_postgres, "undone", then_undo=True)
    job = send(driver, millpond_postgres, text)
    assert [sent.arguments for sent in pond.sent()] == [{"text": text}]
    assert pond.run() == 1
    assert job.result() == text

    with pytest.raises(millpond.NotFound, match="bundle"):
        send(driver, millpond_postgres, "", after="unknown")
    with pytest.raises(millpond.WrongDatabase, match="without millpond"):
        send(driver, new_database(), "")


def test_each_option_means_what_it_does_over_http(pond, millpond_postgres):
    at = datetime.now(timezone.utc) + timedelta(hours=1)
    echo.options(bundle="b").send("member")
    for options in [
        {"key": "k", "priority": 3, "max_attempts": -1, "lease": "90s", "headers": {"a": "é"}},
        {"deliver_at": at.replace(microsecond=0), "bundle": "c"},
        {"after": "b", "after_any": True},
    ]:
        jobs = [
            echo.options(**options).send("x"),
            send(with_psycopg, millpond_postgres, "x", **options),
        ]
        over_http, in_sql = (
            {**job.status().raw, "id": 0, "created_at": 0, "waiting": 0} for job in jobs
        )
        assert in_sql == over_http

    options = {"queue": "q", "key": "k", "replace": True, "delay": "1h", "max_delay": "2h"}
    first = send(with_psycopg, millpond_postgres, "1", **options)
    second = send(
        with_psycopg, millpond_postgres, "2", ttl="1d", timeout=5, backoff=("1h", "1h"), **options
    )
    assert first.status().raw["replaced_by"] == second.id
    assert second.status().deliver_at - second.status().created_at == timedelta(hours=1)
    pond.client.retry("q", second.id)
    [received] = pond.client.receive("q")
    assert received.raw["timeout"] == "5s" and received.raw["expires_at"]
    pond.client.nack(received)
    assert second.status().deliver_at > at


def test_bundles_messages_and_events_commit_too(pond, millpond_postgres):
    with with_psycopg(millpond_postgres) as conn:
        with app.batch(conn=conn), app.bundle() as parts:
            jobs = [echo.send(str(number)) for number in range(300)]
        echo.options(conn=conn, after=parts).send("last")
        app.client.send("raw", b"\xff", conn=conn)
        app.client.publish("t", {"n": 1}, conn=conn)
        assert pond.sent() == []
    assert [member.id for member in app.client.bundle_members(parts.name)] == [
        job.id for job in jobs
    ]
    assert jobs[7].status().json() == {"text": "7"}
    assert app.client.receive("raw")[0].body == b"\xff"
    assert app.client.events("t", wait=25)[0].json() == {"n": 1}


def test_a_copy_of_the_servers_database_is_refused(new_database):
    original = new_database()
    with Server("--postgres", original) as server:
        client = millpond.Client(server.url)
        client.send("q", "x")
        server.stop()
        copy = new_database(template=original.rpartition("/")[2])
        server.start()
        with psycopg.connect(copy) as conn:
            with pytest.raises(millpond.WrongDatabase, match="not on the database that"):
                client.send("q", "y", conn=conn)
            assert conn.execute("select body from millpond.jobs").fetchall() == [("x",)]


def test_a_server_that_is_not_on_postgres_is_refused(client, cluster):
    with (
        psycopg.connect(cluster.url) as conn,
        pytest.raises(millpond.WrongDatabase, match="--postgres"),
    ):
        client.send("q", "x", conn=conn)


def test_sends_go_on_without_the_server_and_after_postgres_has_restarted(
    cluster, millpond_postgres
):
    with Server("--postgres", millpond_postgres) as server:
        client = millpond.Client(server.url)

        def send_one():
            with psycopg.connect(millpond_postgres) as conn:
                client.send("q", "x", conn=conn)

        send_one()
        server.stop()
        send_one()
        cluster.control("stop")
        cluster.control("start")
        server.start()
        send_one()
        assert client.queue("q")["counts"]["ready"] == 3


def test_what_is_no_transaction_is_refused(pond, millpond_postgres):
    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    with contextlib.closing(sqlite3.connect(":memory:")) as sqlite:
        for conn in engine, sqlite, millpond_postgres:
            with pytest.raises(TypeError, match="give a connection"):
                echo.options(conn=conn).send("")
    with engine.connect() as conn, pytest.raises(millpond.WrongDatabase, match="on sqlite"):
        echo.options(conn=conn).send("")
    with with_psycopg(millpond_postgres) as conn, pytest.raises(TypeError, match="not for asyncio"):
        asyncio.run(echo.options(conn=conn).send_async(""))


FINISHING = """
import os, pathlib, time
import millpond, psycopg

app = millpond.App()

@app.task(lease=1.5, backoff=(0, 0))
def charge(go: pathlib.Path) -> str:
    job = millpond.current_job()
    with psycopg.connect(os.environ["DATABASE"]) as conn:
        conn.execute("insert into charges values (%s)", [job.attempt])
        job.progress("nearly")
        job.finish(conn, "charged")
        if job.attempt == 1:
            raise ConnectionError("after the finish, and before the commit")
    # An extension would find the job gone by now, and must not get the task interrupted.
    job.sleep(2)
    go.touch()
    return "ignored"

left_open = []

@app.task
def forget_to_commit() -> None:
    if not left_open:
        left_open.append(psycopg.connect(os.environ["DATABASE"]))
        millpond.current_job().finish(left_open[0])

@app.task
def roll_back() -> None:
    left_open[0].rollback()
"""


def test_a_tasks_writes_commit_once_with_its_finish(millpond_postgres, start, tmp_path):
    (tmp_path / "finishing.py").write_text(FINISHING)
    with (
        Server("--postgres", millpond_postgres) as server,
        psycopg.connect(millpond_postgres, autocommit=True) as conn,
    ):
        conn.execute("create table charges (attempt integer)")
        client, variables = millpond.Client(server.url), {"DATABASE": millpond_postgres}
        worker = start(
            "-m",
            "millpond",
            "work",
            "finishing",
            cwd=tmp_path,
            MILLPOND_URL=server.url,
            **variables,
        )
        options = {"headers": {"task": "charge"}, "lease": 1.5}
        sent = client.send("default", {"go": str(tmp_path / "ended")}, **options)
        eventually((tmp_path / "ended").exists)
        assert worker.stop() == 0
        done = client.message("default", sent.id)
        assert (done.result, done.progress) == ("charged", "nearly")
        assert conn.execute("select attempt from charges").fetchall() == [(2,)]


def test_a_finish_that_is_not_committed_finishes_nothing_and_stops_no_other_job(
    millpond_postgres, start, tmp_path
):
    (tmp_path / "finishing.py").write_text(FINISHING)
    with Server("--postgres", millpond_postgres) as server:
        client, place = millpond.Client(server.url), {"cwd": tmp_path, "MILLPOND_URL": server.url}
        worker = start(
            "-m",
            "millpond",
            "work",
            "finishing",
            "--log-level=debug",
            DATABASE=millpond_postgres,
            **place,
        )
        forgotten = client.send("default", {}, headers={"task": "forget_to_commit"}, lease=2)
        eventually(lambda: "forget_to_commit " in worker.output)
        # The first job is locked against its report until this one ends the open transaction.
        client.send("default", {}, headers={"task": "roll_back"}, delay=1)
        attempts = client.message("default", forgotten.id, wait=TIMEOUT).attempts
        assert [attempt.outcome == "done" for attempt in attempts] == [False, True]


def test_a_canceled_job_cannot_be_finished(pond, millpond_postgres):
    @app.task
    async def canceled_meanwhile() -> None:
        running = millpond.current_job()
        await app.async_client.cancel(running.queue, running.id)
        with pytest.raises(millpond.LeaseLost):
            async with with_asyncpg(millpond_postgres) as conn:
                await running.finish_async(conn)

    canceled_meanwhile.send()
    assert pond.run() == 1
