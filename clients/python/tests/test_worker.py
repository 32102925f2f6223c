"""What the Python worker does beyond the duties in the workers' scenarios."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import work_tasks as tasks
from tests.servers import TIMEOUT, eventually
from work_tasks import is_alive

import millpond
from millpond._server import Server


@pytest.fixture(autouse=True)
def work(server, start, monkeypatch):
    monkeypatch.setattr(Server, "stand_in", Server(server.url))

    def work(*flags, app="work_tasks:app", **options):
        return start("-m", "millpond", "work", app, *flags, MILLPOND_URL=server.url, **options)

    return work


def pid_of(job):
    return eventually(lambda: job.status().progress)["pid"]


def outcomes(job):
    return [attempt.outcome for attempt in job.status().attempts]


def test_many_quick_jobs_each_run_once_over_several_processes(work, tmp_path, client):
    ran = tmp_path / "ran"
    with tasks.app.batch():
        for number in range(3000):
            tasks.note.send(ran, number)
            tasks.echo_async.send(number)
    worker = work("--processes", "2")
    eventually(lambda: not any(client.queue("default")["counts"].values()))
    assert worker.stop() == 0
    assert sorted(map(int, ran.read_text().split())) == list(range(3000))


def test_jobs_that_were_taken_ahead_are_given_back_when_a_slow_one_blocks_them(work, client):
    with tasks.app.batch():
        for number in range(500):
            tasks.echo.send(number)
        slow = tasks.hold_interpreter_lock.send(600)
        behind = [tasks.echo.send(number) for number in range(500)]
    work("--concurrency", "1")
    eventually(lambda: slow.status().raw.get("extensions"))
    eventually(lambda: client.queue("default")["counts"]["leased"] == 1)
    work()
    assert [job.result(TIMEOUT) for job in behind] == list(range(500))
    assert outcomes(behind[0]) == ["done"]


def test_a_job_on_its_last_attempt_is_not_kept_waiting(work, client):
    """If it were, a killed worker would leave it dead without its ever having run."""
    worker = work("--concurrency", "2", "--log-level", "debug")

    def has_given_one_back():
        # The first jobs get the worker to take ahead, as long as the machine runs them quickly.
        with tasks.app.batch():
            for number in range(1000):
                tasks.echo.options(max_attempts=1 if number >= 950 else None).send(number)
        eventually(lambda: not any(client.queue("default")["counts"].values()))
        return "which is on its last attempt and has no slot" in worker.output

    eventually(has_given_one_back)


def test_the_jobs_of_a_killed_worker_run_side_by_side_again(work):
    jobs = [tasks.meet.options(lease=1.5, backoff=(0, 0)).send(21) for _ in range(20)]
    killed = work("--concurrency", "50")
    eventually(lambda: jobs[-1].status().state == "leased")
    killed.kill()
    work("--concurrency", "50")
    eventually(lambda: all(job.status().attempt == 2 for job in jobs))
    tasks.meet.send(21).result(TIMEOUT)


def test_a_job_that_is_delivered_again_to_its_frozen_worker_runs_on(work, tmp_path):
    """The lease is shorter than a receive's wait, so the next attempt is mostly there at the thaw."""
    job = tasks.hold_and_note.options(lease=0.6, backoff=(0, 0)).send(
        tmp_path / "ran", tmp_path / "go"
    )
    worker = work()
    eventually((tmp_path / "ran").exists)

    def has_come_again():
        before = eventually(lambda: (it := job.status()).raw.get("extensions") and it.attempt)
        worker.send_signal(signal.SIGSTOP)
        eventually(lambda: (it := job.status()).state != "leased" or it.attempt > before)
        has_come = job.status().attempt > before
        worker.send_signal(signal.SIGCONT)
        return has_come

    eventually(has_come_again)
    eventually(lambda: job.status().raw.get("extensions"))
    assert (tmp_path / "ran").read_text() == "1\n"
    (tmp_path / "go").touch()
    job.result(TIMEOUT)


def test_an_interrupt_leaves_no_lock_of_logging_held(work):
    """Python 3.10 takes that lock just before its `try`, where an interrupt used to leak it."""
    neighbours = [tasks.log_busily.send(4) for _ in range(2)]
    for _ in range(6):
        tasks.log_busily.options(timeout=1, max_attempts=1).send(600)
    work()
    for job in neighbours:
        job.result(TIMEOUT)


