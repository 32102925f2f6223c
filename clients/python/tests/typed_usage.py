"""Code for the type checkers alone. Under `--strict`, an `ignore` that hides nothing is an error too."""

from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from typing_extensions import assert_type

import millpond

app = millpond.App()


@dataclass
class Report:
    pdf: str


@app.task(queue="reports", max_attempts=5, timeout="10m")
def report(order: int) -> Report:
    return Report(f"{order}.pdf")


@app.task
async def fetch(url: str) -> bytes:
    return url.encode()


async def right() -> None:
    assert_type(report.send(order=42).result(timeout=60), Report)
    assert_type(report.options(key="acme", delay="5s").send(42), millpond.Job[Report])
    assert_type(await (await fetch.send_async("a")).result_async(), bytes)
    assert_type(report(42), Report)
    await assert_type(fetch("a"), Coroutine[Any, Any, bytes])
    with app.bundle() as parts:
        assert_type(parts.results(Report), list[Report])
    report.options(after=parts).schedule("@daily").with_arguments(order=1)
    assert_type(app.client.send("q", "x", delay=5), millpond.Sent)
    assert_type(await app.async_client.receive("q"), list[millpond.Message])


async def wrong() -> None:
    report.send(order="42")  # type: ignore[arg-type]
    report.send(ordre=42)  # type: ignore[call-arg]
    report.send()  # type: ignore[call-arg]
    report.options(key="acme").send("42")  # type: ignore[arg-type]
    report.options(countdown=5)  # type: ignore[call-arg]
    report.schedule("@daily").with_arguments("42")  # type: ignore[arg-type]
    await fetch.send_async(url=1)  # type: ignore[arg-type]
    app.client.send("q", "x", priority="high")  # type: ignore[arg-type]
    await app.client.queues()  # type: ignore[misc]
