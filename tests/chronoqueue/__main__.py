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
        cls.server, cls.succeeded = start_server(*storage(cls.engine)), set()
        cls.addClassCleanup(cls.server.kill_if_running)
        cls.client = cls.transport(cls.server)

    @classmethod
    def tearDownClass(cls):
        cls.client.close()
        if not sys.argv[1:]:
            assert len(cls.succeeded) == 31, f"never succeeded: {set(ROUTES) - cls.succeeded}"


class GrpcEmbedded(Suite, OverGrpc, unittest.TestCase):
    transport, engine = Grpc, directory


class GrpcPostgres(Suite, OverGrpc, unittest.TestCase):
    transport, engine = Grpc, postgres


class RestEmbedded(Suite, OverRest, unittest.TestCase):
    transport, engine = Rest, directory


class RestPostgres(Suite, OverRest, unittest.TestCase):
    transport, engine = Rest, postgres


if __name__ == "__main__":
    unittest.main()
