"""Reading a topic for a group."""

import asyncio
import contextlib
import threading
import time

import pytest

import millpond


@pytest.fixture(autouse=True)
def events(client):
    client.publish_batch("t", range(10))


def rest(client):
    with client.reader("t", "g", batch=3, until_end=True) as events:
        return [(event.json(), event.attempt) for event in events]


@pytest.mark.parametrize("acks", [False, True])
def test_a_break_gives_back_what_is_not_acked(client, acks):
    with client.reader("t", "g") as events:
        for event in events:
            if event.json() == 7:
                if acks:
                    events.ack()
                break
    assert rest(client) == [(7, 1), (8, 1), (9, 1)][acks:]
    assert client.group("t", "g")["lag"] == 0


def test_an_exception_that_is_caught_within_the_block_loses_no_event(client):
    handled = []
    with client.reader("t", "g", until_end=True) as events:
        for _ in range(2):
            with contextlib.suppress(ZeroDivisionError):
                for event in events:
                    1 / (event.json() != 4 or event.attempt > 1)
                    handled.append(event.json())
    assert handled == list(range(10))


@pytest.mark.parametrize("error, attempt", [(KeyError, 2), (KeyboardInterrupt, 1)])
def test_an_event_whose_handling_raises_comes_again_first(client, error, attempt):
    with pytest.raises(error), client.reader("t", "g") as events:
        for event in events:
            if event.json() == 8:
                raise error
    if error is KeyError:
        assert "KeyError" in client.group("t", "g")["stuck"]["error"]
    assert rest(client) == [(8, attempt), (9, 1)]


def test_an_async_reader_fails_an_event_and_goes_on_in_order(server, client):
    async def read():
        seen = []
        async with millpond.AsyncClient(server.url).reader("t", "g", until_end=True) as events:
            async for event in events:
                seen.append(event.json())
                if event.json() == 1:
                    await events.fail("not yet", dead=event.attempt == 3)
        return seen

    assert asyncio.run(read()) == [0, 1, 1, 1, *range(2, 10)]
    assert [dead.last_error for dead in client.messages("t.g.dead")] == ["not yet"]


def test_a_batch_that_outlasts_its_lease_is_read_once(client):
    seen = []
    with client.reader("t", "g", lease=2, until_end=True) as events:
        for event in events:
            time.sleep(0.3)
            seen.append(event.json())
            assert client.request("POST", "/api/topics/t/groups/g/poll", {})["messages"] == []
    assert seen == list(range(10))


def test_a_reader_rides_out_a_restart(server):
    client, seen = millpond.Client(server.url, retry_for=0.1), []

    def restart():
        server.start()
        client.publish("t", 10)

    with client.reader("t", "g") as events:
        for event in events:
            seen.append(event.json())
            if seen == list(range(10)):
                server.kill()
                threading.Timer(0.5, restart).start()
            elif seen[-1] == 10:
                break
    assert sorted(set(seen)) == list(range(11))


def test_a_reader_needs_its_block(client):
    with pytest.raises(RuntimeError, match="within a `with` block"):
        next(client.reader("t", "g"))
