import type { WireBody } from "../bodies.js";
import { type Duration, milliseconds } from "../durations.js";
import { type ConnOption, type Optional, checkNames } from "../options.js";
import { type Event, type GroupInfo, type TopicInfo, readEvent, readReply } from "../replies.js";
import { publish } from "../sending.js";
import { path, query } from "../server.js";
import {
  type ContentOptions,
  type GroupSettings,
  type Place,
  type TopicSettings,
  toWireMessage,
  toWirePlace,
  toWireSettings,
} from "./arguments.js";
import { QueueCalls } from "./queues.js";
import { type GroupEvent, type ReadOptions, Reader } from "./reader.js";

/** The calls on topics and their groups. */
export class TopicCalls extends QueueCalls {
  /**
   * Appends an event, and returns its offset; or undefined with `conn`, where it has none yet. Unlike a send, this is
   * not repeated if its reply is lost, since it would be stored twice.
   */
  async publish(
    topic: string,
    body: unknown,
    options: ContentOptions & ConnOption = {},
  ): Promise<number | undefined> {
    const { conn, ...rest } = options;
    return (await this.publishMany(topic, [{ ...rest, body }], { conn }))[0];
  }

  /** Appends up to 10,000 events, or none of them. */
  async publishMany(
    topic: string,
    messages: Iterable<ContentOptions & { body: unknown }>,
    options: ConnOption = {},
  ): Promise<number[]> {
    checkNames(options, ["conn"]);
    const wires = Array.from(messages, (message) => {
      const wire = toWireMessage(message);
      checkNames(message, ["body", "contentType", "headers"]);
      return wire;
    });
    return publish(this.server, topic, wires, options.conn);
  }

  /** Gives a group's events in order, for `for await`. An event is acked once the loop goes on to the next. */
  read<Data = unknown>(
    topic: string,
    group: string,
    options: ReadOptions = {},
  ): AsyncGenerator<GroupEvent<Data>, void> {
    return new Reader<Data>(this.server, topic, group, options).events();
  }

  /** Reads events from a place on, with no group. To go on, start after the last offset. */
  async events(
    topic: string,
    options: Optional<{ from: Place; limit: number; wait: Duration }> = {},
  ): Promise<Event[]> {
    checkNames(options, ["from", "limit", "wait"]);
    const wait = Math.ceil(milliseconds("wait", options.wait ?? 0));
    const parameters = query({
      from: toWirePlace(options.from ?? "start"),
      limit: options.limit,
      wait: `${wait}ms`,
    });
    const route = path("topics", topic, "messages") + parameters;
    return (await this.server.call<{ messages: WireBody[] }>("GET", route, undefined, { wait })).messages.map(
      readEvent,
    );
  }

  topic(topic: string): Promise<TopicInfo> {
    return this.call("GET", ["topics", topic]);
  }

  async topics(): Promise<TopicInfo[]> {
    return readReply(await this.server.list(path("topics"), "topics"));
  }

  async setTopic(topic: string, settings: TopicSettings): Promise<TopicInfo> {
    return this.call("PUT", ["topics", topic], toWireSettings(settings));
  }

  deleteTopic(topic: string): Promise<TopicInfo> {
    return this.callOnce("DELETE", ["topics", topic]);
  }

  group(topic: string, group: string): Promise<GroupInfo> {
    return this.call("GET", ["topics", topic, "groups", group]);
  }

  async setGroup(topic: string, group: string, settings: GroupSettings): Promise<GroupInfo> {
    return this.call("PUT", ["topics", topic, "groups", group], toWireSettings(settings));
  }

  /** Moves a group to an offset, a time, `"start"` or `"end"`. */
  async seek(topic: string, group: string, to: Place): Promise<GroupInfo> {
    return this.callOnce("POST", ["topics", topic, "groups", group, "seek"], { to: toWirePlace(to) });
  }

  deleteGroup(topic: string, group: string): Promise<GroupInfo> {
    return this.callOnce("DELETE", ["topics", topic, "groups", group]);
  }
}