def test_the_lease_is_extended_while_a_task_holds_the_interpreter_lock(work):
    job = tasks.hold_interpreter_lock.options(lease=1.5).send(4)
    work()
    assert job.result(TIMEOUT) == "awake"
    assert outcomes(job) == ["done"]


@pytest.mark.parametrize("task", [tasks.hold_interpreter_lock, tasks.block_the_loop])
def test_a_task_that_cannot_be_interrupted_is_killed_and_its_neighbour_keeps_its_attempt(
    work, tmp_path, task
):
    neighbour = tasks.hold.options(max_attempts=1).send(tmp_path / "go")
    work()
    first = pid_of(neighbour)
    stuck = task.options(timeout=1, max_attempts=1).send(*[600] * (not task.is_async))
    eventually(lambda: not is_alive(first))
    (tmp_path / "go").touch()
    assert neighbour.result(TIMEOUT) != first
    assert outcomes(stuck) == ["timed_out"]


def test_a_blocked_task_is_killed_with_its_programs_once_its_neighbour_is_done(work, tmp_path):
    neighbour = tasks.hold.send(tmp_path / "go")
    stuck = tasks.block_in_subprocess.options(timeout=2, max_attempts=1).send()
    work()
    first, program = pid_of(neighbour), pid_of(stuck)
    eventually(lambda: tasks.pid.send().result(TIMEOUT) != first)
    (tmp_path / "go").touch()
    assert neighbour.result(TIMEOUT) == first
    eventually(lambda: not is_alive(program))


def test_a_blocked_task_with_a_key_is_killed_before_the_next_may_start(work, tmp_path):
    neighbour = tasks.hold.send(tmp_path / "go")
    stuck = tasks.block_in_subprocess.options(key="k", timeout=3, max_attempts=1).send()
    work()
    program = pid_of(stuck)
    assert tasks.is_alive.options(key="k").send(program).result(TIMEOUT) is False
    assert "timeout of 3s" in stuck.status().last_error or outcomes(stuck) == ["timed_out"]
    (tmp_path / "go").touch()
    neighbour.result(TIMEOUT)
    assert outcomes(neighbour) == ["done"]


def test_a_task_that_waits_on_an_event_is_interrupted(work, tmp_path):
    tasks.poll_an_event.options(timeout=1, max_attempts=1).send(tmp_path / "cleaned up")
    work()
    eventually((tmp_path / "cleaned up").exists)


def test_a_canceled_task_is_told_why_and_can_clean_up(work, tmp_path):
    job = tasks.clean_up_when_canceled.send(tmp_path / "why")
    work()
    eventually(lambda: job.status().progress)
    assert job.cancel()
    assert (
        eventually(lambda: (tmp_path / "why").exists() and (tmp_path / "why").read_text())
        == "it was canceled"
    )
    with pytest.raises(millpond.JobCanceled):
        job.result()


def test_a_crash_is_the_jobs_error_and_the_worker_goes_on(work):
    worker = work()
    with pytest.raises(millpond.JobFailed, match="signal 11 .* while it ran this job"):
        tasks.crash.send().result(TIMEOUT)
    assert tasks.echo.send(1).result(TIMEOUT) == 1
    assert worker.stop() == 0
    assert "in crash" in worker.output, "the log says where it crashed"


def test_a_runner_that_holds_the_interpreter_lock_ends_with_its_killed_worker(work):
    worker = work()
    tasks.pid.send().result(TIMEOUT)
    runner = tasks.pid.send().result(TIMEOUT)
    job = tasks.hold_interpreter_lock.send(600)
    eventually(lambda: job.status().raw.get("extensions"))
    worker.kill()
    eventually(lambda: not is_alive(runner))


