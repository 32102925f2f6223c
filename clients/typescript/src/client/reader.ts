// Reads a topic for a group, and settles each event by how the loop's body ends.
//
// | the body                                            | its event                      |
// | --------------------------------------------------- | ------------------------------ |
// | runs to its end, so that the loop asks for the next | is acked, together with others |
// | leaves the loop, by an error, `break` or `return`   | is nacked                      |
//
// An iterator cannot tell a `break` from an error, so neither can be an ack.

import type { WireBody } from "../bodies.js";
import { type Duration, milliseconds, sleep } from "../durations.js";
import { describe, isPassing, messageOf } from "../errors.js";
import { type Optional, checkNames } from "../options.js";
import { type Event, type GroupInfo, type Settled, readEvent } from "../replies.js";
import { type Server, path } from "../server.js";

export type ReadOptions = Optional<{
  /** Ends the loop, within a second or after the present event, when it aborts. */
  signal: AbortSignal;
  /** Whether the loop ends once the group has handled every event. By default it waits for more. */
  untilEnd: boolean;
  /** How many events are fetched at once: 256 by default. */
  batch: number;
  /** How soon the events come again if this process vanishes, or its event loop is blocked: a minute by default. */
  lease: Duration;
}>;

/** An event that a group has been given. */
export interface GroupEvent<Data = unknown> extends Event {
  /** The number of this attempt, from 1. */
  attempt: number;
  json<T = Data>(): T;
  /** Counts the event as handled. Call it before leaving the loop early. */
  ack(): void;
  /** Has the event come again after the group's backoff, or gives it up as `dead`. */
  fail(error: unknown, options?: { dead?: boolean }): void;
}

type Leased = WireBody & { receipt: string };
type Polled = { messages: Leased[]; skipped: number };
/** The fields of an event's nack. */
type Failure = { error: string; dead?: true };

// A poll that is dropped as it is answered keeps its events from the group for a whole lease. So a reader lets each
// end, and one that may be stopped waits only briefly.
const LONG_WAIT = 20_000;
const SHORT_WAIT = 1000;
/** How often acks are sent and leases extended, while a batch is being worked through. */
const REPORT_INTERVAL = 1000;
const RETRY_PAUSE = 250;
/** How long a loop that is ending waits for a server that is away. Its events come again when their leases lapse. */
const LAST_RETRY_FOR = 1000;
const LEFT: Failure = { error: "the loop was left at this event, by an error or with no `ack()`" };

export class Reader<Data> {
  readonly #server: Server;
  readonly #route: string;
  readonly #options: ReadOptions;
  readonly #lease: number;
  readonly #reportInterval: number;
  /** The events that are leased and not yet handled, in order. The first is the one in the loop's body. */
  #unread: Leased[] = [];
  #handled: Leased[] = [];
  #reportedAt = 0;
  /** The report that is under way. */
  #reporting: Promise<void> | undefined;
  /** The events whose leases could not be extended. Another reader may have them by now. */
  readonly #lost = new WeakSet<Leased>();
  /** How long each call is tried. Until the loop ends, the reader repeats its calls itself, to heed its signal. */
  #retryFor = 0;

  constructor(server: Server, topic: string, group: string, options: ReadOptions) {
    checkNames(options, ["signal", "untilEnd", "batch", "lease"]);
    this.#server = server;
    this.#route = path("topics", topic, "groups", group);
    this.#options = options;
    this.#lease = milliseconds("lease", options.lease ?? 60_000);
    this.#reportInterval = Math.min(REPORT_INTERVAL, this.#lease / 3);
  }

