// Passes trace context from the code that sends a job to the task that runs it. Without OpenTelemetry, a task still
// hands its own job's context on to the jobs that it sends.

import { Snooze, messageOf } from "./errors.js";
import { platform } from "./platform.js";

type Headers = Record<string, string>;

interface Span {
  recordException(error: string): void;
  setStatus(status: { code: number }): unknown;
  end(): void;
}

/** The part of the module `@opentelemetry/api` that millpond uses. */
export interface OpenTelemetry {
  context: { active(): unknown; with<Result>(context: unknown, call: () => Result): Result };
  propagation: {
    inject(context: unknown, to: Headers): void;
    extract(context: unknown, from: Headers): unknown;
  };
  trace: {
    getTracer(name: string): { startSpan(name: string, options: object, context: unknown): Span };
    setSpan(context: unknown, span: unknown): unknown;
  };
  ROOT_CONTEXT: unknown;
  SpanKind: { CONSUMER: number };
  SpanStatusCode: { ERROR: number };
}

/** Returns the headers of the present trace, if there is one. */
export function traceHeaders(api: OpenTelemetry | undefined): Headers | undefined {
  const headers: Headers = {};
  api?.propagation.inject(api.context.active(), headers);
  return Object.keys(headers).length > 0 ? headers : platform.trace?.getStore();
}

interface Traced {
  id: string;
  queue: string;
  task: string;
  headers: Headers;
}

/** Calls `run` within the trace of `job`. */
export function inTrace<Result>(
  api: OpenTelemetry | undefined,
  job: Traced,
  run: () => Promise<Result>,
): Promise<Result> {
  const call = api ? () => inSpan(api, job, run) : run;
  const { traceparent, tracestate } = job.headers;
  // Carrying a value through awaits slows all of a process's promises, so it is done only where there is a trace.
  if (traceparent === undefined || !platform.trace) return call();
  return platform.trace.run(tracestate === undefined ? { traceparent } : { traceparent, tracestate }, call);
}

async function inSpan<Result>(api: OpenTelemetry, job: Traced, run: () => Promise<Result>): Promise<Result> {
  const attributes = {
    "messaging.system": "millpond",
    "messaging.operation.type": "process",
    "messaging.destination.name": job.queue,
    "messaging.message.id": job.id,
  };
  const parent = api.propagation.extract(api.ROOT_CONTEXT, job.headers);
  const span = api.trace
    .getTracer("millpond")
    .startSpan(job.task, { kind: api.SpanKind.CONSUMER, attributes }, parent);
  try {
    return await api.context.with(api.trace.setSpan(parent, span), run);
  } catch (error) {
    if (!(error instanceof Snooze)) {
      span.recordException(messageOf(error));
      span.setStatus({ code: api.SpanStatusCode.ERROR });
    }
    throw error;
  } finally {
    span.end();
  }
}
