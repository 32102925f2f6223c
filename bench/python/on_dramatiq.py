"""The benchmark's task on Dramatiq, with default settings."""

import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker

broker = RedisBroker(url=os.environ["REDIS_URL"])  # type: ignore[no-untyped-call]
dramatiq.set_broker(broker)


@dramatiq.actor
def empty(text: str) -> None:
    pass


def unfinished() -> int:
    return int(broker.client.hlen("dramatiq:default.msgs"))
