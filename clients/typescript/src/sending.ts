// Stores messages, through the server or on the caller's connection.

import { Bundle, join, joined } from "./bundle.js";
import { unlessNotFound } from "./errors.js";
import type { Wire } from "./options.js";
import type { Sent } from "./replies.js";
import { Server, path } from "./server.js";
import { traceHeaders } from "./tracing.js";
import * as transactions from "./transactions.js";
import type { Connection } from "./transactions.js";

/** The most that one request takes. A character can be six bytes of JSON, and a request 64 MiB of messages. */
const MOST_MESSAGES = 10_000;
const MOST_CHARACTERS = 8 << 20;

/**
 * Stores messages, each in its `queue`, in as few requests as they fit in. `check` runs first, and can refuse them.
 *
 * Their bundles are told before this returns, so a follower that is sent next waits for them even if nobody awaits.
 */
export function send(
  server: Server,
  messages: Wire[],
  conn?: Connection,
  check?: () => Promise<void>,
): Promise<Sent[]> {
  const followed = new Set(messages.flatMap((message) => message.after ?? []));
  const earlier = [...followed].flatMap((bundle) => [...(joined.get(nameOf(bundle)) ?? [])]);
  const bundles = new Set(messages.map((message) => message.bundle));
  if ([...bundles].some((bundle) => bundle instanceof Bundle && bundle.wasEmpty)) {
    throw new Error(
      "the bundle's follower was sent while it was empty, and has not waited; send the members first",
    );
  }
  addTrace(server, messages);

  const sending = (async () => {
    await Promise.all([check?.(), ...earlier]);
    await leaveOutEmpty(server, followed, messages);
    const sent = [];
    for (const part of inParts(messages)) sent.push(...(await store(server, part, conn)));
    return sent;
  })();
  for (const bundle of bundles) if (bundle) join(nameOf(bundle), sending);
  return sending;
}

/** Publishes messages, and returns their offsets. On a connection they have none yet. */
export async function publish(
  server: Server,
  topic: string,
  messages: Wire[],
  conn?: Connection,
): Promise<number[]> {
  if (messages.length === 0) return [];
  addTrace(server, messages);
  if (transactions.isUsed(conn)) {
    const rows = messages.map((message) => ({ ...message, topic }));
    await transactions.execute(server, conn, transactions.PUBLISH, rows);
    return [];
  }
  const route = path("topics", topic, "publish");
  return (await server.call<{ offsets: number[] }>("POST", route, { messages }, { once: true })).offsets;
}

function nameOf(bundle: Bundle | string): string {
  return typeof bundle === "string" ? bundle : bundle.name;
}

function addTrace(server: Server, messages: Wire[]): void {
  const trace = traceHeaders(server.opentelemetry);
  if (!trace) return;
  for (const message of messages) message.headers = { ...trace, ...message.headers };
}

/**
 * The server refuses to wait for a bundle that has had no member, so the followers are spared that wait. A bare name is
 * left to be refused, since it may be mistyped.
 */
async function leaveOutEmpty(
  server: Server,
  followed: Set<Bundle | string>,
  messages: Wire[],
): Promise<void> {
  const empty = new Set<unknown>();
  for (const bundle of followed) {
    if (!(bundle instanceof Bundle) || joined.has(bundle.name)) continue;
    // Another process may have sent members.
    if (await unlessNotFound(server.call("GET", path("bundles", bundle.name)))) continue;
    // This process may have begun to send some meanwhile.
    if (joined.has(bundle.name))
      throw new Error("a follower was sent before its bundle's members; send those first");
    bundle.wasEmpty = true;
    empty.add(bundle);
  }
  for (const message of messages) {
    if (!message.after) continue;
    message.after = message.after.filter((bundle) => !empty.has(bundle));
    if (message.after.length === 0) message.after = message.after_any = undefined;
  }
}

function* inParts(messages: Wire[]): Generator<Wire[]> {
  let part: Wire[] = [];
  let characters = 0;
  for (const message of messages) {
    const size = (message.body ?? message.body_base64 ?? "").length;
    if (part.length === MOST_MESSAGES || (part.length > 0 && characters + size > MOST_CHARACTERS)) {
      yield part;
      part = [];
      characters = 0;
    }
    part.push(message);
    characters += size;
  }
  if (part.length > 0) yield part;
}

/** Stores all of the messages, or none of them. */
async function store(server: Server, messages: Wire[], conn: Connection | undefined): Promise<Sent[]> {
  let answers: Sent[];
  if (transactions.isUsed(conn)) {
    answers = await transactions.execute(server, conn, transactions.SEND, messages);
  } else {
    // With this key the server stores the messages once, however often it gets the request.
    const options = { idempotencyKey: crypto.randomUUID() };
    const reply = await server.callForText("POST", "/api/commit", { send: messages }, options);
    answers = (JSON.parse(reply) as { messages: Sent[] }).messages;
  }
  const sent = answers.map(({ id, state, duplicate, replaced = false }, at) => {
    return { queue: messages[at]?.queue ?? "", id, state, duplicate, replaced };
  });
  Server.standIn?.sent.push(...sent.filter((one) => !one.duplicate));
  return sent;
}
