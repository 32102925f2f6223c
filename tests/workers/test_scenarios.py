"""What every worker has to do. README.md says how a command takes part."""

import contextlib
import os
import queue
import shlex
import signal
import sys
import time
from pathlib import Path

import psycopg
import pytest

from tests.servers import TIMEOUT, Postgres, eventually
from tests.workers.harness import LEASE, QUEUE, Stage

BINARY = Path(os.environ["BINARY"]).absolute()
PYTHON = [sys.executable, "-m", "millpond", "work", "--concurrency", "2"]
WORKERS = {
    "rust": [BINARY.parent / "examples/scenario_worker"],
    "shell": [
        BINARY,
        "work",
        "scenarios",
        "--concurrency",
        "2",
        "--",
        sys.executable,
        "tests/workers/job.py",
    ],
    "python": [*PYTHON, "tests.workers.tasks:plain"],
    "python_async": [*PYTHON, "tests.workers.tasks:awaiting"],
    "typescript": ["node", "tests/workers/tasks.cjs"],
}
if command := os.environ.get("WORKER"):
    WORKERS = {"given": shlex.split(command)}

ACK = rb'/ack HTTP|"ack":\[\{'


@pytest.fixture(params=WORKERS)
def stage(request, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Stage(WORKERS[request.param], ["--data", str(tmp_path)], stack)


def test_a_failed_job_keeps_its_error_and_comes_again(stage):
    stage.start("a").fail()
    stage.next_run("a").succeed()
    assert stage.outcomes("a") == ["failed", "done"]
    assert "told to fail" in stage.job("a")["attempts"][0]["error"]
    stage.stop_worker()


def test_a_job_that_outlasts_its_lease_runs_once(stage):
    run = stage.start("long")
    stage.wait_for_extensions("long", 5)
    run.succeed()
    assert stage.outcomes("long") == ["done"]
    stage.stop_worker()


def test_a_busy_worker_leaves_jobs_for_others(stage):
    stage.start("a")
    stage.start("b")
    stage.send("c")
    stage.wait_for_extensions("a", 1)
    assert (stage.job("c")["state"], stage.job("c")["attempts"]) == ("ready", [])


def test_a_canceled_job_is_stopped_and_its_neighbour_is_not(stage):
    canceled, neighbour = stage.start("canceled"), stage.start("neighbour")
    stage.server.call("POST", f"{QUEUE}/cancel", {"ids": ["canceled"]})
    canceled.wait_until_stopped()
    stage.start("next").succeed()
    neighbour.succeed()
    assert [stage.outcomes(name) for name in ("neighbour", "next")] == [["done"], ["done"]]
    stage.stop_worker()


def test_a_job_is_stopped_at_its_timeout_and_its_neighbour_is_not(stage):
    neighbour = stage.start("neighbour")
    sent_at = time.monotonic()
    stage.start("slow", timeout=2, max_attempts=1).wait_until_stopped()
    assert time.monotonic() - sent_at >= 2
    assert stage.outcomes("slow") == ["timed_out"]
    neighbour.succeed()
    assert stage.outcomes("neighbour") == ["done"]
    stage.stop_worker()


def test_sigterm_lets_running_jobs_finish_and_starts_no_other(stage):
    run = stage.start("running")
    stage.worker.send_signal(signal.SIGTERM)
    # The worker keeps the lease while it drains, and by now it has had time to see the signal.
    stage.wait_for_extensions("running", 2)
    stage.send("left")
    run.succeed()
    assert stage.worker.wait(TIMEOUT) == 0
    assert stage.outcomes("running") == ["done"]
    assert (stage.job("left")["state"], stage.job("left")["attempts"]) == ("ready", [])
    assert stage.runs.empty()


def test_jobs_run_once_through_an_outage_that_outlasts_their_leases(stage):
    ends_during, ends_after = stage.start("during"), stage.start("after")
    stage.server.kill()
    ends_during.succeed()
    time.sleep(LEASE + 0.5)
    stage.server.start()
    assert stage.outcomes("during") == ["done"]
    stage.start("next").succeed()
    ends_after.succeed()
    assert [stage.outcomes(name) for name in ("after", "next")] == [["done"], ["done"]]
    stage.stop_worker()


def test_a_job_runs_once_although_its_worker_is_frozen_past_its_lease(stage):
    run = stage.start("a")
    stage.worker.send_signal(signal.SIGSTOP)
    eventually(lambda: stage.job("a")["state"] != "leased" or stage.job("a")["attempt"] > 1)
    stage.worker.send_signal(signal.SIGCONT)
    eventually(lambda: stage.job("a").get("extensions"))
    stage.wait_for_extensions("a", 2)
    assert stage.runs.empty(), "the worker has started its own job again"
    run.succeed()
    assert stage.outcomes("a")[-1] == "done"
    stage.stop_worker()


def test_a_keyed_job_is_stopped_if_its_lease_cannot_be_extended(stage):
    run = stage.start("keyed", key="acme")
    stage.server.kill()
    run.wait_until_stopped()
    stage.server.start()
    stage.next_run("keyed").succeed()
    assert stage.outcomes("keyed")[-1] == "done"


def test_a_job_that_crashes_its_process_dies_without_its_neighbour(stage):
    neighbour = stage.start("neighbour", max_attempts=2)
    stage.start("poison", max_attempts=3).crash()
    crashes, finish_at = 1, time.monotonic() + LEASE

    def play():
        """Crashes each attempt of the one job, keeps the other running meanwhile, and restarts."""
        nonlocal neighbour, crashes, finish_at
        if stage.worker.poll() is not None:
            stage.start_worker()
        with contextlib.suppress(queue.Empty):
            run = stage.runs.get_nowait()
            if run.name == "poison":
                run.crash()
                crashes += 1
            else:
                neighbour, finish_at = run, time.monotonic() + LEASE
        if time.monotonic() > finish_at:
            neighbour.succeed()
        return {stage.job(name)["state"] for name in ("neighbour", "poison")} <= {"done", "dead"}

    eventually(play)
    assert (stage.job("poison")["state"], crashes) == ("dead", 3)
    assert stage.job("neighbour")["state"] == "done"


def test_the_job_of_a_killed_worker_ends_with_it_and_comes_again(stage):
    run = stage.start("a")
    stage.worker.kill()
    run.wait_until_stopped()
    stage.start_worker()
    stage.next_run("a").succeed()
    assert stage.outcomes("a") == ["lapsed", "done"]
    stage.stop_worker()


@pytest.mark.parametrize("side", ["request", "reply"])
def test_a_job_runs_once_although_its_ack_is_lost(stage, side):
    stage.proxy.lose(side, request=ACK)
    stage.start("a").succeed()
    assert stage.proxy.has_lost.wait(TIMEOUT)
    assert stage.outcomes("a") == ["done"]
    stage.start("next").succeed()
    assert stage.outcomes("next") == ["done"]
    stage.stop_worker()


def test_a_job_whose_delivery_is_lost_comes_after_its_lease(stage):
    stage.proxy.lose("reply", reply=rb'"receipt"')
    stage.start("a").succeed()
    assert stage.outcomes("a") == ["lapsed", "done"]
    stage.stop_worker()


@pytest.mark.parametrize("worker", WORKERS)
def test_jobs_that_a_transaction_has_locked_hold_up_no_other(worker):
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(Postgres())
        stage = Stage(WORKERS[worker], ["--postgres", database.url], stack)
        succeeding, failing = stage.start("succeeding"), stage.start("failing", max_attempts=1)
        with psycopg.connect(database.url) as application:
            for name in ["succeeding", "failing"]:
                application.execute("select millpond.cancel('scenarios', %s)", (name,))
            succeeding.succeed()
            failing.fail()
            # Each starts only once the last is acked, and they take longer than the locked leases.
            for name in ["first", "second"]:
                run = stage.start(name, key="k")
                stage.wait_for_extensions(name, 2)
                run.succeed()
                assert stage.outcomes(name) == ["done"]
            application.rollback()
        assert (stage.outcomes("succeeding"), stage.outcomes("failing")) == (["done"], ["failed"])
        stage.stop_worker()
