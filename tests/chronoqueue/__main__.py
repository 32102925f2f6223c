"""ChronoQueue's API on the binary: every test, over each transport, on each engine."""

import functools
import sys
import unittest

from tests.chronoqueue.access import Access  # noqa: F401 (unittest finds it here)
from tests.chronoqueue.catalog import Catalog
from tests.chronoqueue.harness import ROUTES, Grpc, Rest, directory, postgres, start_server
from tests.chronoqueue.leases import Leases
from tests.chronoqueue.queues import Queues
from tests.chronoqueue.wire import FrozenDatabase, OverGrpc, OverRest  # noqa: F401 (likewise)


@functools.cache
def storage(engine):
    return engine()


class Suite(Queues, Leases, Catalog):
    @classmethod
    def setUpClass(cls):
        cls.server = start_server(*storage(cls.engine))
        cls.succeeded = set()
        cls.addClassCleanup(cls.server.kill_if_running)
        cls.client = cls.transport(cls.server)

    @classmethod
    def tearDownClass(cls):
        cls.client.close()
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