def test_whatever_goes_wrong_in_a_task_fails_only_its_job(work):
    worker = work()
    errors = {
        "raise": r'Traceback.*\n  File ".*work_tasks.py", line \d+, in fail\n(.|\n)*no such order',
        "exit": "SystemExit: 3",
        "huge error": "ValueError: xxx",
        "huge result": "the limit is 1 MiB",
        "no result": "None is not int",
        "odd result": "its result cannot be stored",
        "not a number": "its result cannot be stored",
        "surrogate": "its result cannot be stored",
    }
    for how, error in errors.items():
        with pytest.raises(millpond.JobFailed, match=error):
            (tasks.forget_to_return if how == "no result" else tasks.fail).send(how).result(TIMEOUT)
    assert tasks.deep.send(300).result(TIMEOUT) == tasks.deep(300)
    assert tasks.echo.send("é" * 400_000).result(TIMEOUT) == "é" * 400_000
    assert worker.stop() == 0


def test_a_task_chooses_how_its_attempt_ends(work):
    work()
    assert tasks.decide.send("retry").result(TIMEOUT) == 2
    dead, snoozed = tasks.decide.send("dead"), tasks.decide.send("snooze")
    with pytest.raises(millpond.JobFailed, match="millpond.Dead: the card was declined"):
        dead.result(TIMEOUT)
    assert outcomes(dead) == ["failed"]
    eventually(lambda: snoozed.status().state == "scheduled")
    assert outcomes(snoozed) == []


def test_the_last_progress_is_stored_before_the_job_ends(work):
    work()
    job = tasks.count.send(20_000)
    job.result(TIMEOUT)
    assert job.status().progress == 20_000


def test_a_job_of_an_unknown_task_waits_for_a_worker_that_has_it(work, client, tmp_path):
    options = {"headers": {"task": "new"}, "backoff": (0, 0)}
    once = client.send("default", {}, max_attempts=1, **options)
    often = client.send("default", {}, **options)
    old = work()
    eventually(lambda: client.queue("default")["counts"]["scheduled"] == 2)
    assert "has no task 'new'" in client.message("default", often.id).last_error
    assert old.stop() == 0

    code = "import millpond\napp = millpond.App()\n@app.task\ndef new():\n    return 'found'\n"
    (tmp_path / "deployed.py").write_text(code)
    work(app="deployed", cwd=tmp_path)
    for sent in once, often:
        assert client.message("default", sent.id, wait=25).result == "found"


def test_a_job_from_another_language_is_checked_against_the_task(work, client, server):
    work()
    options = {"headers": {"task": "count"}, "max_attempts": 1}
    for body, error in [
        ({"steps": "3"}, "`steps`: '3' is not int"),
        ([3], "is not dict"),
        (b"\xff", "does not fit task `count`"),
    ]:
        sent = client.send("default", body, **options)
        assert error in client.message("default", sent.id, wait=25).last_error
    command = [
        os.environ["BINARY"],
        "send",
        "default",
        '{"value":7}',
        "--header",
        "task=echo",
        "--wait",
    ]
    assert subprocess.check_output([*command, "--url", server.url], timeout=TIMEOUT) == b"7\n"
    sent = client.send("default", "hello", max_attempts=1)
    assert "no header `task`" in client.message("default", sent.id, wait=25).last_error


def test_trace_context_is_passed_from_job_to_job(work):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    work()
    sent = tasks.pass_on.options(headers={"traceparent": parent}).send().result(TIMEOUT)
    assert tasks.echo.job(sent).status().headers["traceparent"] == parent


def test_async_tasks_run_side_by_side_without_threads(work):
    jobs = [tasks.meet.send(200) for _ in range(200)]
    work("--concurrency", "200")
    assert {job.result(TIMEOUT) for job in jobs} == {2}


def test_a_task_can_use_a_process_pool(work):
    work()
    assert tasks.use_process_pool.send().result(TIMEOUT) == [1, 2]


def test_a_forked_child_can_be_terminated_from_its_first_moment(work):
    work()
    assert tasks.terminate_new_children.send().result(TIMEOUT) == [-signal.SIGTERM] * 20


def test_a_forked_child_can_be_interrupted(work):
    work()
    assert tasks.interrupt_a_child.send().result(TIMEOUT) == 130


def test_a_process_is_replaced_after_so_many_jobs(work):
    jobs = [tasks.pid.send() for _ in range(6)]
    work("--max-jobs-per-process", "2", "--concurrency", "1")
    pids = [job.result(TIMEOUT) for job in jobs]
    assert [pids.count(pid) for pid in pids] == [2] * 6


