"""Lets a call be written once, and run both blocking and under asyncio.

A call is a generator. It yields a `Step` wherever it has to wait, and is sent what that step gives.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")


class Step(Protocol):
    def run(self) -> Any: ...

    async def run_async(self) -> Any: ...


Steps = Generator[Step, Any, T]


@dataclass
class Sleep:
    seconds: float

    def run(self) -> None:
        time.sleep(self.seconds)

    async def run_async(self) -> None:
        await asyncio.sleep(self.seconds)


def run(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                answer = step.run()
            except Exception as error:  # noqa: BLE001 - it is raised again in the call
                step = steps.throw(error)
            else:
                step = steps.send(answer)
    except StopIteration as end:
        value: T = end.value
        return value


async def run_async(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                answer = await step.run_async()
            except Exception as error:  # noqa: BLE001 - it is raised again in the call
                step = steps.throw(error)
            else:
                step = steps.send(answer)
    except StopIteration as end:
        value: T = end.value
        return value


class Blocks:
    """Marks a class whose operations return their values."""


class Awaits:
    """Marks a class whose operations return coroutines."""


class operation(Generic[P, T]):
    """Turns a generator of steps into a plain or an async method, to suit its class's mark."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @functools.wraps(steps)
        def blocking(client: object, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return run(steps(client, *args, **kwargs))

        @functools.wraps(steps)
        async def awaiting(client: object, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await run_async(steps(client, *args, **kwargs))

        self._blocking, self._awaiting = blocking, awaiting

    @overload
    def __get__(self, client: Blocks, owner: type) -> Callable[P, T]: ...

    @overload
    def __get__(self, client: Awaits, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...

    def __get__(self, client: object, owner: type) -> object:
        method = self._awaiting if issubclass(owner, Awaits) else self._blocking
        return method.__get__(client, owner)
