"""Runs the tests in django_site, which need a process with Django's settings, beside its worker."""

from pathlib import Path

import psycopg
import pytest
from tests.servers import TIMEOUT, Server

SITE = Path(__file__).parent / "django_site"


def test_the_backend_and_its_worker(new_database, start):
    database = new_database()
    with Server("--postgres", database) as server:
        site = {"cwd": SITE, "DATABASE": database, "MILLPOND_URL": server.url}
        worker = start("manage.py", "millpond_work", "--concurrency", "2", **site)
        tests = start(
            "-m", "pytest", "-p", "no:cacheprovider", "--ds", "settings", "with_worker.py", **site
        )
        assert tests.wait() == 0, tests.output
        assert worker.stop() == 0

        unnamed = start("manage.py", "millpond_work", "--backend", "direct", **site)
        assert unnamed.wait() == 1 and "give --queues" in unnamed.output


@pytest.mark.parametrize("task", ["backend_pid", "backend_pid_async"])
def test_millponds_own_tasks_recover_from_a_dropped_connection(
    new_database, client, server, start, task
):
    database = new_database()
    site = {"cwd": SITE, "DATABASE": database, "DJANGO_SETTINGS_MODULE": "settings"}
    start("-m", "millpond", "work", "native", "--concurrency", "1", MILLPOND_URL=server.url, **site)

    def backend_pid():
        sent = client.send("native", {}, headers={"task": task})
        return client.message("native", sent.id, wait=TIMEOUT).result

    first = backend_pid()
    with psycopg.connect(database) as conn:
        conn.execute("select pg_terminate_backend(%s, 10000)", [first])
    assert backend_pid() not in (first, None)


def test_async_tasks_do_not_share_a_connection(new_database, client, server, start):
    site = {"cwd": SITE, "DATABASE": new_database(), "DJANGO_SETTINGS_MODULE": "settings"}
    start("-m", "millpond", "work", "native", MILLPOND_URL=server.url, **site)
    jobs = [client.send("native", {}, headers={"task": "keeps_its_connection"}) for _ in range(2)]
    pids = {client.message("native", sent.id, wait=TIMEOUT).result for sent in jobs}
    assert len(pids - {None}) == 2
