"""Closes Django's broken and old database connections around a task, as Django does for a request.

A thread would otherwise keep a connection that the database has dropped, and fail every later job.
"""

import contextlib
import sys
from collections.abc import AsyncIterator


def are_in_use() -> bool:
    return (
        hasattr(sys.modules.get("django.db"), "connections")
        and sys.modules["django.conf"].settings.configured
    )


def close_old() -> None:
    for connection in sys.modules["django.db"].connections.all(initialized_only=True):
        # In a test, a task runs within the test's own transaction.
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


@contextlib.asynccontextmanager
async def of_its_own() -> AsyncIterator[None]:
    """Gives an async task's queries a thread and connections of their own, and closes those."""
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    async with ThreadSensitiveContext():
        try:
            yield
        finally:
            await sync_to_async(sys.modules["django.db"].connections.close_all)()
