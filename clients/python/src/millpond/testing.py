"""A pytest fixture, `pond`, which gives a test a real server of its own.

pytest finds it once millpond is installed. It needs the `millpond` program on the path, or in
MILLPOND_BINARY.
"""

from collections.abc import Iterator

import pytest

from ._pond import Pond


@pytest.fixture
def millpond_postgres() -> str | None:
    """Override this with the URL of an empty database, to test jobs that commit with your data."""
    return None


@pytest.fixture
def pond(millpond_postgres: str | None) -> Iterator[Pond]:
    """A server in memory, to which every `App` and `Client` goes during the test."""
    with Pond(millpond_postgres) as running:
        yield running
