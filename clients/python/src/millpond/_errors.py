"""The errors that millpond raises, and the exceptions with which a task ends its attempt."""

from ._times import Duration, seconds


class Error(Exception):
    """The base of millpond's errors. The text gives the cause and the fix."""


class InvalidRequest(Error, ValueError):
    """The server refused an argument. The same call will fail again."""


class SchemaMismatch(InvalidRequest):
    """A body does not match its queue's schema."""


class TooLarge(InvalidRequest):
    """A message, a batch or a count is past one of the server's limits."""


class Unauthorized(Error):
    """The login is missing or wrong. Set MILLPOND_TOKEN, or pass `token`."""


class Forbidden(Error):
    """The user's role or queues do not allow the call, or the server does not allow the queue."""


class NotFound(Error, LookupError):
    """There is no such queue, job, bundle, topic, group, schedule or schema."""


class InUse(Error):
    """The call does not suit the present state, as with retrying a job that is running."""


class LeaseLost(Error):
    """The job is no longer this worker's. Let the error roll your transaction back."""


class QueueFull(Error):
    """The queue has its `max_messages`. Send again when workers have caught up."""


class DiskFull(Error):
    """The server has no room. Send again when jobs have finished, or the disk has grown."""


class Unavailable(Error):
    """The server could not be reached or could not answer, even after several tries."""


class WrongDatabase(Error):
    """`conn` is not connected to the server's database, so no worker would see the job."""


class JobFailed(Error):
    """A job is dead, so it has no result. The text has its last error."""


class JobCanceled(JobFailed):
    """A job was canceled or replaced, so it has no result."""


class ResultTimeout(Error, TimeoutError):
    """A job has not ended in the time that you gave. It goes on, so you can wait again."""


BY_CODE: dict[str, type[Error]] = {
    "invalid_request": InvalidRequest,
    "idempotency_mismatch": InvalidRequest,
    "schema_mismatch": SchemaMismatch,
    "too_complex": SchemaMismatch,
    "too_large": TooLarge,
    "unauthorized": Unauthorized,
    "forbidden": Forbidden,
    "queue_not_allowed": Forbidden,
    "not_found": NotFound,
    "in_use": InUse,
    "lease_lost": LeaseLost,
    "queue_full": QueueFull,
    "disk_full": DiskFull,
    "overloaded": Unavailable,
    "storage": Unavailable,
    "too_slow": Unavailable,
    "unavailable": Unavailable,
}

BY_SQLSTATE: dict[str, type[Error]] = {
    "MP400": InvalidRequest,
    "MP403": Forbidden,
    "MP404": NotFound,
    "MP409": LeaseLost,
    "MP413": TooLarge,
    "MP423": InUse,
}


class Dead(Exception):
    """Raise this in a task to fail its job for good, because no retry would help."""


class Retry(Exception):
    """Raise this in a task to fail the attempt, and wait `delay` in place of the backoff."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.seconds = seconds("delay", delay)


class Snooze(Exception):
    """Raise this in a task to run its job again after `delay`. That uses up no attempt."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.seconds = seconds("delay", delay)


class Canceled(BaseException):
    """Raised in a plain task whose job is canceled, out of time, or no longer this worker's.

    As with `asyncio.CancelledError`, which an async task gets, `except Exception` lets it pass.
    """


class UnknownTask(Exception):
    """A job names a task that this worker's code does not have."""
