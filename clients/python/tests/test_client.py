"""The blocking and the asyncio client."""

import asyncio
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from tests.servers import Server, eventually, free_port

import millpond


class Awaited:
    """An `AsyncClient` that a plain test can call. Each call has an event loop of its own."""

    def __init__(self, *args, **kwargs):
        self.client = millpond.AsyncClient(*args, **kwargs)

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.run(getattr(self.client, name)(*args, **kwargs))


@pytest.fixture(params=[millpond.Client, Awaited])
def connect(request):
    return request.param


def test_a_message_from_send_to_end(server, connect):
    client, queue = connect(server.url), "a/b ?#%é"
    first = client.send(queue, {"n": 1}, id="x/y", key="k")
    client.send_batch(queue, [b"\xff", millpond.NewMessage("urgent", priority=9)])
    urgent, job, binary = client.receive(queue, 10, lease="1m", worker="me")
    assert (urgent.text, job.json(), job.id, binary.body) == ("urgent", {"n": 1}, first.id, b"\xff")
    assert client.extend(job, progress=0.5) == client.ack(job, [1]) == "ok"
    assert client.ack(job) == "gone"
    done = client.message(queue, "x/y", wait=1)
    assert (done.result, done.progress, done.attempts[0].worker) == ([1], 0.5, "me")

    assert client.nack(urgent, "Error: no", dead=True) == client.release(binary, delay="1h") == "ok"
    assert client.errors(queue) == {"Error: no": 1}
    assert client.redrive(queue, error="no") == 1
    assert client.retry(queue, binary.id).state == "ready"
    assert client.cancel(queue, binary.id) == client.purge(queue, state="ready") == 1
    with pytest.raises(ValueError, match="has no lease"):
        client.ack(done)


def test_queues_and_bundles_are_managed(server, connect):
    client = connect(server.url)
    settings = client.set_queue("q", lease=timedelta(minutes=5), backoff=(1, "1m"), keep_dead="7d")
    assert (settings["settings"]["lease"], settings["settings"]["backoff"]["max"]) == ("5m", "1m")
    assert client.pause("q")["paused"] and not client.resume("q")["paused"]
    client.send_batch("q", [millpond.NewMessage(n, bundle="b", key=str(n)) for n in range(1500)])
    assert [len(client.messages("q", limit=limit)) for limit in (3, 1200, None)] == [3, 1200, 1500]
    assert [message.json() for message in client.messages("q", key="7")] == [7]
    assert client.bundle_counts("b")["waiting"] == len(client.bundle_members("b")) == 1500
    assert client.cancel_bundle("b") == 1500
    assert client.queues() == [client.queue("q")]
    client.delete_queue("q")
    assert client.queues() == []


def test_topics_schedules_and_schemas_are_managed(server, connect):
    client = connect(server.url)
    assert client.set_topic("t", retain_for="1d")["retain_for"] == "1d"
    assert [client.publish("t", "a"), client.publish_batch("t", [1, 2])] == [0, [1, 2]]
    assert [event.json() for event in client.events("t", 1)] == [1, 2]
    assert client.set_group("t", "g", max_attempts=3)["max_attempts"] == 3
    assert client.seek("t", "g", "end")["cursor"] == client.group("t", "g")["cursor"] == 3
    client.delete_group("t", "g")
    assert client.topics() == [client.topic("t")] and client.topic("t")["groups"] == []
    client.delete_topic("t")
    assert client.topics() == []

    client.set_schedule("s", "q", {"n": 1}, cron="@daily", overlap="skip")
    assert client.pause_schedule("s")["paused"] and not client.resume_schedule("s")["paused"]
    assert client.run_schedule("s")["runs"] == client.schedule("s")["runs"] == 1
    client.delete_schedule("s")
    assert client.schedules() == []

    assert client.set_schema("n", {"type": "object"})["version"] == 1
    assert client.schemas() == [client.schema("n@1")]
    client.delete_schema("n")
    assert client.request("GET", "/api/schemas")["schemas"] == []


def test_errors_are_typed(server, connect):
    client = connect(server.url)
    client.set_schema("object", {"type": "object"})
    client.set_queue("q", max_messages=1, schema="object")
    sent = client.send("q", {})
    for error, call in [
        (millpond.QueueFull, lambda: client.send("q", {})),
        (millpond.SchemaMismatch, lambda: client.send("q", 1)),
        (millpond.TooLarge, lambda: client.send("other", "x" * (2 << 20))),
        (millpond.InvalidRequest, lambda: client.set_queue("q", leese=1)),
        (millpond.NotFound, lambda: client.queue("none")),
        (millpond.InUse, lambda: client.retry("q", sent.id)),
        (TypeError, lambda: client.send_batch("q", "one message")),
    ]:
        with pytest.raises(error):
            call()


