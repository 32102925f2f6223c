"""The fixture that users test with."""

import asyncio

import pytest

import millpond

app = millpond.App("http://production.invalid")
order_of_runs = []


@app.task(queue="remind")
def remind(name: str) -> None:
    order_of_runs.append(name)


@app.task(backoff=("1h", "1h"), max_attempts=3)
async def flaky(failures: int) -> int:
    job = millpond.current_job()
    job.progress(job.attempt)
    if job.attempt <= failures:
        raise ConnectionError("the bank is away")
    await remind.options(delay="30d").send_async("paid")
    return job.attempt


@app.task
def restless() -> None:
    raise millpond.Snooze("1h")


@app.task
def finishes() -> int:
    millpond.current_job().finish(object(), 1)
    return 2


def test_delays_and_backoff_take_no_time_and_keep_their_order(pond):
    order_of_runs.clear()
    remind.options(delay="60d").send("late")
    job = flaky.send(failures=2)
    assert [(it.task, it.arguments) for it in pond.sent()] == [
        ("remind", {"name": "late"}),
        ("flaky", {"failures": 2}),
    ]
    assert pond.run() == 5
    assert (job.result(), job.status().progress, order_of_runs) == (3, 3, ["paid", "late"])
    assert [it.message.state for it in pond.sent(remind)] == ["done", "done"]


def test_a_dead_job_fails_the_test_with_its_own_error(pond):
    flaky.send(failures=9)
    with pytest.raises(millpond.JobFailed, match="dead after attempt 3") as raised:
        pond.run()
    assert isinstance(raised.value.__cause__, ConnectionError)


def test_jobs_that_never_end_fail_the_test(pond):
    restless.send()
    with pytest.raises(RuntimeError, match="left after 20 attempts, the last of `restless`"):
        pond.run(limit=20)


def test_a_job_of_a_task_that_is_not_imported_fails_the_test(pond):
    pond.client.send("elsewhere", {}, headers={"task": "absent"})
    with pytest.raises(LookupError, match="'absent'; import"):
        pond.run()


def test_other_messages_are_left_alone(pond):
    pond.client.send("raw", "for another program")
    assert (pond.sent(), pond.run()) == ([], 0)


def test_in_memory_a_connection_is_passed_over(pond):
    job = finishes.options(conn=object()).send()
    pond.run()
    assert job.result() == 1


def test_an_async_test_runs_jobs_in_its_own_loop(pond):
    async def test():
        job = await flaky.send_async(failures=1)
        assert await pond.run_async() == 3
        return await job.result_async()

    assert asyncio.run(test()) == 2


def test_a_developers_variables_do_not_reach_the_server(monkeypatch, tmp_path):
    monkeypatch.setenv("MILLPOND_DATA", str(tmp_path / "real"))
    with millpond.Pond() as pond:
        remind.send("x")
        assert len(pond.sent()) == 1
    assert not (tmp_path / "real").exists()
