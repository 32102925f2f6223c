// The options of a job, and how they are written in the server's JSON.

import type { WireBody } from "./bodies.js";
import { Bundle } from "./bundle.js";
import { type Duration, formatTime, seconds } from "./durations.js";
import type { Connection } from "./transactions.js";

/** Makes each field optional, and lets it be `undefined`. */
export type Optional<T> = { [Key in keyof T]?: T[Key] | undefined };

/** The first and the longest wait before a retry. The wait doubles in between. */
export interface Backoff {
  min: Duration;
  max: Duration;
}

/** The options that a task can give to all its jobs. One that is left out is the queue's. */
export type JobOptions = Optional<{
  /** Jobs with a higher priority run first. The lowest, and the default, is 0. */
  priority: number;
  /** Jobs with the same key run one at a time, in order. */
  key: string;
  /** How often a job is tried before it is dead, or `Infinity`. A new queue has 20. */
  maxAttempts: number;
  /** A new queue has `{ min: "1s", max: "1h" }`. */
  backoff: Backoff;
  /** The longest that one attempt may run. The job's `signal` then aborts. */
  timeout: Duration;
  /** How long after its worker has vanished a job comes again. A new queue has 30 seconds. */
  lease: Duration;
  /** How long after the send the job may start. */
  delay: Duration;
  /** How long after the send the job is dead, if no attempt is running by then. */
  ttl: Duration;
  /** Whether a job takes the place of one that still waits, with the same task and `key`. */
  replace: boolean;
  /** The longest that replacing can put a job off. */
  maxDelay: Duration;
  headers: Record<string, string>;
}>;

/** The options of one job. */
export type MessageOptions = JobOptions &
  Optional<{
    /** An id of your own. If the queue knows it already, nothing is stored. */
    id: string;
    /** When the job may start, in place of `delay`. */
    deliverAt: Date;
    /** The bundle of which the job is a member. */
    bundle: Bundle | string;
    /** The bundles whose members have to be done before the job starts. */
    after: Bundle | string | readonly (Bundle | string)[];
    /** Whether the job starts however those members have ended. */
    afterAny: boolean;
  }>;

export interface ConnOption {
  /** A `pg` client. What is sent then commits with that client's transaction, or not at all. */
  conn?: Connection | undefined;
}

/** A message in the server's JSON. Its bundles are still objects, which are written as their names. */
export interface Wire extends WireBody {
  queue?: string;
  headers?: Record<string, string>;
  bundle?: Bundle | string;
  after?: (Bundle | string)[];
  [field: string]: unknown;
}

type Convert = (name: string, value: never) => unknown;

const ofType = (type: string) => (name: string, value: unknown) => {
  if (typeof value !== type) throw new TypeError(`\`${name}\` is ${String(value)}; give a ${type}`);
  return value;
};

function whole(name: string, value: number): number {
  if (!Number.isInteger(value)) throw new TypeError(`\`${name}\` is ${String(value)}; give a whole number`);
  return value;
}

function bundle(name: string, value: Bundle | string): Bundle | string {
  if (typeof value === "string" || value instanceof Bundle) return value;
  throw new TypeError(
    `\`${name}\` takes a bundle or its name; make one with \`app.bundle()\`, and send jobs to it`,
  );
}

export function backoff(name: string, value: Backoff): object {
  if (value.min === undefined || value.max === undefined) {
    throw new TypeError(`\`${name}\` takes the first and the longest wait, such as { min: "1s", max: "1h" }`);
  }
  return { min: seconds(`${name}.min`, value.min), max: seconds(`${name}.max`, value.max) };
}

export const JOB_OPTIONS = {
  priority: whole,
  key: ofType("string"),
  maxAttempts: (name, value: number) => {
    if (value < 1) throw new TypeError(`\`${name}\` is ${value}; give 1 or more, or Infinity for no limit`);
    return value === Infinity ? -1 : whole(name, value);
  },
  backoff,
  timeout: seconds,
  lease: seconds,
  delay: seconds,
  ttl: seconds,
  replace: ofType("boolean"),
  maxDelay: seconds,
  headers: (name, value: object) => {
    for (const [header, text] of Object.entries(value)) ofType("string")(`${name}.${header}`, text);
    return { ...value };
  },
} satisfies Record<keyof JobOptions, Convert>;

export const MESSAGE_OPTIONS = {
  ...JOB_OPTIONS,
  id: ofType("string"),
  deliverAt: formatTime,
  bundle,
  after: (name, value: Bundle | string) => [value].flat().map((one) => bundle(name, one)),
  afterAny: ofType("boolean"),
} satisfies Record<keyof MessageOptions, Convert>;

/** What to use in place of BullMQ's options. */
const IN_PLACE_OF: Partial<Record<string, string>> = {
  attempts: "`maxAttempts`",
  autorun: "`app.work()` when you are ready",
  connection: "`url`, with the address of `millpond serve`",
  deduplication: "`id`, or `key` with `replace`",
  jobId: "`id`",
  limiter: "`app.client.setQueue(name, { rate })`",
  lockDuration: "a task's `lease`",
  parent: "`bundle` on the children, and `after` on the parent",
  removeOnComplete: "the queue's `keepLast` and `keepResults`, which remove old jobs by default",
  removeOnFail: "the queue's `keepDead`",
  repeat: "`task.schedule(cron)`",
  tz: "`timezone`",
};

/** Throws if `options` has a name that is not among `known`, since a mistyped option must not be ignored. */
export function checkNames(options: object, known: string[]): void {
  if (typeof options !== "object") throw new TypeError(`the options are a ${typeof options}; give an object`);
  const unknown = Object.keys(options).find((name) => !known.includes(name));
  if (unknown === undefined) return;
  throw new TypeError(
    `there is no option \`${unknown}\` here; use ${IN_PLACE_OF[unknown] ?? `one of ${known.join(", ")}`}`,
  );
}

/** Checks options, and returns those that are set in the server's JSON. `others` are for the caller to read. */
export function toWire(options: object, converters: Record<string, Convert>, others: string[] = []): Wire {
  checkNames(options, [...Object.keys(converters), ...others]);
  const wire: Wire = {};
  for (const [name, value] of Object.entries(options)) {
    const convert = converters[name];
    if (convert && value != null) wire[snakeCase(name)] = convert(name, value as never);
  }
  return wire;
}

export function snakeCase(name: string): string {
  return name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
}
