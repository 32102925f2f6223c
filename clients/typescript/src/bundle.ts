import { unlessNotFound } from "./errors.js";
import type { BundleCounts, Member } from "./replies.js";
import { type Server, path } from "./server.js";

/** Gives a type to results: a task, as far as a bundle is concerned. */
export interface Returning<Result> {
  /** This field is only for the type checker, and is never set. */
  readonly resultType?: Result;
}

/** A named set of jobs. Send its members with the option `bundle`, and then what waits for them with `after`. */
export class Bundle {
  /** @internal Whether members have been sent with this object. They may not have been committed yet. */
  hasMembers = false;
  /** @internal The sends of members that are under way. A follower must not overtake them. */
  readonly sends = new Set<Promise<unknown>>();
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
    return this.hasMembers ? call : unlessNotFound(call);
  }
}

export function doneResults(members: Member[]): unknown[] {
  return members.filter((member) => member.state === "done").map((member) => member.result ?? null);
}
