// Tells the server about the worker's jobs: extends their leases, and settles them.
//
// One request is in flight at a time, and all that gathers meanwhile shares the next. All is sent with `late` and
// repeated until it is answered, so work that went on through an outage is not done twice.

import { setImmediate } from "node:timers/promises";

import { sleep } from "../../durations.js";
import { DiskFull, Forbidden, Unauthorized, isPassing, messageOf } from "../../errors.js";
import type { Delivery, Settled } from "../../replies.js";
import type { Server } from "../../server.js";
import { type Entry, type Settlement, report } from "../../settlements.js";
import { clock } from "../protocol.js";
import type { HeldJob } from "./held.js";

const MOST_ENTRIES = 5000;
const MOST_CHARACTERS = 4 << 20;
const RETRY_PAUSE = 250;
/** A connection can die without a word, and an extension has to get through well within a lease. */
const TIMEOUT = 10_000;
/** How long an ack that came too late is remembered, in case the job's next attempt is on its way to this worker. */
const LATE_MEMORY = 10_000;

interface Ended extends Settlement {
  job: HeldJob;
}

const VERBS = ["ack", "nack", "release", "extend"] as const;

type Outcome = Settled | "locked" | undefined;
type Outcomes = Record<Entry["verb"], Outcome[]>;

function outcomesBy(of: (verb: Entry["verb"]) => Outcome[]): Outcomes {
  return Object.fromEntries(VERBS.map((verb) => [verb, of(verb)])) as Outcomes;
}

export class Reporter {
  readonly #toSettle: Ended[] = [];
  /** The settlements whose jobs an open transaction holds. They wait aside, and hold up nothing. */
  readonly #locked: Ended[] = [];
  readonly #toExtend = new Set<HeldJob>();
  #ackedTooLate: (Ended & { at: number })[] = [];
  #isReporting = false;
  #unansweredSince = Infinity;

  /** It calls `onReported` after each report that is answered. */
  constructor(
    private readonly server: Server,
    private readonly onReported: () => void,
  ) {}

  get isSettling(): boolean {
    return this.#toSettle.length > 0;
  }

