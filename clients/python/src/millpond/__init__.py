"""Typed tasks, a worker and a client for the millpond job queue.

app = millpond.App()

@app.task(queue="reports", max_attempts=5, timeout="10m")
def report(order: int) -> str: ...

report.send(order=42).result(timeout=60)

`python -m millpond work MODULE:app` runs the jobs.
"""

from ._app import App
from ._batches import Batch, Bundle
from ._client import AsyncClient, Client
from ._errors import (
    Canceled,
    Dead,
    DiskFull,
    Error,
    Forbidden,
    InUse,
    InvalidRequest,
    JobCanceled,
    JobFailed,
    LeaseLost,
    NotFound,
    QueueFull,
    ResultTimeout,
    Retry,
    SchemaMismatch,
    Snooze,
    TooLarge,
    Unauthorized,
    Unavailable,
    WrongDatabase,
)
from ._job import Job
from ._options import JobOptions, NewMessage, TaskOptions
from ._pond import Pond, SentJob
from ._reader import AsyncReader, Reader
from ._replies import Attempt, Event, Member, Message, Sent
from ._running import RunningJob, current_job
from ._schedules import Schedule
from ._task import Task
from ._times import Duration

__all__ = [
    "App",
    "AsyncClient",
    "AsyncReader",
    "Attempt",
    "Batch",
    "Bundle",
    "Canceled",
    "Client",
    "Dead",
    "DiskFull",
    "Duration",
    "Error",
    "Event",
    "Forbidden",
    "InUse",
    "InvalidRequest",
    "Job",
    "JobCanceled",
    "JobFailed",
    "JobOptions",
    "LeaseLost",
    "Member",
    "Message",
    "NewMessage",
    "NotFound",
    "Pond",
    "QueueFull",
    "Reader",
    "ResultTimeout",
    "Retry",
    "RunningJob",
    "Schedule",
    "SchemaMismatch",
    "Sent",
    "SentJob",
    "Snooze",
    "Task",
    "TaskOptions",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "WrongDatabase",
    "current_job",
]

# Tracebacks and Django's `TaskError` name a class by its module, which should be the public one.
for _name in __all__:
    if isinstance(_class := globals()[_name], type) and issubclass(_class, BaseException):
        _class.__module__ = __name__
