// A job that the worker holds: its lease, and the deadlines that follow from that. Times are those of `clock`.
//
// An *exclusive* job has a key or is under its queue's `concurrency`, so its runs must not overlap.
//
// | when                                                             | the job                                       |
// | ---------------------------------------------------------------- | --------------------------------------------- |
// | its lease ends with no word from the server                      | runs on; it can be extended and settled late  |
// | it is exclusive, and that or its `timeout` is near               | is told to stop, so as to have ended by then  |
// | it is exclusive, and may have been delivered long ago            | starts only after an extension                |
// | its lease lapsed, and the next attempt comes to this same worker | runs on as that attempt                       |
// | an extension is refused, or its `timeout` passes                 | is told to stop                               |

import { parseDuration } from "../../durations.js";
import { type Delivery, type Settled, isLastAttempt } from "../../replies.js";
import type { Mark } from "../protocol.js";

/**
 * The longest time between extensions, even of a long lease. Extensions are how a cancel is noticed. And after an outage
 * the server keeps a lapsed job for its worker only briefly.
 */
const LONGEST_INTERVAL = 3000;
/** How long before its lease or its `timeout` ends an exclusive job is told to stop, unless a third of that is less. */
const LEASE_NOTICE = 2000;
const TIMEOUT_NOTICE = 800;
/** How long a job runs on after its lease was found lost. Its next attempt may be on its way here. */
const LAST_CHANCE = 250;
/** However short its `timeout` or its lease, a job needs this long to get to the runner. */
const SHORTEST_WAIT = 25;
/** With so many attempts, a job can afford to spend its second among others that may crash the worker. */
const ENOUGH_ATTEMPTS = 5;

type Terms = ReturnType<typeof termsOf>;

/** Returns what this thread needs of a delivery. The body is left out, so that it can be freed at once. */
function termsOf({ id, created_at, attempt, max_attempts, timeout, exclusive, suspect }: Delivery) {
  return { id, created_at, attempt, max_attempts, timeout, exclusive, suspect };
}

export class HeldJob {
  readonly queue: string;
  receipt: string;
  readonly interval: number;
  extendAt: number;
  /** The JSON of its latest progress, if the server does not have that yet. */
  progress: string | undefined;
  /** What the server has answered, if it has refused to extend the lease. */
  refusal: Settled | undefined;
  /** Whether its task's transaction has acked it, after which it is no longer extended. */
  isFinishing = false;
  isToldToStop = false;
  /** When it is given back, unless it has started. */
  startBy = Infinity;

  #terms: Terms;
  readonly #lease: number;
  readonly #timeout: number;
  readonly #timesOutAt: number;
  /** The earliest time at which the server can have begun or last extended the lease. */
  #renewedAt: number;
  #refusedAt = 0;

  constructor(
    delivery: Delivery,
    readonly mark: Mark,
    askedAt: number,
    readonly deliveredAt: number,
  ) {
    this.#terms = termsOf(delivery);
    this.queue = delivery.queue;
    this.receipt = delivery.receipt;
    this.#lease = lengthOf(delivery.lease);
    this.#timeout = lengthOf(delivery.timeout);
    this.#timesOutAt = deliveredAt + this.#timeout;
    this.interval = Math.min(LONGEST_INTERVAL, this.#lease / 3);
    // The worker may have been frozen while the delivery lay unread. That matters only to an exclusive job.
    this.#renewedAt = delivery.exclusive ? askedAt : deliveredAt;
    this.extendAt = this.#renewedAt + this.interval;
  }

  toString(): string {
    return `job ${JSON.stringify(this.#terms.id)} of queue ${JSON.stringify(this.queue)}`;
  }

  /** Returns how long the job can wait to start. One turn of a slow event loop may outlast a tenth of the timeout. */
  longestWait(isLoopSlow: boolean): number {
    return Math.max(SHORTEST_WAIT, Math.min(this.#timeout / (isLoopSlow ? 3 : 10), this.#lease / 6));
  }

  /** Returns whether it is exclusive, and so much of its lease may have passed that it must not start. */
  isStale(now: number): boolean {
    return this.#terms.exclusive === true && now - this.#renewedAt > this.#lease / 3;
  }

  /**
   * Whether it may have crashed a worker, and so has to run alone. Most workers that vanish were killed for no fault of
   * their jobs, and running all of those alone would take long. So a job gets one more chance among others.
   */
  get mustRunAlone(): boolean {
    const { suspect, attempt, max_attempts } = this.#terms;
    return suspect === true && !(attempt <= 2 && (max_attempts < 0 || max_attempts >= ENOUGH_ATTEMPTS));
  }

  get isLastAttempt(): boolean {
    return isLastAttempt(this.#terms);
  }

  /** When a whole interval will have passed since its extension was due. */
  get overdueAt(): number {
    return this.extendAt + this.interval;
  }

  /** Makes sure that the runner will not start the job. Returns false if it has already. */
  withdraw(): boolean {
    this.startBy = Infinity;
    return this.mark.claim();
  }

  noteProgress(progress: string): void {
    this.progress = progress;
  }

  noteFinishing(): void {
    this.isFinishing = true;
  }

  noteExtension(outcome: Settled, askedAt: number, now: number): void {
    this.extendAt = askedAt + this.interval;
    if (outcome === "ok") {
      this.#renewedAt = askedAt;
    } else if (!this.isFinishing) {
      this.refusal = outcome;
      this.#refusedAt = now;
    }
  }

  isFollowedBy(next: Delivery): boolean {
    const { id, created_at, attempt } = this.#terms;
    return (
      next.id === id &&
      next.queue === this.queue &&
      next.created_at === created_at &&
      next.attempt === attempt + 1
    );
  }

  /** Whether its work still counts after its lease has lapsed. That of an attempt that has timed out does not. */
  canGoOn(now: number): boolean {
    return (
      !this.isToldToStop &&
      !this.isFinishing &&
      now < this.#timesOutAt - Math.min(this.interval, this.#timeout / 3)
    );
  }

  /** Goes on under the lease of its own next attempt. */
  takeOver(next: Delivery, now: number): void {
    this.#terms = termsOf(next);
    this.receipt = next.receipt;
    this.refusal = undefined;
    // The delivery may have lain unread for longer than its own lease.
    this.extendAt = now;
  }

  reasonToStop(now: number): string | undefined {
    const { exclusive, timeout } = this.#terms;
    const notice = exclusive ? Math.min(TIMEOUT_NOTICE, this.#timeout / 3) : 0;
    // The server's timeout comes a moment before ours, and its refusal then means the same.
    if (now >= this.#timesOutAt - (this.refusal === "lease_lost" ? this.interval : notice)) {
      return `it has reached its timeout of ${timeout}`;
    }
    if (this.refusal === "gone") return "it was canceled";
    if (this.refusal && (exclusive || now >= this.#refusedAt + LAST_CHANCE)) return "its lease was lost";
    // A job that its task's transaction has locked cannot be given to anybody else.
    if (
      exclusive &&
      !this.isFinishing &&
      now >= this.#renewedAt + this.#lease - Math.min(LEASE_NOTICE, this.#lease / 3)
    ) {
      return "its lease could not be extended, and the next job must not overlap it";
    }
    return undefined;
  }
}

/** The last duration that was read. Nearly all jobs have the same, and reading it takes as long as the rest of a job. */
let last = { text: "none", length: Infinity };

function lengthOf(text: string | undefined): number {
  if (text === undefined) return Infinity;
  if (text !== last.text) last = { text, length: parseDuration(text) ?? Infinity };
  return last.length;
}
