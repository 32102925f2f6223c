"""Declaring tasks, and sending their jobs."""

import asyncio
import functools
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import millpond

app = millpond.App()


@dataclass
class Part:
    square: int


@app.task(queue="parts", max_attempts=3, timeout="10m", backoff=(2, "1m"), headers={"a": "1"})
def square(number: int) -> Part:
    if number < 0:
        raise millpond.Dead("negative")
    return Part(number * number)


@app.task
async def total() -> int:
    return sum(part.square for part in await millpond.current_job().bundle_results_async(Part))


@app.task
def split(count: int) -> Part:
    for number in range(count):
        square.options(bundle=millpond.current_job().bundle).send(number)
    return Part(0)


def test_options_travel_with_the_job(pond):
    at = datetime.now(timezone.utc).replace(microsecond=0) + timedelta(hours=1)
    options = {"key": "acme", "priority": 7, "lease": timedelta(minutes=1), "ttl": "1d 2h"}
    job = square.options(id="x", deliver_at=at, headers={"b": "2"}, **options).send(3)
    stored = job.status()
    assert (stored.queue, stored.id, stored.key, stored.priority) == ("parts", "x", "acme", 7)
    assert (stored.deliver_at, stored.raw["lease"], stored.raw["max_attempts"]) == (at, "1m", 3)
    assert stored.headers == {"task": "square", "a": "1", "b": "2"}
    assert square.options(id="x").send(4).duplicate and not job.duplicate
    assert square.send(5).status().key is None, "`options` leaves the task as it was"

    [received] = pond.client.receive("parts")
    assert received.raw["timeout"] == "10m"
    pond.client.nack(received)
    wait = pond.client.message("parts", received.id).deliver_at - datetime.now(timezone.utc)
    assert wait > timedelta(seconds=1.5), "the queue's own backoff would be less"


