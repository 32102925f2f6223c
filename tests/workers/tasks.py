"""The scenarios' job as a task of the Python package, once plain and once async."""

import asyncio
import select

import millpond

from tests.workers.job import connect, obey

plain = millpond.App()
awaiting = millpond.App()


@plain.task(name="scenario", queue="scenarios")
def scenario(port: int, name: str) -> None:
    with connect(port, name) as harness:
        # The task never asks whether it is canceled, so the worker has to interrupt it.
        while not select.select([harness], [], [], 0.02)[0]:
            pass
        obey(harness.recv(1))


@awaiting.task(name="scenario", queue="scenarios")
async def scenario_async(port: int, name: str) -> None:
    with connect(port, name) as harness:
        harness.setblocking(False)
        obey(await asyncio.get_running_loop().sock_recv(harness, 1))
