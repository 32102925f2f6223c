// The errors that millpond throws, and those with which a task ends its attempt.

import { type Duration, seconds } from "./durations.js";

class Named extends Error {
  override name = this.constructor.name;
}

/** The base of millpond's errors. The message gives the cause and the fix. */
export class MillpondError extends Named {}
/** The server has refused an argument. The same call will fail again. */
export class InvalidRequest extends MillpondError {}
/** A body does not match its queue's schema. */
export class SchemaMismatch extends InvalidRequest {}
/** A message, a batch or a count is past one of the server's limits. */
export class TooLarge extends InvalidRequest {}
/** The login is missing or wrong. Set MILLPOND_TOKEN, or pass `token`. */
export class Unauthorized extends MillpondError {}
/** The user's role or queues do not allow the call, or the server does not allow the queue. */
export class Forbidden extends MillpondError {}
/** There is no such queue, job, bundle, topic, group, schedule or schema. */
export class NotFound extends MillpondError {}
/** The call does not suit the present state, as with retrying a job that is running. */
export class InUse extends MillpondError {}
/** The job is no longer this worker's. Let the error roll your transaction back. */
export class LeaseLost extends MillpondError {}
/** The queue has its `maxMessages`. Send again when workers have caught up. */
export class QueueFull extends MillpondError {}
/** The server has no room. Send again when jobs have finished, or the disk has grown. */
export class DiskFull extends MillpondError {}
/** The server could not be reached or could not answer, even after several tries. */
export class Unavailable extends MillpondError {}
/** `conn` is not connected to the server's database, so no worker would see the job. */
export class WrongDatabase extends MillpondError {}
/** A job is dead, so it has no result. The message has its last error. */
export class JobFailed extends MillpondError {}
/** A job was canceled or replaced, so it has no result. */
export class JobCanceled extends JobFailed {}
/** A job has not ended in the time that you gave. It goes on, so you can wait again. */
export class ResultTimeout extends MillpondError {}

/** The reason of a job's `signal`: the job is canceled, out of time, or no longer this worker's. */
export class Canceled extends Named {}

/** Throw this in a task to fail its job for good, because no retry would help. */
export class Dead extends Named {}

/** Throw this in a task to fail the attempt, and wait `delay` in place of the backoff. */
export class Retry extends Named {
  readonly seconds: number;

  constructor(delay: Duration, options?: { cause?: unknown }) {
    super(`the task has asked for a retry in ${seconds("delay", delay)} s`, options);
    this.seconds = seconds("delay", delay);
  }
}

/** Throw this in a task to run its job again after `delay`. That uses up no attempt. */
export class Snooze extends Named {
  readonly seconds: number;

  constructor(delay: Duration) {
    super(`the task has asked to run again in ${seconds("delay", delay)} s`);
    this.seconds = seconds("delay", delay);
  }
}

/** The error for each of the server's codes, and for each of those that its SQL functions raise. */
export const BY_CODE: Partial<Record<string, typeof MillpondError>> = {
  invalid_request: InvalidRequest,
  idempotency_mismatch: InvalidRequest,
  schema_mismatch: SchemaMismatch,
  too_complex: SchemaMismatch,
  too_large: TooLarge,
  unauthorized: Unauthorized,
  forbidden: Forbidden,
  queue_not_allowed: Forbidden,
  not_found: NotFound,
  in_use: InUse,
  lease_lost: LeaseLost,
  queue_full: QueueFull,
  disk_full: DiskFull,
  overloaded: Unavailable,
  storage: Unavailable,
  too_slow: Unavailable,
  unavailable: Unavailable,
  MP400: InvalidRequest,
  MP403: Forbidden,
  MP404: NotFound,
  MP409: LeaseLost,
  MP413: TooLarge,
  MP423: InUse,
};

/** Returns whether the same call can succeed once the server is back, or has room again. */
export function isPassing(error: unknown): error is Unavailable | DiskFull {
  return error instanceof Unavailable || error instanceof DiskFull;
}

/** Returns `call`'s value, or undefined if what it asks for does not exist. */
export async function unlessNotFound<T>(call: Promise<T>): Promise<T | undefined> {
  try {
    return await call;
  } catch (error) {
    if (error instanceof NotFound) return undefined;
    throw error;
  }
}

/** Anything can be thrown, so each of these may be missing. */
export interface Thrown {
  name?: unknown;
  message?: unknown;
  stack?: unknown;
  code?: unknown;
  cause?: unknown;
  errors?: unknown[];
}

const MOST_CAUSES = 5;
/** The server keeps 4 KiB of an error, and picks those better than a plain cut would. */
const MOST_CHARACTERS = 1 << 16;

/** Returns an error's stack and those of its causes. Its other fields may hold secrets, and are left out. */
export function describe(error: unknown): string {
  const texts = [];
  for (
    let next = error;
    texts.length === 0 || (next != null && texts.length <= MOST_CAUSES);
    next = causeOf(next)
  ) {
    texts.push(describeOne(next));
  }
  const text = texts.join("\nCaused by: ");
  const half = MOST_CHARACTERS / 2;
  // The server refuses half of a surrogate pair, which a cut can leave, here or in the task.
  return (
    text.length > MOST_CHARACTERS ? `${text.slice(0, half)}…${text.slice(-half)}` : text
  ).toWellFormed();
}

/** An `AggregateError`, as Node throws for a refused connection, says what is wrong only in its `errors`. */
function causeOf(error: unknown): unknown {
  const { cause, errors } = Object(error) as Thrown;
  return cause ?? errors?.[0];
}

function describeOne(error: unknown): string {
  try {
    if (Object(error) !== error) return String(error);
    const { name, message, stack } = error as Thrown;
    if (typeof message !== "string")
      return `an object with no message: { ${Object.keys(error as object).join(", ")} }`;
    // A stack's first line is written when the error is made, so it can lack the name and the message.
    const frames = typeof stack === "string" ? (stack.match(/\n {4}at .*/g) ?? []) : [];
    return `${typeof name === "string" ? name : "Error"}: ${message}${frames.join("")}`;
  } catch {
    return "a value was thrown that cannot be shown; throw an Error";
  }
}

export function messageOf(error: unknown): string {
  const { message, code } = Object(error) as Thrown;
  return String(message || code || error);
}
