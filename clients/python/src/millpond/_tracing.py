"""Passes trace context from the code that sends a job to the task that runs it.

OpenTelemetry is used if the program has imported it. Without it, a task still hands its own job's
context on to the jobs that it sends.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from ._errors import Snooze

_W3C_HEADERS = ("traceparent", "tracestate")


def is_in_use() -> bool:
    return "opentelemetry.trace" in sys.modules


def headers_to_send(running_job_headers: Mapping[str, str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    if is_in_use():
        from opentelemetry import propagate

        propagate.inject(headers)
    return headers or {
        name: running_job_headers[name] for name in _W3C_HEADERS if name in running_job_headers
    }


@contextlib.contextmanager
def span(task: str, queue: str, id: str, headers: Mapping[str, str]) -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    attributes = {
        "messaging.system": "millpond",
        "messaging.operation.type": "process",
        "messaging.destination.name": queue,
        "messaging.message.id": id,
    }
    token = context.attach(propagate.extract(headers))
    try:
        tracer, kind = trace.get_tracer("millpond"), trace.SpanKind.CONSUMER
        current = tracer.start_as_current_span(task, kind=kind, attributes=attributes)
        # A snooze is no failure, so the span does not see it. The caller raises it all the same.
        with current, contextlib.suppress(Snooze):
            yield
    finally:
        context.detach(token)
