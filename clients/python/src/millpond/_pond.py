"""A server for one test, which shows what was sent, and runs jobs in the test's own process."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _attempts
from ._app import App
from ._attempts import Handler, Settlement
from ._client import Client
from ._errors import InUse, JobFailed, NotFound, UnknownTask
from ._replies import Message
from ._running import RunningJob
from ._server import Login, Server, path
from ._steps import run
from ._task import Task

if TYPE_CHECKING:
    from typing_extensions import Self

# A task can hold the test for as long as a debugger likes, and nothing extends its lease.
_LEASE = "1d"


@dataclass(frozen=True)
class SentJob:
    task: str
    arguments: dict[str, Any]
    message: Message
    """The job as it is now, with its options, `state`, `result` and `attempts`."""


class _StandIn(Server):
    def __init__(self, url: str, is_on_postgres: bool) -> None:
        super().__init__(url)
        self.login = Login(url, None, None)
        self.sent: dict[tuple[str, str], Server] = {}
        self._is_on_postgres = is_on_postgres

    def takes_connections(self) -> bool:
        return self._is_on_postgres

    def has_workers(self) -> bool:
        return False

    def note_sent(self, queue: str, id: str, meant_for: Server) -> None:
        self.sent[queue, id] = meant_for


class Pond:
    """A context in which every `App` and `Client` of this process goes to a new server.

    The server is in memory, where a job that is given a `conn` is sent at once; or else on the
    database `postgres`, where it commits with that connection.
    """

    def __init__(self, postgres: str | None = None) -> None:
        self._postgres = postgres
        self._has_finished_in_sql = False
        self._errors: dict[tuple[str, str], BaseException] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.url: str = stack.enter_context(_serve(self._postgres))
            self._server = _StandIn(self.url, self._postgres is not None)
            self.client = Client()
            stack.callback(self._server.close)
            stack.callback(setattr, Server, "stand_in", Server.stand_in)
            Server.stand_in = self._server
            self._clean_up = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._clean_up.close()

    def sent(self, task: object = None) -> list[SentJob]:
        """Returns the jobs that this process has sent, in order; or those of one task or task's name.

        A job whose transaction has not committed is left out.
        """
        # Django's tasks go by their `module_path`.
        wanted = task.name if isinstance(task, Task) else getattr(task, "module_path", task)
        if not isinstance(wanted, str | None):
            raise TypeError(f"{task!r} is not a task; give one that is declared, or its name")
        load = task._signature.load_arguments if isinstance(task, Task) else json.loads
        jobs = []
        for queue, id in list(self._server.sent):
            with contextlib.suppress(NotFound):
                message = self.client.message(queue, id)
                if (name := message.headers.get("task")) and wanted in (None, name):
                    jobs.append(SentJob(name, load(message.body), message))
        return jobs

    def run(self, *, allow_dead: bool = False, limit: int = 1000) -> int:
        """Runs jobs one by one in this thread until none is left, and returns how many attempts ran.

        When no job is ready, the one that is due next runs at once. So delays and backoff take no
        time. If a job ends up dead, this raises `JobFailed` from its last error, unless `allow_dead`.
        """
        if asyncio._get_running_loop():
            raise RuntimeError("in an async test, use `await pond.run_async()`")
        count = 0
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            try:
                for count, (job, handler) in enumerate(self._jobs(limit), 1):
                    try:
                        if handler.is_async:
                            settlement = loop.run_until_complete(_attempts.call_async(handler, job))
                        else:
                            settlement = contextvars.copy_context().run(
                                _attempts.call, handler, job
                            )
                    except Exception as error:  # noqa: BLE001 - it is raised if the job is dead
                        settlement = self._fail(job, error)
                    self._settle(job, settlement)
            finally:
                loop.run_until_complete(loop.shutdown_asyncgens())
        self._raise_for_dead_jobs(allow_dead)
        return count

    async def run_async(self, *, allow_dead: bool = False, limit: int = 1000) -> int:
        """Is `run` for an async test. Async tasks run in the test's loop, and plain ones in a thread."""
        count = 0
        for count, (job, handler) in enumerate(self._jobs(limit), 1):
            try:
                if handler.is_async:
                    settlement = await asyncio.create_task(_attempts.call_async(handler, job))
                else:
                    settlement = await asyncio.to_thread(_attempts.call, handler, job)
            except Exception as error:  # noqa: BLE001 - it is raised if the job is dead
                settlement = self._fail(job, error)
            self._settle(job, settlement)
        self._raise_for_dead_jobs(allow_dead)
        return count

    def report_progress(self, job: RunningJob, progress: str) -> None:
        self._report("extend", job, f',"lease":"{_LEASE}","progress":{progress}')

    def note_finishing(self, job: RunningJob) -> None:
        self._has_finished_in_sql |= self._postgres is not None and job.bundle is not None

    def _jobs(self, limit: int) -> Iterator[tuple[RunningJob, Handler]]:
        """Leases one job after another, for as long as any is ready or can be made ready."""
        for _ in range(limit + 1):
            queues = self._queues()
            delivery = self._receive(queues)
            while not delivery and (self._await_followers(queues) or self._hasten(queues)):
                delivery = self._receive(queues)
            # A job can have fallen due by itself between the last receive and the look at the times.
            delivery = delivery or self._receive(queues)
            if not delivery:
                return
            job = RunningJob(self._server, delivery, self)
            yield job, _handler(job, self._server.sent.get((job.queue, job.id)))
        raise RuntimeError(
            f"jobs are left after {limit} attempts, the last of `{job.task}`; see whether a task "
            "snoozes, fails or sends itself for ever, or raise `limit`"
        )

    def _queues(self) -> list[str]:
        """Returns the queues that a worker would serve, and those that tasks' jobs were sent to."""
        served = {queue for app in App._all for queue in app._queues()}
        return [
            queue["name"]
            for queue in self.client.queues()
            if not queue["paused"] and (queue["name"] in served or self._has_tasks(queue["name"]))
        ]

    def _has_tasks(self, queue: str) -> bool:
        return any("task" in it.headers for it in self.client.messages(queue, limit=1))

    def _receive(self, queues: list[str]) -> Mapping[str, Any] | None:
        for queue in queues:
            request = {"queues": [queue], "lease": _LEASE, "worker": "test"}
            for delivery in self.client.request("POST", "/api/receive", request)["messages"]:
                return dict(delivery)
        return None

    def _await_followers(self, queues: list[str]) -> bool:
        """Waits for the server to notice members that were finished in SQL. Returns if there were any."""
        if not self._has_finished_in_sql:
            return False
        self._has_finished_in_sql = False
        # The server looks each second. A follower that a dead member holds never moves.
        give_up_at = time.monotonic() + 5
        while time.monotonic() < give_up_at and any(map(self._has_free_follower, queues)):
            time.sleep(0.02)
        return True

    def _has_free_follower(self, queue: str) -> bool:
        scheduled = self.client.messages(queue, state="scheduled", limit=None)
        awaited = {tuple(it.raw["after"]) for it in scheduled if not it.deliver_at}
        return any(not any(map(self._is_unfinished, bundles)) for bundles in awaited)

    def _is_unfinished(self, bundle: str) -> bool:
        counts = self.client.bundle_counts(bundle)
        return counts["waiting"] + counts["leased"] > 0

    def _hasten(self, queues: list[str]) -> bool:
        """Makes the job that is due next ready now, and returns whether there was one."""
        # A queue lists its scheduled jobs by their times, and then its followers, which have none.
        firsts = (
            it for queue in queues for it in self.client.messages(queue, state="scheduled", limit=1)
        )
        due = [(it.deliver_at, it.queue, it.id) for it in firsts if it.deliver_at]
        if due:
            # The job may have fallen due by itself meanwhile.
            with contextlib.suppress(InUse):
                self.client.retry(*min(due)[1:])
        return bool(due)

    def _fail(self, job: RunningJob, error: Exception) -> Settlement:
        if isinstance(error, UnknownTask):
            raise _unknown(job) from error.__cause__
        self._errors[job.queue, job.id] = error
        return _attempts.fail(job, error)

    def _settle(self, job: RunningJob, settlement: Settlement) -> None:
        self._report(settlement.verb, job, settlement.fields)

    def _report(self, verb: str, job: RunningJob, fields: str) -> None:
        request = f'{{"receipts":["{job._delivery["receipt"]}"],"late":true{fields}}}'
        run(self._server.call("POST", path("queues", job.queue, verb), request.encode()))

    def _raise_for_dead_jobs(self, allow_dead: bool) -> None:
        errors, self._errors = self._errors, {}
        for (queue, id), error in () if allow_dead else errors.items():
            message = self.client.message(queue, id)
            if message.state == "dead":
                raise JobFailed(
                    f"a job of task `{message.headers['task']}` is dead after attempt "
                    f"{message.attempt}: {error!r}. If the test expects that, pass allow_dead=True"
                ) from error


