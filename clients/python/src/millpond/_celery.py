"""What to write in place of Celery's names, for the errors that those cause here."""

OPTIONS = {
    "acks_late": "nothing, since a job is always acked after it has run",
    "autoretry_for": "nothing, since every exception is retried; raise millpond.Dead to give up",
    "bind": "millpond.current_job() in the task",
    "countdown": "delay",
    "eta": "deliver_at",
    "expires": "ttl",
    "ignore_result": "a task that returns None",
    "max_retries": "max_attempts, which also counts the first attempt",
    "rate_limit": "the queue's rate, with app.client.set_queue",
    "retry_backoff": "backoff",
    "soft_time_limit": "timeout",
    "task_id": "id",
    "time_limit": "timeout",
}

_ATTRIBUTES = {
    "Task": {
        "apply_async": "options(…).send(…)",
        "delay": "send(…)",
        "retry": "raise millpond.Retry(delay)",
        "s": "a bundle, and options(after=…)",
        "si": "a bundle, and options(after=…)",
    },
    "Job": {
        "get": "result()",
        "ready": "status().state",
        "revoke": "cancel()",
        "state": "status().state",
    },
}


def no_attribute(owner: str, name: str) -> AttributeError:
    instead = _ATTRIBUTES[owner].get(name)
    return AttributeError(f"a {owner} has no `{name}`" + (f"; use {instead}" if instead else ""))
