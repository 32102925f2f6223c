import type { WireBody } from "../bodies.js";
import { type Duration, milliseconds } from "../durations.js";
import { describe } from "../errors.js";
import { stringify } from "../json.js";
import { type ConnOption, type MessageOptions, type Optional, checkNames } from "../options.js";
import {
  type Message,
  type QueueInfo,
  type Sent,
  type Settled,
  type State,
  readMessage,
  readReply,
} from "../replies.js";
import { send } from "../sending.js";
import { path, query } from "../server.js";
import {
  type ContentOptions,
  type NewMessage,
  type QueueSettings,
  toWireMessage,
  toWireSettings,
} from "./arguments.js";
import { Calls } from "./calls.js";

type Received = Pick<Message, "queue" | "id" | "receipt">;

/** The calls on queues and their messages. */
export class QueueCalls extends Calls {
  /** Stores a message. A body that is text or bytes is kept as it is, and any other as JSON. */
  async send(
    queue: string,
    body: unknown,
    options: MessageOptions & ContentOptions & ConnOption = {},
  ): Promise<Sent> {
    const { conn, ...rest } = options;
    return (await this.sendMany(queue, [{ ...rest, body }], { conn }))[0] as Sent;
  }

  async sendMany(queue: string, messages: Iterable<NewMessage>, options: ConnOption = {}): Promise<Sent[]> {
    checkNames(options, ["conn"]);
    const wires = Array.from(messages, (message) => ({ ...toWireMessage(message), queue }));
    return send(this.server, wires, options.conn);
  }

  /** Leases up to `max` messages, one by default. If there is none, it waits up to `wait` for one. */
  async receive(
    queue: string,
    options: Optional<{ max: number; wait: Duration; lease: Duration; worker: string }> = {},
  ): Promise<Message[]> {
    const { max, wait: given = 0, ...rest } = options;
    const wait = milliseconds("wait", given);
    const request = { ...toWireSettings(rest), max, wait: wait / 1000 };
    const reply = await this.server.call<{ messages: WireBody[] }>(
      "POST",
      path("queues", queue, "receive"),
      request,
      { wait },
    );
    return reply.messages.map((wire) => readMessage(queue, wire));
  }

  /** Marks a received message as done. */
  ack(message: Received, result?: unknown): Promise<Settled> {
    return this.#settle("ack", message, { result });
  }

  /** Fails a received message's attempt. It comes again after its backoff, or `delay`. */
  nack(
    message: Received,
    options: Optional<{ error: unknown; delay: Duration; dead: boolean }> = {},
  ): Promise<Settled> {
    const { error, ...rest } = options;
    return this.#settle("nack", message, { error: error === undefined ? error : describe(error) }, rest);
  }

  /** Gives a received message back, without using up its attempt. */
  release(message: Received, options: Optional<{ delay: Duration }> = {}): Promise<Settled> {
    return this.#settle("release", message, {}, options);
  }

  /** Makes a received message's lease end `lease` from now, by default its own length. */
  extend(
    message: Received,
    options: Optional<{ lease: Duration; progress: unknown }> = {},
  ): Promise<Settled> {
    const { progress, ...rest } = options;
    return this.#settle("extend", message, { progress }, rest);
  }

  /** Reads a message with its story. With `wait`, it first waits that long for its end. */
  async message(queue: string, id: string, options: Optional<{ wait: Duration }> = {}): Promise<Message> {
    checkNames(options, ["wait"]);
    const wait = Math.ceil(milliseconds("wait", options.wait ?? 0));
    const route = path("queues", queue, "messages", id) + query({ wait: `${wait}ms` });
    return readMessage(queue, await this.server.call("GET", route, undefined, { wait }));
  }

  /** Lists the first `limit` messages that match: 100 by default, or all with `Infinity`. It leases nothing. */
  async messages(
    queue: string,
    options: Optional<{ state: State; key: string; error: string; limit: number }> = {},
  ): Promise<Message[]> {
    const { limit = 100, ...filter } = options;
    const wires = await this.server.list<WireBody>(
      path("queues", queue, "messages"),
      "messages",
      limit,
      filter,
    );
    return wires.map((wire) => readMessage(queue, wire));
  }

  /** Makes a scheduled or dead message ready now. */
  async retry(queue: string, id: string): Promise<Message> {
    const route = path("queues", queue, "messages", id, "retry");
    return readMessage(queue, await this.server.call("POST", route, {}, { once: true }));
  }

  /** Cancels messages, and returns how many were not yet done or canceled. */
  cancel(queue: string, ids: readonly string[]): Promise<number> {
    return this.#count(queue, "cancel", { ids });
  }

  /** Gives dead messages a fresh start, and returns how many: by id, by a part of their `error`, or `all`. */
  redrive(
    queue: string,
    which: { ids: readonly string[] } | { error: string } | { all: true },
  ): Promise<number> {
    return this.#count(queue, "redrive", which);
  }

  /** Removes the messages in one `state`, or `all`, and returns how many. */
  purge(queue: string, which: { state: State } | { all: true }): Promise<number> {
    return this.#count(queue, "purge", which);
  }

  /** Counts a queue's dead messages by the causes of their errors, commonest first. */
  async errors(queue: string): Promise<{ error: string; count: number }[]> {
    return (await this.call<{ errors: [] }>("GET", ["queues", queue, "errors"])).errors;
  }

  queue(queue: string): Promise<QueueInfo> {
    return this.call("GET", ["queues", queue]);
  }

  async queues(): Promise<QueueInfo[]> {
    return readReply(await this.server.list(path("queues"), "queues"));
  }

  /** Changes the settings that are given, and creates the queue if there is none. */
  async setQueue(queue: string, settings: QueueSettings): Promise<QueueInfo> {
    return this.call("PUT", ["queues", queue], toWireSettings(settings));
  }

  pause(queue: string): Promise<QueueInfo> {
    return this.call("POST", ["queues", queue, "pause"], {});
  }

  resume(queue: string): Promise<QueueInfo> {
    return this.call("POST", ["queues", queue, "resume"], {});
  }

  /** Removes a queue with all its messages. */
  deleteQueue(queue: string): Promise<QueueInfo> {
    return this.callOnce("DELETE", ["queues", queue]);
  }

  /** `verbatim` has the fields that hold the user's own values. */
  async #settle(
    verb: string,
    { queue, id, receipt }: Received,
    verbatim: object,
    options = {},
  ): Promise<Settled> {
    if (!receipt) throw new TypeError(`message "${id}" has no lease; settle only what \`receive\` gave`);
    const request = stringify(verb, {
      ...toWireSettings(options),
      ...verbatim,
      receipts: [receipt],
      late: true,
    });
    return (await this.call<{ results: [Settled] }>("POST", ["queues", queue, verb], request)).results[0];
  }

  async #count(queue: string, verb: string, which: object): Promise<number> {
    return (await this.callOnce<{ count: number }>("POST", ["queues", queue, verb], { ...which })).count;
  }
}
