"""The worker: one *supervisor* process, and the *runner* processes that it starts.

The supervisor runs no task and never imports the app. So it keeps the leases while a task holds the
interpreter lock, and it outlives a task that crashes.

A runner starts its jobs in order, so many at a time. It reports that a job has ended before it
starts the next, so the supervisor can tell from those reports alone which jobs are running. A job
that is handed over before there is a slot for it has a time to start by. After that the runner
will not start it, so the supervisor can give it back even if the runner is stuck.

The two exchange JSON arrays over a socket, one to a line:

| to the runner | |
|---|---|
| `["load", target, sys.path, log level, concurrency]` | import the app |
| `["run", [[number, time to start by, delivery], …]]` | add these jobs to the line |
| `["hold"]` | start no more jobs that have a time to start by |
| `["cancel", number, why]` | tell the job's task to stop |
| `["interrupt", number]` | raise `Canceled` in the task's thread, unless it has noticed |
| `["quit"]` | exit, since no job is running |

| to the supervisor | |
|---|---|
| `["ready", description]` | the app is loaded: its login, queues and schedules |
| `["ended", number, verb, fields]` | the job's `Settlement` |
| `["progress", number, JSON]` | |
| `["finishing", number]` | the task is acking the job in its own transaction |
| `["alive", number]` | the answer to an interrupt, which shows that the runner is not stuck |
| `["interrupted"]` | an exception has been raised in a thread, so the process is to be replaced |
"""

import json
import logging

_encoder = json.JSONEncoder(separators=(",", ":"))


def line(*message: object) -> bytes:
    return _encoder.encode(message).encode() + b"\n"


def set_up_logging(level: str) -> None:
    """Logs to standard error, unless the program has set up logging itself."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", level=level)
    logging.getLogger("millpond").setLevel(level)
