"""Runs the tests in django_site, which need a process with Django's settings, beside its worker."""

from pathlib import Path

from tests.servers import Server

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