  async *events(): AsyncGenerator<GroupEvent<Data>, void> {
    while (await this.#poll()) {
      const timer = setInterval(() => void this.#report(), this.#reportInterval);
      let failure: Failure | undefined;
      let isLeft = false;
      try {
        while (!failure && !this.#options.signal?.aborted) {
          // The timer does not fire between events, unless the loop's body waits for something.
          if (performance.now() > this.#reportedAt + this.#reportInterval) await this.#report();
          const [leased] = this.#unread;
          if (!leased || this.#lost.has(leased) || this.#options.signal?.aborted) break;
          let isAcked = false;
          const ack = () => void (isAcked = true);
          const fail: GroupEvent["fail"] = (error, options) => {
            if (this.#unread[0] !== leased)
              throw new Error("the loop has gone on, so this event is acked already");
            failure = { error: describe(error), ...(options?.dead && { dead: true }) };
          };
          try {
            isLeft = true;
            yield { ...readEvent(leased), ack, fail } as GroupEvent<Data>;
            isLeft = false;
          } finally {
            if (isLeft && !isAcked) failure ??= LEFT;
            if (!failure) this.#handled.push(...this.#unread.splice(0, 1));
          }
        }
      } finally {
        clearInterval(timer);
        await this.#reporting;
        if (isLeft || !(await this.#persist(() => this.#endBatch(failure)))) await this.#endLoop(failure);
      }
    }
  }

  /** Waits for the next batch, and returns false if the loop is to end instead. */
  async #poll(): Promise<boolean> {
    const { signal, untilEnd, batch } = this.#options;
    const usualWait = signal || untilEnd ? SHORT_WAIT : LONG_WAIT;
    for (let wait = untilEnd ? 0 : usualWait; ; wait = usualWait) {
      const request = { max: batch, lease: this.#lease / 1000, wait: wait / 1000 };
      const route = `${this.#route}/poll`;
      const options = { wait, retryFor: 0 };
      const reply = await this.#persist(() => this.#server.call<Polled>("POST", route, request, options));
      if (!reply) return false;
      this.#reportedAt = performance.now();
      if (reply.skipped)
        this.#server.logger.warn(`${reply.skipped} events were dropped before ${this.#route} read them`);
      this.#unread = reply.messages;
      if (this.#unread.length > 0) return true;
      // An event that waits out its backoff, or is another reader's, may still come.
      if (untilEnd && (await this.#persist(() => this.#lag())) === 0) return false;
    }
  }

  async #lag(): Promise<number> {
    return (await this.#server.call<GroupInfo>("GET", this.#route, undefined, { retryFor: 0 })).lag;
  }

  /** Sends the acks so far and extends the other leases, unless that is under way. */
  #report(): Promise<void> {
    const report = async () => {
      await this.#sendAcks();
      const leased = [...this.#unread];
      const outcomes = await this.#settle("extend", leased, { lease: this.#lease / 1000 });
      leased.filter((_, at) => outcomes[at] !== "ok").forEach((event) => this.#lost.add(event));
    };
    this.#reporting ??= report()
      .catch((error: unknown) => this.#warn(error))
      .finally(() => {
        this.#reporting = undefined;
        this.#reportedAt = performance.now();
      });
    return this.#reporting;
  }

  #warn(error: unknown): void {
    this.#server.logger.warn(`cannot report on events, so they may come again: ${messageOf(error)}`);
  }

  async #endLoop(failure: Failure | undefined): Promise<void> {
    this.#retryFor = Math.min(LAST_RETRY_FOR, this.#server.retryFor);
    await this.#endBatch(failure).catch((error: unknown) => {
      // If the loop's body has thrown, the caller sees only that error. So this one is logged in any case.
      this.#warn(error);
      if (!isPassing(error)) throw error;
    });
  }

  async #endBatch(failure: Failure | undefined): Promise<true> {
    await this.#sendAcks();
    if (failure) await this.#settle("nack", this.#unread.slice(0, 1), failure);
    // Later events wait behind the one that has failed, which keeps a lone reader in order.
    await this.#settle("release", this.#unread.slice(failure ? 1 : 0));
    this.#unread = [];
    return true;
  }

  async #sendAcks(): Promise<void> {
    const handled = [...this.#handled];
    await this.#settle("ack", handled);
    this.#handled.splice(0, handled.length);
  }

  async #settle(verb: string, events: Leased[], fields = {}): Promise<Settled[]> {
    if (events.length === 0) return [];
    const request = { receipts: events.map((event) => event.receipt), late: true, ...fields };
    const route = `${this.#route}/${verb}`;
    const options = { retryFor: this.#retryFor };
    return (await this.#server.call<{ results: Settled[] }>("POST", route, request, options)).results;
  }

  /**
   * Makes a call, again and again through an outage: of any length, or with `untilEnd` for the client's `retryFor`.
   * Returns nothing if the signal aborts first.
   */
  async #persist<Reply>(call: () => Promise<Reply>): Promise<Reply | undefined> {
    const retryFor = this.#options.untilEnd ? this.#server.retryFor : Infinity;
    for (let giveUpAt; !this.#options.signal?.aborted;) {
      try {
        return await call();
      } catch (error) {
        const now = performance.now();
        if (!isPassing(error) || now >= (giveUpAt ?? now + retryFor)) throw error;
        if (!giveUpAt) this.#server.logger.warn(`cannot read events, and will keep trying: ${error.message}`);
        giveUpAt ??= now + retryFor;
        await sleep(RETRY_PAUSE);
      }
    }
    return undefined;
  }
}
