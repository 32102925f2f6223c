"""The blocking and the asyncio client. Their calls are written once, in the `_calls` modules."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._calls.catalog import CatalogCalls
from ._calls.queues import QueueCalls
from ._calls.topics import TopicCalls
from ._reader import AsyncReader, Reader
from ._steps import Awaits, Blocks
from ._times import Duration

if TYPE_CHECKING:
    from typing_extensions import Self


class Client(QueueCalls, TopicCalls, CatalogCalls, Blocks):
    """Calls a server. One client can be shared by all threads, and goes on working after a fork.

    `url`, `token` and `ca_cert` default to MILLPOND_URL (or http://localhost:1337), MILLPOND_TOKEN
    and MILLPOND_CA_CERT. While the server is away, a call keeps trying for `retry_for`.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the idle connections. A later call opens a new one."""
        self._server.close()

    def reader(
        self,
        topic: str,
        group: str,
        *,
        batch: int = 100,
        lease: Duration = 60,
        until_end: bool = False,
    ) -> Reader:
        """Returns a reader of a topic's events for a group. Use it in a `with` block."""
        return Reader(self._server, topic, group, batch, lease, until_end)


class AsyncClient(QueueCalls, TopicCalls, CatalogCalls, Awaits):
    """A `Client` whose calls are awaited.

    It works in any number of event loops, and its connections are closed with their loop.
    """

    def reader(
        self,
        topic: str,
        group: str,
        *,
        batch: int = 100,
        lease: Duration = 60,
        until_end: bool = False,
    ) -> AsyncReader:
        """Returns a reader of a topic's events for a group. Use it in an `async with` block."""
        return AsyncReader(self._server, topic, group, batch, lease, until_end)
