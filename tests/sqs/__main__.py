"""Runs the tests of SQS's actions on each engine, over the protocol that the installed boto3 speaks.

boto3 1.28 speaks the Query protocol, and later ones JSON. `scripts/test-clients` runs this with both.
"""

import sys
import tempfile
import unittest

import boto3

from tests.servers import Postgres, Server
from tests.sqs.dead_letters import DeadLetters
from tests.sqs.fifo import Fifo
from tests.sqs.harness import client_of
from tests.sqs.messages import Messages
from tests.sqs.queues import Queues

SPEAKS_QUERY = boto3.__version__.startswith("1.28.")

# These choose their protocols themselves, so one run is enough.
if not SPEAKS_QUERY:
    from tests.sqs.access import Access  # noqa: F401 (for unittest)
    from tests.sqs.frameworks import Frameworks  # noqa: F401 (for unittest)


class Suite(Queues, Messages, Fifo, DeadLetters):
    """The tests that run on every engine, whose flags a subclass gives."""

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(Server(*cls.storage()))
        cls.sqs = client_of(cls.server)
        assert cls.sqs.meta.service_model.protocol == ("query" if SPEAKS_QUERY else "json")
        cls.succeeded = set()

        def note(http_response, model, **_):
            if http_response.status_code == 200:
                cls.succeeded.add(model.name)

        cls.sqs.meta.events.register("after-call", note)

    @classmethod
    def tearDownClass(cls):
        # In a full run, each action that boto3 knows must have succeeded at least once.
        if not sys.argv[1:]:
            assert not (
                missed := set(cls.sqs.meta.service_model.operation_names) - cls.succeeded
            ), missed


class OnADirectory(Suite, unittest.TestCase):
    @classmethod
    def storage(cls):
        return "--data", cls.enterClassContext(tempfile.TemporaryDirectory())


class OnPostgres(Suite, unittest.TestCase):
    @classmethod
    def storage(cls):
        return "--postgres", cls.enterClassContext(Postgres()).url


if __name__ == "__main__":
    unittest.main()
