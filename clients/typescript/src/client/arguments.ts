// The messages and settings that a client is given, and how they are written in the server's JSON.

import { toWireBody } from "../bodies.js";
import { type Duration, formatTime, seconds } from "../durations.js";
import {
  type Backoff,
  MESSAGE_OPTIONS,
  type MessageOptions,
  type Optional,
  type Wire,
  snakeCase,
  toWire,
} from "../options.js";

export interface ContentOptions {
  contentType?: string | undefined;
  headers?: Record<string, string> | undefined;
}

/** A message with options of its own. A body that is text or bytes is stored as it is, and any other as JSON. */
export type NewMessage = MessageOptions & ContentOptions & { body: unknown };

/** A place in a topic: an offset, a time, or one of its ends. */
export type Place = number | Date | "start" | "end";

type Limit<T> = T | "none";
/** At most `limit` deliveries in any `per`. */
type Rate = Limit<{ limit: number; per: Duration }>;

/** docs/lifecycle.md has the meaning and the default of each. */
export type QueueSettings = Optional<{
  lease: Duration;
  timeout: Duration;
  delay: Duration;
  ttl: Duration;
  maxAttempts: Limit<number>;
  backoff: Partial<Backoff>;
  dedupeWindow: Duration;
  keepFinished: Duration;
  keepDead: Duration;
  keepResults: Duration;
  keepLast: number;
  deadLetterQueue: string | null;
  maxMessages: Limit<number>;
  concurrency: Limit<number>;
  keyConcurrency: Limit<number>;
  keyShare: Limit<number>;
  rate: Rate;
  keyRate: Rate;
  schema: string | null;
  labels: Record<string, string>;
}>;

/** docs/topics.md has the meaning and the default of each. */
export type TopicSettings = Optional<{
  retainFor: Duration;
  retainBytes: number | string;
  dropUnread: boolean;
}>;

/** docs/topics.md has the meaning and the default of each. */
export type GroupSettings = Optional<{
  maxAttempts: Limit<number>;
  backoff: Partial<Backoff>;
  deadLetterQueue: string;
}>;

const DURATIONS =
  /^(lease|timeout|delay|ttl|min|max|per|dedupeWindow|keep(Finished|Dead|Results)|retainFor)$/;

/** Returns settings with the server's names and units. The server refuses those that it does not know. */
export function toWireSettings(settings: object): object {
  const convert = (name: string, value: unknown) => {
    if (value === Infinity) return /^(keep|retainFor)/.test(name) ? "forever" : "none";
    if (typeof value === "number" && DURATIONS.test(name)) return seconds(name, value);
    return typeof value === "object" && value !== null && name !== "labels" ? toWireSettings(value) : value;
  };
  return Object.fromEntries(
    Object.entries(settings).map(([name, value]) => [snakeCase(name), convert(name, value)]),
  );
}

export function toWireMessage(message: NewMessage): Wire {
  if (!("body" in Object(message))) throw new TypeError("each message is an object, such as { body: … }");
  const options = toWire(message, MESSAGE_OPTIONS, ["body", "contentType"]);
  const body = toWireBody(message.body);
  return { ...options, ...body, content_type: message.contentType ?? body.content_type };
}

export function toWirePlace(place: Place): number | string {
  return typeof place === "object" ? formatTime("place", place) : place;
}
