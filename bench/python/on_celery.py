"""The benchmark's tasks on Celery. Only the task whose result is waited for stores one."""

import os

import celery
import redis

URL = os.environ["REDIS_URL"]
app = celery.Celery("bench", broker=URL)
app_with_results = celery.Celery("bench", broker=URL, backend=URL, set_as_current=False)
_redis = redis.Redis.from_url(URL)


def _empty(text: str) -> None:
    pass


def _length(text: str) -> int:
    return len(text)


empty = app.task(_empty, name="empty")
length = app_with_results.task(_length, name="length")


def unfinished() -> int:
    return sum(_redis.pipeline().llen("celery").hlen("unacked").execute())
