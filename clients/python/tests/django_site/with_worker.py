"""The tests that need `manage.py millpond_work` to be running."""

import json
from datetime import timedelta

import pytest
from django.db import transaction
from django.utils import timezone
from shop import tasks
from tests.servers import eventually

import millpond
from millpond.django._framework import exceptions


@pytest.fixture(autouse=True)
def database(django_db_blocker):
    with django_db_blocker.unblock():
        yield


def finished(result):
    eventually(lambda: result.refresh() or result.is_finished)
    return result


def test_a_task_runs_and_its_result_is_read_back():
    result = finished(tasks.add.using(priority=-5).enqueue(1, b=2))
    assert (result.status, result.return_value, result.attempts) == ("SUCCESSFUL", 3, 1)
    assert result.enqueued_at <= result.started_at <= result.finished_at
    again = tasks.add.get_result(result.id)
    assert (again.args, again.kwargs, again.task) == ([1], {"b": 2}, result.task)
    assert finished(tasks.greet.enqueue("ada")).return_value == "hello ada"
    assert finished(tasks.finish.enqueue()).return_value == "finished"


def test_a_task_is_enqueued_with_its_transaction():
    with pytest.raises(KeyError), transaction.atomic():
        undone = tasks.add.enqueue(1)
        direct = tasks.add.using(backend="direct").enqueue(2)
        raise KeyError
    assert finished(direct).return_value == 2
    for id in undone.id, "", "x" * 300:
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            tasks.add.get_result(id)


def test_errors_and_attempts_are_djangos():
    retried = finished(tasks.fail.enqueue(times=1))
    assert (retried.return_value, retried.attempts) == ([2, retried.id], 2)
    failed = finished(tasks.fail.enqueue(times=2))
    assert (failed.status, len(failed.errors)) == ("FAILED", 2)
    assert failed.errors[0].exception_class is json.JSONDecodeError
    assert [it.exception_class for it in finished(tasks.fail_at_once.enqueue()).errors] == [
        ValueError
    ]
    assert finished(tasks.hang.enqueue()).errors[0].exception_class is millpond.JobFailed


def test_a_deferred_task_waits():
    at = timezone.now() + timedelta(hours=1)
    result = tasks.add.get_result(tasks.add.using(run_after=at).enqueue(1).id)
    assert (result.status, result.attempts, result.task.run_after) == ("READY", 0, at)
    assert millpond.Client().message("mail", result.id).state == "scheduled"


def test_a_job_cannot_run_what_is_not_a_task():
    client = millpond.Client()
    for path in "os.getpid", "shop.gone.task", "pip.__main__.x":
        sent = client.send("default", {}, headers={"task": path})
        assert "has no task" in eventually(
            lambda id=sent.id: client.message("default", id).last_error
        )


def test_the_fixture_runs_tasks_with_their_signals(pond):
    from millpond.django._framework import signals

    seen = []

    def note(signal, task_result, **_):
        seen.append((signal, task_result.status))

    order = [signals.task_enqueued, signals.task_started, signals.task_finished]
    for signal in order:
        signal.connect(note)
    result = tasks.add.enqueue(2, 3)
    assert [it.task for it in pond.sent()] == ["shop.tasks.add"]
    assert (len(pond.sent(tasks.add)), pond.sent(tasks.greet)) == (1, [])
    assert pond.run() == 1
    assert finished(result).return_value == 5
    assert seen == list(zip(order, ["READY", "RUNNING", "SUCCESSFUL"]))
