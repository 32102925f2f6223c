"""An application's tasks, and the server that keeps their jobs."""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Protocol, TypeVar, overload

from ._attempts import Handler, Hook
from ._batches import Batch, Bundle
from ._client import AsyncClient, Client
from ._options import TaskOptions
from ._running import RunningJob
from ._schedules import Schedule
from ._task import Task
from ._times import Duration

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")
H = TypeVar("H", bound=Callable[[RunningJob], Iterator[object]])


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


class App:
    """A set of tasks. Making one connects to nothing.

    `url`, `token` and `ca_cert` default to MILLPOND_URL (or http://localhost:1337), MILLPOND_TOKEN
    and MILLPOND_CA_CERT. While the server is away, a call keeps trying for `retry_for`.
    """

    # Every app, oldest first, so that a test can find the task of any job.
    _all: ClassVar[weakref.WeakKeyDictionary[App, None]] = weakref.WeakKeyDictionary()

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
        retry_for: Duration = 10,
    ) -> None:
        self.client = Client(url, token=token, ca_cert=ca_cert, retry_for=retry_for)
        """A client of the same server, for all that is not a task."""
        self.async_client = AsyncClient(url, token=token, ca_cert=ca_cert, retry_for=retry_for)
        self.tasks: dict[str, Task[..., Any, Any]] = {}
        self._server = self.client._server
        self._schedules: list[Schedule[...]] = []
        self._hooks: list[Hook] = []
        App._all[self] = None

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R, R]: ...
    @overload
    def task(
        self, /, *, name: str | None = None, queue: str = "default", **options: Unpack[TaskOptions]
    ) -> _Decorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        queue: str = "default",
        **options: Any,
    ) -> Any:
        """Declares a function as a task. Its options travel with each of its jobs.

        Jobs find their task by its `name`, which by default is that of the function.
        """

        if function is not None and not callable(function):
            raise TypeError(f"give a task's name by keyword, as in @app.task(name={function!r})")

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            named = name or function.__name__
            earlier = self.tasks.get(named)
            # A module that is reloaded declares its tasks again.
            if earlier and _place(earlier.function) != _place(function):
                raise ValueError(
                    f"{_place(function)} and {_place(earlier.function)} are both the task "
                    f"{named!r}; give one of them another `name`"
                )
            self.tasks[named] = Task(
                self._server, self._schedules, self._hooks, function, named, queue, options
            )
            return self.tasks[named]

        return declare(function) if function else declare

    def around_each_job(self, hook: H) -> H:
        """Declares a generator within which each job runs, as with `contextlib.contextmanager`."""
        is_generator = inspect.isgeneratorfunction(hook)
        if not is_generator:
            raise TypeError("a hook is a plain `def` with one `yield`, even around async tasks")
        self._hooks.append(contextlib.contextmanager(hook))
        return hook

    def batch(self, *, conn: object = None) -> Batch:
        """Returns a context that sends all the jobs of its block in one request, or on `conn`."""
        return Batch(self._server, conn)

    def bundle(self, name: str | None = None, *, conn: object = None) -> Bundle:
        """Returns a bundle: a new one, or the one of that name. Use it as a `batch` to add members."""
        return Bundle(self._server, name, conn)

    def _handler(self, task: str) -> Handler | None:
        return self.tasks.get(task)

    def _queues(self) -> list[str]:
        """Returns the queues that a worker serves, unless it is told otherwise."""
        scheduled = (schedule._request()["queue"] for schedule in self._schedules)
        return sorted({*(task.queue for task in self.tasks.values()), *scheduled})


def _place(function: Callable[..., object]) -> str:
    return f"{function.__module__}.{function.__qualname__}"
