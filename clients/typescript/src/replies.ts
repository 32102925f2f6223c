// What the server answers, in JavaScript's terms. docs/http-api.md has the meaning of each field.

import { type Body, type WireBody, readBody } from "./bodies.js";

export type State = "scheduled" | "ready" | "leased" | "done" | "dead" | "canceled";
export type Settled = "ok" | "lease_lost" | "gone";

export interface Sent {
  queue: string;
  id: string;
  state: State;
  /** Whether the queue knew the id already, so that nothing was stored. */
  duplicate: boolean;
  /** Whether the message has taken the place of an earlier one. */
  replaced: boolean;
}

export interface Attempt {
  attempt: number;
  worker: string | null;
  startedAt: Date;
  endedAt: Date | null;
  outcome: "done" | "failed" | "lapsed" | "timed_out" | "canceled" | null;
  error: string | null;
}

interface Stored extends Body {
  contentType: string | null;
  headers: Record<string, string>;
  createdAt: Date;
  /** The name of the lease, if the message has just been received. */
  receipt?: string;
}

/** A message of a topic. */
export interface Event extends Stored {
  offset: number;
}

/** A message of a queue. It has its `attempts`, `progress` and `result` if it was read by its id. */
export interface Message<Result = unknown> extends Stored {
  queue: string;
  id: string;
  state: State;
  key: string | null;
  priority: number;
  /** The number of the latest attempt, from 1; or 0 before the first. */
  attempt: number;
  maxAttempts: number;
  lastError: string | null;
  finishedAt: Date | null;
  deliverAt?: Date;
  bundle?: string;
  after?: string[];
  attempts?: Attempt[];
  progress?: unknown;
  result?: Result | null;
  replacedBy?: string;
  /** Why the job is not running, if it is ready or scheduled. */
  waiting?: { reason: string; detail: string };
}

/** A job of a bundle. */
export interface Member {
  queue: string;
  id: string;
  state: State;
  result: unknown;
}

export type BundleCounts = Record<"waiting" | "leased" | "done" | "dead" | "canceled", number>;

export interface QueueInfo {
  name: string;
  paused: boolean;
  counts: Record<"scheduled" | "ready" | "leased" | "dead", number>;
  settings: Record<string, unknown>;
}

export interface GroupInfo {
  name: string;
  cursor: number;
  lag: number;
  skipped: number;
  overdue: number;
  stuck: { offset: number; attempt: number; error: string | null } | null;
  maxAttempts: number;
  backoff: { min: string; max: string };
  deadLetterQueue: string;
}

export interface TopicInfo {
  name: string;
  startOffset: number;
  endOffset: number;
  fault: string | null;
  groups: GroupInfo[];
  retainFor: string;
  retainBytes: unknown;
  dropUnread: boolean;
}

export interface ScheduleInfo {
  name: string;
  queue: string;
  cron?: string;
  /** The message in the server's JSON. */
  message: { headers?: Record<string, string>; [field: string]: unknown };
  timezone: string;
  overlap: "allow" | "skip";
  paused: boolean;
  runs: number;
  skipped: number;
  nextRuns: Date[];
  history: { dueAt: Date; sentAt: Date; id: string }[];
  lastError: string | null;
}

export interface SchemaInfo {
  name: string;
  version: number;
  createdAt: Date;
  schema: unknown;
}

/** A job as a worker receives it, in the server's JSON. */
export interface Delivery extends WireBody {
  queue: string;
  id: string;
  receipt: string;
  headers: Record<string, string> | null;
  key: string | null;
  attempt: number;
  max_attempts: number;
  lease: string;
  created_at: string;
  timeout?: string;
  bundle?: string;
  after?: string[];
  exclusive?: true;
  suspect?: true;
}

export function isLastAttempt({
  attempt,
  max_attempts,
}: Pick<Delivery, "attempt" | "max_attempts">): boolean {
  return max_attempts >= 0 && attempt >= max_attempts;
}

/** The fields that hold users' own JSON, whose names have to stay as they are. */
const VERBATIM = new Set(["calendar", "headers", "labels", "message", "progress", "result", "schema"]);

/** Returns a reply with its names in camel case, and its times as dates. */
export function readReply<Reply>(value: unknown, field = ""): Reply {
  if (VERBATIM.has(field) || value === null) return value as Reply;
  if (Array.isArray(value)) return value.map((item) => readReply(item, field)) as Reply;
  if (typeof value === "string" && /_at$|^next_runs$/.test(field)) return new Date(value) as Reply;
  if (typeof value !== "object") return value as Reply;
  const camelCase = (name: string) => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
  return Object.fromEntries(
    Object.entries(value).map(([name, part]) => [camelCase(name), readReply(part, name)]),
  ) as Reply;
}

export function readEvent(wire: WireBody): Event {
  const event = readReply<Event>(wire);
  return { ...event, headers: event.headers ?? {}, ...readBody(wire) };
}

export function readMessage(queue: string, wire: WireBody): Message {
  return { ...(readEvent(wire) as unknown as Message), queue };
}
