"""millpond's own tasks, in a Django project."""

import asyncio

import django
from asgiref.sync import sync_to_async
from django.db import connection

import millpond

django.setup()
app = millpond.App()


@app.task(queue="native", max_attempts=2, backoff=(0, 0))
def backend_pid() -> int:
    with connection.cursor() as cursor:
        cursor.execute("select pg_backend_pid()")
        return cursor.fetchone()[0]


@app.task(queue="native", max_attempts=2, backoff=(0, 0))
async def backend_pid_async() -> int:
    return await sync_to_async(backend_pid.function)()


_started = []


@app.task(queue="native", max_attempts=1)
async def keeps_its_connection() -> int:
    """Returns its connection's process, which has to stay the same while another job starts."""
    first = await backend_pid_async()
    _started.append(None)
    while len(_started) < 2:
        await asyncio.sleep(0.01)
    assert await backend_pid_async() == first
    return first