@pytest.mark.parametrize("flags, signals, status", [(["--grace", "100ms"], 1, 0), ([], 2, 1)])
def test_jobs_that_outlast_a_shutdown_are_released(work, flags, signals, status, tmp_path):
    jobs = [tasks.hold.send(tmp_path / "never"), tasks.block_in_subprocess.send()]
    worker = work(*flags)
    pids = [pid_of(job) for job in jobs]
    for _ in range(signals):
        worker.send_signal(signal.SIGINT)
        eventually(lambda: "stopping" in worker.output)
    assert worker.wait(TIMEOUT) == status
    assert [(job.status().state, outcomes(job)) for job in jobs] == [("ready", [])] * 2
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_sigterm_to_all_of_a_services_processes_only_drains(work, tmp_path):
    job = tasks.hold.send(tmp_path / "go")
    worker = work()
    os.kill(pid_of(job), signal.SIGTERM)
    worker.terminate()
    eventually(lambda: "stopping" in worker.output)
    (tmp_path / "go").touch()
    assert worker.wait(TIMEOUT) == 0
    assert outcomes(job) == ["done"]


def test_a_worker_waits_for_a_server_that_is_not_up_yet(work, server):
    server.stop()
    worker = work()
    eventually(lambda: "will keep trying" in worker.output)
    server.start()
    assert tasks.echo.send(1).result(TIMEOUT) == 1


SCHEDULED = """
import millpond
app = millpond.App()

@app.task(queue="reports", timeout="1m")
def report(region: str) -> None: ...
"""


def test_schedules_follow_the_code(work, client, tmp_path):
    client.set_schedule("by-hand", "reports", "x", cron="@daily")

    def deploy(schedules):
        (tmp_path / "scheduled.py").write_text(SCHEDULED + schedules)
        worker = work(app="scheduled", cwd=tmp_path, PYTHONDONTWRITEBYTECODE="1")
        eventually(lambda: "serves reports" in worker.output)
        return worker

    worker = deploy(
        "report.schedule('* * * * * *').with_arguments(region='eu')\n"
        "report.schedule('@daily', name='us', timezone='America/Denver').with_arguments('us')"
    )
    assert eventually(lambda: client.messages("reports", state="done"))[0].json() == {
        "region": "eu"
    }
    assert client.schedule("us")["message"]["timeout"] == "1m"
    worker.stop()
    deploy("report.schedule('@weekly', name='us').with_arguments('us')")
    assert [(it["name"], it["cron"]) for it in client.schedules()] == [
        ("by-hand", "@daily"),
        ("us", "@weekly"),
    ]

    (tmp_path / "other.py").write_text(SCHEDULED)
    other = work(app="other", cwd=tmp_path)
    eventually(lambda: "the schedule 'us' of scheduled:app is not one of" in other.output)
    assert client.schedule("us")


@pytest.mark.parametrize(
    "code, app, error",
    [
        ("", "missing:app", "there is no module 'missing'"),
        ("", "broken.py", "is not a module and its app"),
        ("app = 1", "broken", "`app` in broken is not a millpond.App"),
        ("import atexit, time; atexit.register(time.sleep, 0.5)", "broken", "not a millpond.App"),
        ("import nowhere", "broken", "No module named 'nowhere'"),
        ("import millpond; app = millpond.App()", "broken", "has no queue to serve"),
        (SCHEDULED.replace("App()", "App('./data')"), "broken", "has to be that of a server"),
        (SCHEDULED.replace(": str", ": millpond.App"), "broken", "`region`: App cannot be JSON"),
        (SCHEDULED + "report.schedule('@daily')", "broken", "`region` is missing"),
        (
            SCHEDULED + "report.schedule('x').with_arguments('')",
            "broken",
            "schedule 'reports.report'",
        ),
    ],
)
def test_a_worker_that_cannot_start_says_why(work, tmp_path, code, app, error):
    Path(tmp_path, "broken.py").write_text(code)
    worker = work(app=app, cwd=tmp_path)
    assert worker.wait(TIMEOUT) != 0
    assert error in worker.output