@pytest.mark.parametrize(
    "options, error",
    [
        ({"countdown": 5}, "use delay"),
        ({"bind": True}, "use millpond.current_job"),
        ({"after": 7}, "7 is not a bundle"),
        ({"max_atempts": 5}, "use max_attempts"),
        ({"delay": "soon"}, "`delay` is 'soon', which is not a duration"),
        ({"delay": -1}, "not a duration"),
        ({"deliver_at": datetime(2030, 1, 1)}, "with a time zone"),
        ({"backoff": "1s"}, "the first and longest wait"),
        ({"key": 7}, "give a value of type str"),
    ],
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        square.options(**options)


def test_a_task_needs_a_name_of_its_own_and_named_arguments():
    with pytest.raises(ValueError, match="both the task 'square'"):
        app.task(name="square")(lambda: None)
    with pytest.raises(TypeError, match="only by position"):
        app.task(lambda *numbers: None)


def test_celerys_habits_get_advice(pond):
    for slip, advice in [
        (lambda: square.delay(1), "use send"),
        (lambda: square.send(1).get(), "use result"),
        (lambda: square.send(1).result(), r"call `pond.run\(\)` first"),
        (lambda: square.schedule(30), "give a cron expression"),
        (lambda: app.around_each_job(total.function), "a plain `def` with one `yield`"),
        (lambda: app.task("named"), "by keyword"),
        (lambda: pond.sent(square.function), "is not a task"),
    ]:
        with pytest.raises((AttributeError, RuntimeError, TypeError), match=advice):
            slip()


def test_a_task_cannot_wait_for_another_for_ever(pond):
    @app.task
    def waits() -> None:
        square.send(1).result()

    waits.options(max_attempts=1).send()
    with pytest.raises(millpond.JobFailed, match="can fill all of a worker's slots"):
        pond.run()


def test_a_hook_is_around_each_job(pond):
    hooked, seen = millpond.App(), []

    @hooked.around_each_job
    def note(job):
        try:
            yield
        except ZeroDivisionError:
            seen.append(f"{job.task} failed")
            return
        seen.append(f"{job.task} ended")

    @hooked.task
    def plain() -> None: ...

    @hooked.task(max_attempts=1)
    async def divide() -> float:
        return 1 / 0

    plain.send()
    failing = divide.send()
    pond.run(allow_dead=True)
    assert failing.status().state == "dead", "the hook has swallowed the error, to no effect"
    assert seen == ["plain ended", "divide failed"]


def test_a_result_is_waited_for(pond):
    job, dead = square.send(3), square.send(-1)
    with pytest.raises(millpond.ResultTimeout, match="still ready: .*worker"):
        job.result("10ms")
    pond.run(allow_dead=True)
    assert square.job(job.id).result() == asyncio.run(job.result_async()) == square(3) == Part(9)
    with pytest.raises(millpond.JobFailed, match="negative"):
        dead.result()
    with pytest.raises(millpond.NotFound, match="not one of task `total`"):
        total.options(queue="parts").job(job.id).status()


def test_only_the_latest_of_replaced_jobs_runs(pond):
    latest = square.options(key="doc", replace=True, delay="1m", max_delay="1h")
    first, second = latest.send(1), latest.send(2)
    assert pond.run() == 1
    with pytest.raises(millpond.JobCanceled, match=f"replaced by {second.id}"):
        first.result()


@pytest.mark.parametrize("count", [0, 4])
def test_a_follower_gets_its_bundles_results(pond, count):
    with app.bundle() as parts:
        for number in range(count):
            square.send(number)
        assert pond.sent() == []
    with app.bundle("named") as more:
        for _ in range(count // 4):
            split.send(3)
    job = total.options(after=[parts, more]).send()
    pond.run()
    assert job.result() == (14 + 5 if count else 0)
    assert parts.results(Part) == [Part(number * number) for number in range(count)]
    assert parts.counts()["done"] == count


def test_a_named_bundle_with_members_from_elsewhere_is_waited_for(pond):
    square.options(bundle="shared").send(2)
    with app.bundle("shared") as bundle:
        pass
    assert total.options(after=bundle).send().status().raw["after"] == ["shared"]


def test_a_block_that_raises_sends_nothing(pond):
    with pytest.raises(KeyError), app.batch():
        job = square.send(1)
        raise KeyError
    assert pond.sent() == []
    with pytest.raises(RuntimeError, match="has not been sent"):
        job.result()


def test_a_block_within_another_is_sent_with_that_one(pond):
    def send_three():
        square.options(key="k").send(1)
        with app.bundle() as inner:
            square.options(key="k").send(2)
        return total.options(after=inner).send()

    with pytest.raises(KeyError), app.batch():
        send_three()
        raise KeyError
    assert pond.sent() == []
    with app.batch():
        job = send_three()
    assert [it.arguments for it in pond.sent(square)] == [{"number": 1}, {"number": 2}]
    pond.run()
    assert job.result() == 4


def test_no_job_is_lost_if_a_block_ends_while_one_within_it_is_sending(pond):
    @app.task
    def heavy(text: str) -> None: ...

    async def send_within(started):
        async with app.batch():
            for _ in range(7):
                await heavy.send_async("x" * 900_000)
            started.set()

    async def send():
        started = asyncio.Event()
        async with app.batch():
            for _ in range(7):
                await heavy.send_async("x" * 900_000)
            within = asyncio.create_task(send_within(started))
            await started.wait()
        await within

    asyncio.run(send())
    assert pond.client.queue("default")["counts"]["ready"] == 14


def test_a_bundle_can_be_larger_than_a_request_and_have_batches_within(pond):
    async def send():
        async with app.bundle() as parts, app.batch():
            for number in range(10_050):
                await square.send_async(number)
            later = asyncio.create_task(send_later())
        await later
        return await parts.counts_async()

    async def send_later():
        await asyncio.sleep(0.2)
        await total.send_async()

    assert asyncio.run(send())["waiting"] == 10_050
    assert pond.client.queue("default")["counts"]["ready"] == 1


def test_an_async_function_behind_a_plain_decorator_is_run(pond):
    def plainly(function):
        return functools.wraps(function)(lambda **arguments: function(**arguments))

    @app.task
    @plainly
    async def hidden(number: int) -> int:
        return number

    job = hidden.send(4)
    pond.run()
    assert job.result() == 4


def test_a_tasks_span_is_a_child_of_its_senders(pond):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    with trace.get_tracer("test").start_as_current_span("request") as request:
        square.send(-1)
    pond.run(allow_dead=True)
    span = exporter.get_finished_spans()[-1]
    assert (span.name, span.parent.span_id) == ("square", request.get_span_context().span_id)
    assert span.status.status_code == trace.StatusCode.ERROR
