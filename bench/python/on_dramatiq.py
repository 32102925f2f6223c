"""The benchmark's task on Dramatiq, with default settings."""

import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker

broker = RedisBroker(url=os.environ["REDIS_URL"])
dramatiq.set_broker(broker)


def _empty(text: str) -> None:
    pass


empty = dramatiq.actor(_empty)


def unfinished() -> int:
    return int(broker.client.hlen("dramatiq:default.msgs"))
