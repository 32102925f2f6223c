"""Closes Django's broken and old database connections around a task, as Django does for a request.

A thread would otherwise keep a connection that the database has dropped, and fail every later job.
"""

import sys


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


async def close_old_async() -> None:
    """Does so on the thread where Django runs an async task's queries."""
    from asgiref.sync import sync_to_async

    await sync_to_async(close_old)()
