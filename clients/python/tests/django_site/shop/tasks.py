import json

from django.db import connection, transaction

import millpond
from millpond.django._framework import tasks


@tasks.task(queue_name="mail")
def add(a, b=0):
    return a + b


@tasks.task
async def greet(name):
    return f"hello {name}"


@tasks.task(takes_context=True)
def fail(context, times):
    if context.attempt <= times:
        json.loads("")
    return [context.attempt, context.task_result.id]


@tasks.task(max_attempts=1)
def fail_at_once():
    raise ValueError("no")


@tasks.task(timeout=0.5, max_attempts=1)
def hang():
    millpond.current_job().sleep(600)


@tasks.task
def finish():
    with transaction.atomic():
        millpond.current_job().finish(connection, "finished")
