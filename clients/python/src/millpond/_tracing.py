"""Passes trace context from the code that sends a job to the task that runs it.

OpenTelemetry is used if the program has imported it. Without it, a task still hands its own job's
context on to the jobs that it sends.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from ._errors import Snooze

_W3C_HEADERS = ("traceparent", "tracestate")
_NO_SPAN = contextlib.nullcontext()


def _is_in_use() -> bool:
    return "opentelemetry.trace" in sys.modules


def headers_to_send(running_job_headers: Mapping[str, str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    if _is_in_use():
        from opentelemetry import propagate

        propagate.inject(headers)
    return headers or {
        name: running_job_headers[name] for name in _W3C_HEADERS if name in running_job_headers
    }


def span(
    task: str, queue: str, id: str, headers: Mapping[str, str]
) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which a task runs."""
    return _span(task, queue, id, headers) if _is_in_use() else _NO_SPAN


@contextlib.contextmanager
def _span(task: str, queue: str, id: str, headers: Mapping[str, str]) -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    attributes = {
        "messaging.system": "millpond",
        "messaging.operation.type": "process",
        "messaging.destination.name": queue,
        "messaging.message.id": id,
    }
    token = context.attach(propagate.extract(headers))
    snooze = None
    try:
        tracer = trace.get_tracer("millpond")
        with tracer.start_as_current_span(
            task, kind=trace.SpanKind.CONSUMER, attributes=attributes
        ):
            try:
                yield
            except Snooze as error:
                # A snooze is no failure, so it is raised after the span has ended.
                snooze = error
    finally:
        context.detach(token)
    if snooze:
        raise snooze
