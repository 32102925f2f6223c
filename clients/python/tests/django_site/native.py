"""millpond's own tasks, in a Django project."""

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
