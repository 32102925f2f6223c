import { unlessNotFound } from "./errors.js";
import type { BundleCounts, Member } from "./replies.js";
import { type Server, path } from "./server.js";

/** Gives a type to results: a task, as far as a bundle is concerned. */
export interface Returning<Result> {
  /** This field is only for the type checker, and is never set. */
  readonly resultType?: Result;
}

/**
 * @internal The latest bundles to which this process has sent members, by name, each with the sends that are under way.
 * The server may not know such a bundle yet, so a follower must neither overtake those sends nor take it for empty.
 */
export const joined = new Map<string, Set<Promise<unknown>>>();
const MOST_REMEMBERED = 10_000;

/** @internal Notes that `sending` adds members to a bundle. */
export function join(name: string, sending: Promise<unknown>): void {
  const sends = joined.get(name) ?? new Set();
  // A map keeps its order of insertion, so its first key is the one that was joined longest ago.
  joined.delete(name);
  joined.set(name, sends.add(sending));
  if (joined.size > MOST_REMEMBERED) joined.delete(joined.keys().next().value ?? "");
  const end = () => sends.delete(sending);
  sending.then(end, end);
}

/** A named set of jobs. Send its members with the option `bundle`, and then what waits for them with `after`. */
export class Bundle {
  /** @internal Whether a follower was let go because the bundle had no member. */
  wasEmpty = false;
  readonly #server: Server;

  /** @internal */
  constructor(
    server: Server,
    readonly name: string,
  ) {
    this.#server = server;
  }

  /** Counts the members by their states. */
  async counts(): Promise<BundleCounts> {
    const reply = await this.#read(
      this.#server.call<{ counts: BundleCounts }>("GET", path("bundles", this.name)),
    );
    return reply?.counts ?? { waiting: 0, leased: 0, done: 0, dead: 0, canceled: 0 };
  }

  /** Lists the members with their states and results, in the order of sending. */
  async members(): Promise<Member[]> {
    return (
      (await this.#read(this.#server.list<Member>(path("bundles", this.name, "results"), "results"))) ?? []
    );
  }

  /** Returns the results of the members that are done by now, in the order of sending. The task gives their type. */
  results<Result = unknown>(task?: Returning<Result>): Promise<Result[]>;
  async results(): Promise<unknown[]> {
    return doneResults(await this.members());
  }

  /** Cancels the members and followers that are not done, and returns how many. */
  async cancel(): Promise<number> {
    const call = this.#server.call<{ count: number }>(
      "POST",
      path("bundles", this.name, "cancel"),
      {},
      { once: true },
    );
    return (await this.#read(call))?.count ?? 0;
  }

  toJSON(): string {
    return this.name;
  }

  /** The server does not know a bundle that has had no member, so that counts as an empty one. */
  #read<Reply>(call: Promise<Reply>): Promise<Reply | undefined> {
    return joined.has(this.name) ? call : unlessNotFound(call);
  }
}

export function doneResults(members: Member[]): unknown[] {
  return members.filter((member) => member.state === "done").map((member) => member.result ?? null);
}