def _handler(job: RunningJob, sender: Server | None) -> Handler:
    """Returns the job's task: that of the app that sent it, or else of the latest that has one."""
    apps = sorted(App._all, key=lambda app: (app._server is sender, job.task in app.tasks))
    for app in reversed(apps):
        if handler := app._handler(job.task):
            return handler
    raise _unknown(job)


def _unknown(job: RunningJob) -> LookupError:
    return LookupError(
        f"queue {job.queue!r} has a job of task {job.task!r}; import that task's module"
    )


@contextlib.contextmanager
def _serve(postgres: str | None) -> Iterator[str]:
    """Runs a server on a free port, and gives its URL."""
    binary = os.environ.get("MILLPOND_BINARY") or shutil.which("millpond")
    if not binary:
        raise FileNotFoundError(
            "a test needs the `millpond` program; put it on the path, or name it in MILLPOND_BINARY"
        )
    # A developer's own settings must not lead a test to real data.
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("MILLPOND_")
    }
    variables.update(MILLPOND_LOG_LEVEL="error", MILLPOND_DEFAULTS__KEEP_FINISHED="forever")
    variables.update({"MILLPOND_POSTGRES": postgres} if postgres else {"MILLPOND_MEMORY": "true"})
    command = [binary, "serve", "--http", "127.0.0.1:0", "--stomp", "off"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            assert server.stdout
            url = next(
                filter(None, (re.search(r"http://\S+:\d+", it) for it in server.stdout)), None
            )
            if not url:
                raise RuntimeError(f"{binary} did not start; its standard error says why")
            yield url[0]
        finally:
            server.kill()
