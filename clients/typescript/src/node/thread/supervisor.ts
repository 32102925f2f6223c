// The lease thread's main loop. It receives jobs, hands them to the runner, watches their deadlines, and drains.

import { sleep } from "../../durations.js";
import { isPassing, messageOf } from "../../errors.js";
import type { Delivery } from "../../replies.js";
import { type Logger, Server } from "../../server.js";
import { ACK, RELEASE, type Settlement } from "../../settlements.js";
import { Mark, type Setup, type ToRunner, type ToThread, clock } from "../protocol.js";
import { HeldJob } from "./held.js";
import { Isolation } from "./isolation.js";
import { Pace } from "./pace.js";
import { Reporter } from "./reporter.js";

/** How often deadlines are looked at. */
const TICK = 50;
/**
 * A receive that is dropped as it is answered costs its jobs an attempt. So each waits only this long, and a worker that
 * drains lets its last one end.
 */
const WAIT = 1000;
const RECEIVE_TIMEOUT = 10_000;
const MOST_RECEIVED = 10_000;
const RETRY_PAUSE = 250;
/** Each report of progress is a write, so a job's are sent at most this often. */
const PROGRESS_INTERVAL = 200;
/** How long a worker whose jobs have all ended tries to settle them. */
const TIME_TO_SETTLE = 10_000;

export class Supervisor {
  readonly #server: Server;
  readonly #reporter: Reporter;
  /** The jobs that are running or wait for a slot, by their numbers. */
  readonly #held = new Map<number, HeldJob>();
  readonly #pace = new Pace();
  readonly #isolation = new Isolation();
  #nextNumber = 0;
  #isDraining = false;
  /** When the runner was sent a knock that it has not answered yet. */
  #knockedAt: number | undefined;
  /** When the first lease will have missed an extension. Each tick renews this, unless the process stands still. */
  #overdueAt = Infinity;
  #progressAt = 0;
  /** Lets the main loop go on, if it waits for a change. */
  #wake = () => {};

  constructor(private readonly setup: Setup) {
    const log = (level: keyof Logger) => (message: string) => this.#post(["log", level, message]);
    const logger = { info: log("info"), warn: log("warn"), error: log("error") };
    this.#server = new Server({ ...setup.login, retryFor: 0, logger });
    this.#reporter = new Reporter(this.#server, () => this.#wake());
  }

