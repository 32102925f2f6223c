"""Stores messages, through the server or on the caller's connection."""

import os

from . import _tracing, _transactions
from ._options import Wire
from ._replies import Sent
from ._running import running
from ._server import Server, path
from ._steps import Steps


def traced(message: Wire) -> Wire:
    """Returns a message with the present trace context, unless it has its own."""
    job = running.get()
    trace = _tracing.headers_to_send(job.headers if job else {})
    return {**message, "headers": {**trace, **message.get("headers", {})}} if trace else message


def send(server: Server, messages: list[Wire], conn: object) -> Steps[list[Sent]]:
    """Stores all of the messages, each in its `queue`, or none of them."""
    if not messages:
        return []
    if conn is not None and server.actual.takes_connections():
        answers = yield from _transactions.execute(server, conn, _transactions.SEND, messages)
    else:
        # With this key the server stores the messages once, however often it gets the request.
        key = os.urandom(16).hex()
        reply = yield from server.call(
            "POST", "/api/commit", {"send": messages}, idempotency_key=key
        )
        answers = reply["messages"]
    sent = [
        Sent(message["queue"], it["id"], it["state"], it["duplicate"], it.get("replaced", False))
        for message, it in zip(messages, answers, strict=True)
    ]
    for one in sent:
        server.actual.note_sent(one.queue, one.id, server)
    return sent


def publish(server: Server, topic: str, messages: list[Wire], conn: object) -> Steps[list[int]]:
    """Publishes messages, and returns their offsets. On a connection they have none yet."""
    if not messages:
        return []
    if conn is not None and server.actual.takes_connections():
        rows = [{**message, "topic": topic} for message in messages]
        yield from _transactions.execute(server, conn, _transactions.PUBLISH, rows)
        return []
    route, request = path("topics", topic, "publish"), {"messages": messages}
    reply = yield from server.call("POST", route, request, is_repeatable=False)
    return list(reply["offsets"])