def test_a_missing_server_is_named_without_its_password(connect):
    port = free_port()
    with pytest.raises(millpond.Unavailable) as raised:
        connect(f"http://ada:secret@127.0.0.1:{port}", retry_for=0.1).send("q", "x")
    assert f"cannot reach http://127.0.0.1:{port} (" in str(raised.value)
    assert "may have taken effect" not in str(raised.value)


@pytest.mark.parametrize("side", ["request", "reply"])
def test_a_send_whose_connection_is_lost_is_stored_once(client, proxy, connect, side):
    proxy.lose(side)
    sent = connect(proxy.url).send("q", "x")
    assert proxy.has_lost.is_set()
    assert [message.id for message in client.messages("q")] == [sent.id]


def test_a_call_that_is_not_safe_to_repeat_is_not(client, proxy, connect):
    proxy.lose("reply")
    with pytest.raises(millpond.Unavailable, match="may have taken effect"):
        connect(proxy.url).publish("t", "x")
    assert client.topic("t")["end_offset"] == 1


def test_calls_ride_out_a_restart(server, client):
    client.publish("t", "before")
    server.kill()
    restart = threading.Timer(0.3, server.start)
    restart.start()
    assert client.publish("t", "after") == 1
    restart.join()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_threads_loops_and_forked_processes_share_a_client(server, client):
    awaited = millpond.AsyncClient(server.url)

    def send(who):
        async def gather():
            return await asyncio.gather(*(awaited.send("q", "", id=id) for id in ids[20:]))

        ids = [f"{who}-{number}" for number in range(40)]
        sent = [client.send("q", "", id=id) for id in ids[:20]] + asyncio.run(gather())
        return [it.id for it in sent] == ids

    assert send("first")
    children = []
    for number in range(3):
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if send(f"child-{number}") else 1)
            finally:
                os._exit(1)
        children.append(child)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(send, range(4)))
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
    assert client.queue("q")["counts"]["ready"] == 8 * 40


def test_a_canceled_call_leaves_no_reply_for_the_next(server):
    async def calls():
        client = millpond.AsyncClient(server.url)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.receive("idle", wait=0.3), 0.05)
        return await client.send("q", "x", id="mine")

    assert asyncio.run(calls()).id == "mine"


@pytest.fixture
def guarded(tmp_path):
    """A server with TLS, an admin with a password, and a worker whose token is in `token`."""
    config, cert, key = (str(tmp_path / name) for name in ("millpond.toml", "cert", "key"))
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    name = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*openssl.split(), *name, "-keyout", key, "-out", cert], check=True)
    add = [os.environ["BINARY"], "user", "add", "--config", config, "--role"]
    subprocess.run([*add, "admin", "ada"], input=b"p@ss: word\n", check=True)
    token = subprocess.check_output([*add, "worker", "mailer", "--token"], text=True)
    with Server("--memory", "--config", config, "--tls-cert", cert, "--tls-key", key) as server:
        server.address, server.cert, server.token = f"127.0.0.1:{server.http_port}", cert, token
        server.admin_url = f"https://ada:p%40ss%3A%20word@{server.address}"
        yield server


def test_logins_and_tls(guarded, connect):
    url, cert = f"https://{guarded.address}", guarded.cert
    worker = connect(url, token=guarded.token, ca_cert=cert)
    for _ in range(2):
        worker.send("q", "x")
    with pytest.raises(millpond.Forbidden):
        worker.purge("q", all=True)
    assert connect(guarded.admin_url, ca_cert=cert).purge("q", all=True) == 2
    with pytest.raises(millpond.Unauthorized, match="MILLPOND_TOKEN"):
        connect(url, ca_cert=cert).queues()
    with pytest.raises(millpond.Error, match="MILLPOND_CA_CERT"):
        connect(url).queues()


def test_a_worker_that_may_not_set_schedules_has_an_admin_do_it(guarded, start, tmp_path):
    code = "import millpond\napp = millpond.App()\n@app.task\ndef nightly(): ...\n"
    (tmp_path / "timed.py").write_text(code + "nightly.schedule('@daily')")
    options = {"cwd": tmp_path, "MILLPOND_CA_CERT": guarded.cert}
    login = {"MILLPOND_URL": f"https://{guarded.address}", "MILLPOND_TOKEN": guarded.token}
    refused = start("-m", "millpond", "work", "timed", **options, **login)
    assert refused.wait() == 1 and "python -m millpond schedule timed:app" in refused.output
    assert (
        start(
            "-m", "millpond", "schedule", "timed", **options, MILLPOND_URL=guarded.admin_url
        ).wait()
        == 0
    )
    worker = start("-m", "millpond", "work", "timed", **options, **login)
    eventually(lambda: "serves default" in worker.output)
    assert worker.stop() == 0