  async run(): Promise<void> {
    this.setup.port.on("message", (message: ToThread) => this.#hear(message));
    setInterval(() => this.#tick(clock()), TICK);
    await this.#serve().catch((error: unknown) =>
      this.#post(["failed", (error as Error).name, messageOf(error)]),
    );
    while (this.#held.size > 0) await this.#change();
    const giveUpAt = clock() + TIME_TO_SETTLE;
    while (this.#reporter.unsettled.length > 0 && clock() < giveUpAt) await this.#change();
    // A job whose task has called `finish` is done if the task's transaction commits,
    // whether or not the worker reports it. So such jobs are left out of the count.
    const unsettled = this.#reporter.unsettled.filter((job) => !job.isFinishing).length;
    if (unsettled > 0)
      this.#post(["failed", "Unavailable", `could not settle the last jobs, so ${unsettled} may run again`]);
    this.#post(["drained"]);
  }

  async #serve(): Promise<void> {
    for (let isFailing = false; !this.#isDraining;) {
      const room = Math.min(this.#room(clock()), this.#pace.limit);
      try {
        await (room > 0 ? this.#receive(room) : this.#change());
        if (room > 0) isFailing = false;
      } catch (error) {
        if (!isPassing(error)) throw error;
        if (!isFailing)
          this.#server.logger.warn(`cannot receive jobs, and will keep trying: ${error.message}`);
        isFailing = true;
        await sleep(RETRY_PAUSE);
      }
    }
  }

  #change(): Promise<void> {
    return new Promise((resolve) => (this.#wake = resolve));
  }

  get #isIdle(): boolean {
    return this.#held.size === 0 && !this.#reporter.isSettling;
  }

  /** Returns how many jobs to ask for now. */
  #room(now: number): number {
    if (this.#isIdle) this.#isolation.noteIdle();
    // While reports do not get through, a receive could lease this worker's own jobs again.
    const isBehind = this.#reporter.isBehind(now) || now > this.#overdueAt;
    if (isBehind || this.#isolation.isOn || this.#knockedAt !== undefined) return 0;
    const ahead = this.#pace.ahead(now);
    const room = this.setup.concurrency + ahead - this.#held.size;
    if (ahead < this.setup.concurrency) return room >= ahead / 2 ? Math.min(room, MOST_RECEIVED) : 0;
    // Quick jobs come in batches of half the room, so that one is on its way while the other runs.
    const half = Math.floor((this.setup.concurrency + ahead) / 2);
    return room >= half ? half : 0;
  }

  async #receive(max: number): Promise<void> {
    const askedAt = clock();
    const request = { queues: this.setup.queues, max, wait: WAIT / 1000, worker: this.setup.name };
    const reply = await this.#server.callForText("POST", "/api/receive", request, {
      wait: WAIT,
      timeout: RECEIVE_TIMEOUT,
    });
    const { messages } = JSON.parse(reply) as { messages: Delivery[] };
    if (messages.length === 0) return;

    const deliveredAt = clock();
    const batch = { first: this.#nextNumber, marks: new Uint8Array(new SharedArrayBuffer(messages.length)) };
    const jobs = messages.map(
      (delivery) => new HeldJob(delivery, new Mark(batch, this.#nextNumber++), askedAt, deliveredAt),
    );
    const stale = jobs.filter((job) => job.isStale(deliveredAt));
    if (stale.length > 0) await this.#reporter.tryToExtend(stale);
    const now = clock();
    const { patience, isLoopSlow } = this.#pace;
    for (const [at, job] of jobs.entries()) {
      const delivery = messages[at] as Delivery;
      if (delivery.suspect && this.#takeOver(delivery, now)) {
        job.withdraw();
        continue;
      }
      const settlement = this.#settlementWithoutRunning(job, delivery, now);
      if (settlement) {
        job.withdraw();
        this.#reporter.settle(job, settlement);
      } else {
        job.startBy = now + Math.min(patience, job.longestWait(isLoopSlow));
        this.#held.set(job.mark.number, job);
        this.#overdueAt = Math.min(this.#overdueAt, job.overdueAt);
      }
    }
    this.#post(["jobs", { ...batch, reply, startBy: new Float64Array(jobs.map((job) => job.startBy)) }]);
    if (this.#pace.limit < Infinity) this.#knock(now);
  }

  /** Returns whether `delivery` is the next attempt of a job that is running here, which then goes on as that. */
  #takeOver(delivery: Delivery, now: number): boolean {
    const job = [...this.#held.values()].find((held) => held.isFollowedBy(delivery) && held.canGoOn(now));
    if (!job) return false;
    job.takeOver(delivery, now);
    this.#post(["receipt", job.mark.number, job.receipt]);
    return true;
  }

  /** Returns how to settle a job that has just arrived, if it is not to run here and now. */
  #settlementWithoutRunning(job: HeldJob, delivery: Delivery, now: number): Settlement | undefined {
    const ack = delivery.suspect && this.#reporter.ackBefore(delivery, now);
    if (ack) return ack;
    if (this.#isDraining || job.isStale(now)) return RELEASE;
    if (job.mustRunAlone) return this.#isolation.admit(this.#isIdle, now);
    if (!job.isLastAttempt) return undefined;
    // A job on its last attempt does not wait for a slot. It would die without having run if the worker were killed.
    this.#pace.pause(now);
    return this.#held.size >= this.setup.concurrency ? RELEASE : undefined;
  }

  #hear(message: ToThread): void {
    // A job that is no longer held was found done by a tick, or was given up and still reports.
    const job = (number: number) => this.#held.get(number);
    switch (message[0]) {
      case "done":
        for (const number of message[1]) this.#endRun(job(number), ACK);
        break;
      case "ended":
        this.#endRun(job(message[1]), { verb: message[2], fields: message[3] });
        break;
      case "progress":
        job(message[1])?.noteProgress(message[2]);
        break;
      case "finishing":
        job(message[1])?.noteFinishing();
        break;
      case "awake":
        this.#pace.noteAnswer(clock() - (this.#knockedAt ?? 0), message[1], this.setup.concurrency);
        this.#knockedAt = undefined;
        break;
      case "drain":
        this.#isDraining = true;
        for (const held of this.#held.values()) if (held.withdraw()) this.#end(held, RELEASE);
    }
    this.#wake();
  }

  #endRun(job: HeldJob | undefined, settlement: Settlement): void {
    if (!job) return;
    this.#pace.noteEnd(job.deliveredAt, clock());
    this.#end(job, settlement);
  }

  #end(job: HeldJob, settlement: Settlement): void {
    this.#held.delete(job.mark.number);
    this.#isolation.noteEnd(job.mark.number);
    this.#reporter.settle(job, settlement);
  }

  #tick(now: number): void {
    for (const job of this.#held.values()) this.#checkDeadlines(job, now);
    this.#isolation.checkDeadline(this.#held.keys(), now);

    const jobs = [...this.#held.values()].filter((job) => !job.refusal && !job.isFinishing);
    this.#overdueAt = jobs.reduce((first, job) => Math.min(first, job.overdueAt), Infinity);
    const isAnyDue = jobs.some((job) => job.extendAt <= now);
    const isProgressDue = now >= this.#progressAt && jobs.some((job) => job.progress);
    if (isProgressDue) this.#progressAt = now + PROGRESS_INTERVAL;
    for (const job of jobs) {
      // The leases that are halfway to being due share the request.
      const isDue = isAnyDue && job.extendAt <= now + job.interval / 2;
      if (isDue || (isProgressDue && job.progress)) this.#reporter.extend(job);
    }
    this.#wake();
  }

  #checkDeadlines(job: HeldJob, now: number): void {
    if (job.mark.isDone) return this.#endRun(job, ACK);
    const why = job.isToldToStop ? undefined : job.reasonToStop(now);
    if ((why || now > job.startBy) && job.withdraw()) {
      this.#end(job, RELEASE);
      this.#pace.noteGivenBack();
      this.#knock(now);
    } else if (why) {
      job.isToldToStop = true;
      this.#post(["stop", job.mark.number, why]);
    }
  }

  #knock(now: number): void {
    if (this.#knockedAt === undefined) this.#post(["knock"]);
    this.#knockedAt ??= now;
  }

  #post(message: ToRunner): void {
    this.setup.port.postMessage(message);
  }
}
