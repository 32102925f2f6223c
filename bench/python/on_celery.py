"""The benchmark's tasks on Celery. Only the task whose result is waited for stores one."""

import os

import celery
import redis

URL = os.environ["REDIS_URL"]
app = celery.Celery("bench", broker=URL)
app_with_results = celery.Celery("bench", broker=URL, backend=URL, set_as_current=False)
_redis = redis.Redis.from_url(URL)


@app.task(name="empty")
def empty(text: str) -> None:
    pass


@app_with_results.task(name="length")
def length(text: str) -> int:
    return len(text)


def unfinished() -> int:
    return _redis.llen("celery") + _redis.hlen("unacked")