  get unsettled(): HeldJob[] {
    return [...this.#toSettle, ...this.#locked].map(({ job }) => job);
  }

  /** Returns whether the server has been silent for so long that leases may have lapsed. */
  isBehind(now: number): boolean {
    return now > this.#unansweredSince + RETRY_PAUSE;
  }

  extend(job: HeldJob): void {
    this.#toExtend.add(job);
    void this.#reportAll();
  }

  /** Extends leases at once, in a request of their own. If that fails, they stay as they were. */
  async tryToExtend(jobs: HeldJob[]): Promise<void> {
    await this.#extend(jobs).catch(() => {});
  }

  settle(job: HeldJob, { verb, fields }: Settlement): void {
    this.#toExtend.delete(job);
    this.#toSettle.push({ job, verb, fields });
    void this.#reportAll();
  }

  /** Returns the ack of the attempt before `delivery`, if that has succeeded here after its lease had lapsed. */
  ackBefore(delivery: Delivery, now: number): Settlement | undefined {
    this.#ackedTooLate = this.#ackedTooLate.filter(({ at }) => now < at + LATE_MEMORY);
    const isIt = ({ verb, job }: Ended) => verb === "ack" && job.isFollowedBy(delivery) && job.canGoOn(now);
    return this.#toSettle.find(isIt) ?? this.#ackedTooLate.find(isIt);
  }

  async #reportAll(): Promise<void> {
    if (this.#isReporting) return;
    this.#isReporting = true;
    for (let isFailing = false; this.#toSettle.length > 0 || this.#toExtend.size > 0;) {
      // The runner's messages that have arrived together get to share a request.
      await setImmediate();
      this.#unansweredSince = Math.min(this.#unansweredSince, clock());
      try {
        await this.#report();
        isFailing = false;
        this.#unansweredSince = Infinity;
        this.onReported();
      } catch (error) {
        if (!isPassing(error)) throw error;
        if (!isFailing)
          this.server.logger.warn(`cannot report on jobs, and will keep trying: ${error.message}`);
        isFailing = true;
        await sleep(RETRY_PAUSE);
      }
    }
    this.#isReporting = false;
  }

  async #report(): Promise<void> {
    let characters = 0;
    const fits = ({ fields }: Ended) => (characters += fields.length) - fields.length < MOST_CHARACTERS;
    const ended = this.#toSettle.slice(0, MOST_ENTRIES).filter(fits);
    // A job's last progress has to arrive before the job ends.
    const withProgress = ended.map(({ job }) => job).filter((job) => job.progress);
    const jobs = [...this.#toExtend, ...withProgress].filter((job) => !job.isFinishing);
    for (let start = 0; start < jobs.length; start += MOST_ENTRIES) {
      await this.#extend(jobs.slice(start, start + MOST_ENTRIES));
    }
    this.#toExtend.clear();
    if (ended.length > 0) await this.#settle(ended);
    this.#toSettle.splice(0, ended.length);
  }

  async #extend(jobs: HeldJob[]): Promise<void> {
    const askedAt = clock();
    const sent = jobs.map((job) => ({ job, receipt: job.receipt, progress: job.progress }));
    const entries = jobs.map((job): Entry => ({
      verb: "extend",
      job,
      fields: job.progress ? `,"progress":${job.progress}` : "",
    }));
    const { extend: outcomes } = await this.#call(entries).catch((error: unknown) => {
      // Progress is dropped while the disk is full, so that the extensions get through.
      if (!(error instanceof DiskFull && sent.some(({ progress }) => progress))) throw error;
      return this.#call(entries.map((entry) => ({ ...entry, fields: "" })));
    });
    for (const [at, { job, receipt, progress }] of sent.entries()) {
      if (job.progress === progress) job.progress = undefined;
      const outcome = outcomes[at];
      // A job that has gone on as its next attempt meanwhile has another lease.
      if (job.receipt !== receipt) continue;
      if (outcome && outcome !== "locked") job.noteExtension(outcome, askedAt, clock());
      else job.extendAt = clock() + job.interval / 2;
    }
  }

  async #settle(ended: Ended[]): Promise<void> {
    const outcomes = await this.#call(ended);
    const next = { ack: 0, nack: 0, release: 0 };
    for (const one of ended) {
      const outcome = outcomes[one.verb][next[one.verb]++];
      if (outcome === "locked") {
        if (this.#locked.length === 0) setTimeout(() => this.#retryLocked(), RETRY_PAUSE);
        this.#locked.push(one);
      } else if (outcome === "lease_lost" && one.verb === "ack") {
        this.#ackedTooLate.push({ ...one, at: clock() });
        this.server.logger.warn(
          `${String(one.job)} has succeeded after its lease was lost, and may run again`,
        );
      }
    }
  }

  #retryLocked(): void {
    for (const one of this.#locked.splice(0)) this.settle(one.job, one);
  }

  /** Returns the outcome of each entry, by verb. An entry that the server refuses for good has none. */
  async #call(entries: Entry[]): Promise<Outcomes> {
    try {
      const reply = await this.server.callForText("POST", "/api/receive", report(entries), {
        timeout: TIMEOUT,
      });
      const { results } = JSON.parse(reply) as { results: Partial<Outcomes> };
      return outcomesBy((verb) => results[verb] ?? []);
    } catch (error) {
      if (isPassing(error)) throw error;
      // One entry, or the request's size at a proxy, may be at fault. The others should not run again for that.
      if (entries.length > 1 && !(error instanceof Unauthorized || error instanceof Forbidden)) {
        const half = entries.length >> 1;
        const [first, second] = [
          await this.#call(entries.slice(0, half)),
          await this.#call(entries.slice(half)),
        ];
        return outcomesBy((verb) => [...first[verb], ...second[verb]]);
      }
      this.server.logger.error(`a report has failed, so its jobs may run again: ${messageOf(error)}`);
      return outcomesBy((verb) => entries.filter((entry) => entry.verb === verb).map(() => undefined));
    }
  }
}
