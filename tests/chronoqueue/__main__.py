"""Runs the tests of ChronoQueue's API over each transport and on each engine."""

import functools
import sys
import unittest

from tests.chronoqueue.access import Access  # noqa: F401 (for unittest)
from tests.chronoqueue.catalog import Catalog
from tests.chronoqueue.harness import ROUTES, Grpc, Rest, directory, postgres, start_server
from tests.chronoqueue.leases import Leases
from tests.chronoqueue.queues import Queues
from tests.chronoqueue.wire import FrozenDatabase, OverGrpc, OverRest  # noqa: F401 (for unittest)


@functools.cache
def storage(engine):
    """Returns the server's flags for an engine, whose storage all test classes share."""
    return engine()


class Suite(Queues, Leases, Catalog):
    """The tests that run for every pair of `transport` and `engine`, which subclasses set."""

    @classmethod
    def setUpClass(cls):
        cls.server = start_server(*storage(cls.engine))
        cls.succeeded = set()
        cls.addClassCleanup(cls.server.kill_if_running)
        cls.client = cls.transport(cls.server)

    @classmethod
    def tearDownClass(cls):
        cls.client.close()
        # In a full run, each of the API's 31 calls must have succeeded at least once.
        if not sys.argv[1:]:
            assert len(cls.succeeded) == 31, f"never succeeded: {set(ROUTES) - cls.succeeded}"


class GrpcEmbedded(Suite, OverGrpc, unittest.TestCase):
    transport = Grpc
    engine = directory


class GrpcPostgres(Suite, OverGrpc, unittest.TestCase):
    transport = Grpc
    engine = postgres


class RestEmbedded(Suite, OverRest, unittest.TestCase):
    transport = Rest
    engine = directory


class RestPostgres(Suite, OverRest, unittest.TestCase):
    transport = Rest
    engine = postgres


if __name__ == "__main__":
    unittest.main()
