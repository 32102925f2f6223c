"""Gathers the jobs that are sent within a `with` block, and stores them together."""

from __future__ import annotations

import uuid
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, overload

from . import _lookups, _sending
from ._errors import NotFound
from ._job import Job
from ._options import Wire
from ._replies import BundleCounts
from ._server import Server
from ._steps import Steps, run, run_async

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

# A request takes 10,000 messages and 64 MiB, and a character can take four bytes.
_MOST_JOBS = 10_000
_MOST_CHARACTERS = 8 << 20

_innermost: ContextVar[Batch | None] = ContextVar("millpond batch", default=None)


def send(server: Server, job: Job[Any], message: Wire, conn: object) -> Steps[None]:
    """Stores a task's job, or leaves that to the batch within whose block it is sent."""
    batch = _innermost.get()
    if batch and batch._takes(server):
        yield from batch._add(job, message, conn)
    else:
        [job._sent] = yield from _sending.send(server, [message], conn)


class Batch:
    """Sends the jobs of a `with` or `async with` block at its end, or none if it raises.

    A block with over 10,000 jobs, or 8 MiB of arguments, sends them in parts as it goes. A block
    within another leaves the sending to that one, unless it has another `conn`.
    """

    def __init__(self, server: Server, conn: object) -> None:
        self._server = server
        self._conn = conn
        self._is_open = False
        self._outer: Batch | None = None
        self._bundle: Bundle | None = None
        self._gathered: list[tuple[Job[Any], Wire]] = []
        self._characters = 0

    def __enter__(self) -> Self:
        self._outer = _innermost.get()
        if outer := self._open_outer():
            # A function's own batch still adds to its caller's bundle, and any block to its transaction.
            self._bundle = self._bundle or outer._bundle
            self._conn = outer._conn if self._conn is None else self._conn
        self._is_open = True
        _innermost.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        run(self._close(has_failed=kind is not None))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await run_async(self._close(has_failed=kind is not None))

    def _add(self, job: Job[Any], message: Wire, conn: object) -> Steps[None]:
        if self._bundle and message.setdefault("bundle", self._bundle.name) == self._bundle.name:
            self._bundle._has_members = True
        if conn is not None and conn is not self._conn:
            [job._sent] = yield from _sending.send(self._server, [message], conn)
            return
        yield from self._gather([(job, message)])

    def _open_outer(self) -> Batch | None:
        return self._outer if self._outer and self._outer._takes(self._server) else None

    def _takes(self, server: Server) -> bool:
        return self._is_open and self._server.actual.login == server.actual.login

    def _gather(self, jobs: list[tuple[Job[Any], Wire]]) -> Steps[None]:
        # The jobs are added before any wait, since another asyncio task may end the block meanwhile.
        self._gathered += jobs
        self._characters += sum(len(message["body"]) for _, message in jobs)
        if len(self._gathered) > _MOST_JOBS or self._characters > _MOST_CHARACTERS:
            yield from self._flush()

    def _has_gathered(self, bundle: str) -> bool:
        """Returns whether this block, or one around it, has an unsent member of that bundle."""
        is_here = any(message.get("bundle") == bundle for _, message in self._gathered)
        return is_here or (self._outer is not None and self._outer._has_gathered(bundle))

    def _flush(self) -> Steps[None]:
        gathered, self._gathered, self._characters = self._gathered, [], 0
        outer = self._open_outer()
        if outer and outer._conn is self._conn:
            # The outer block sends all of its jobs or none, and in their order.
            yield from outer._gather(gathered)
            return
        for start in range(0, len(gathered), _MOST_JOBS):
            jobs, messages = zip(*gathered[start : start + _MOST_JOBS], strict=True)
            all_sent = yield from _sending.send(self._server, list(messages), self._conn)
            for job, sent in zip(jobs, all_sent, strict=True):
                job._sent = sent

    def _close(self, has_failed: bool) -> Steps[None]:
        # An asyncio task that was started in the block keeps seeing the batch, so it is marked too.
        self._is_open = False
        _innermost.set(self._outer)
        if has_failed:
            self._gathered.clear()
        yield from self._flush()


class Bundle(Batch):
    """A named set of jobs, which another job can wait for with `after`.

    The jobs that are sent within its `with` block are its members, and are sent as a batch.
    """

    def __init__(self, server: Server, name: str | None, conn: object) -> None:
        super().__init__(server, conn)
        self.name = name or uuid.uuid4().hex
        self._is_new = name is None
        self._bundle = self
        self._has_members: bool | None = None

    def __repr__(self) -> str:
        return f"<Bundle {self.name}>"

    @property
    def is_empty(self) -> bool:
        """Whether its block has ended, and it has no member. A follower then waits for nothing."""
        return self._has_members is False

    def counts(self) -> BundleCounts:
        """Returns how many of its members are in each state."""
        return run(self._counts())

    async def counts_async(self) -> BundleCounts:
        return await run_async(self._counts())

    @overload
    def results(self) -> list[Any]: ...
    @overload
    def results(self, kind: type[T]) -> list[T]: ...
    def results(self, kind: Any = Any) -> list[Any]:
        """Returns the results of the members that are done by now, in the order of sending."""
        return run(self._results(kind))

    @overload
    async def results_async(self) -> list[Any]: ...
    @overload
    async def results_async(self, kind: type[T]) -> list[T]: ...
    async def results_async(self, kind: Any = Any) -> list[Any]:
        return await run_async(self._results(kind))

    def _results(self, kind: Any) -> Steps[list[Any]]:
        return _lookups.results(self._server, [] if self.is_empty else [self.name], kind)

    def _counts(self) -> Steps[BundleCounts]:
        if self.is_empty:
            return BundleCounts(waiting=0, leased=0, done=0, dead=0, canceled=0)
        return (yield from _lookups.bundle_counts(self._server, self.name))

    def _close(self, has_failed: bool) -> Steps[None]:
        yield from super()._close(has_failed)
        if self._has_members or has_failed or self._has_gathered(self.name):
            return
        # A bundle with a chosen name may have got its members elsewhere.
        is_elsewhere = not self._is_new and (yield from self._is_stored())
        self._has_members = None if is_elsewhere else False

    def _is_stored(self) -> Steps[bool]:
        try:
            yield from _lookups.bundle_counts(self._server, self.name)
        except NotFound:
            return False
        return True
