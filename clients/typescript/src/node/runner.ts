// The half of a worker that runs tasks. protocol.ts says how it works with the other.

import { AsyncResource } from "node:async_hooks";
import { type MessagePort, receiveMessageOnPort } from "node:worker_threads";

import type { App } from "../app.js";
import { attempt, fail, nameOf, passOn } from "../attempts.js";
import * as errors from "../errors.js";
import type { Delivery } from "../replies.js";
import { type Holder, RunningJob } from "../running-job.js";
import { ACK, RELEASE, type Settlement, nack } from "../settlements.js";
import { type Batch, Mark, type ToRunner, type ToThread, clock } from "./protocol.js";

/** How long a task has to end after its signal aborts. A promise cannot be ended from outside, so it is then left. */
const TIME_TO_STOP = 2500;
const RESOLVED = Promise.resolve();
const SHUTDOWN = "the worker is shutting down";

interface Waiting extends Batch {
  deliveries: Delivery[];
  /** The index of the next job to start. */
  next: number;
}

/** A job that has started, and its link to the lease thread. */
class Run implements Holder {
  readonly job: RunningJob;
  giveUp: NodeJS.Timeout | undefined;
  /** Whether the job has sent the lease thread a message, which its end must not overtake. */
  hasReported = false;

  constructor(
    private readonly runner: Runner,
    readonly mark: Mark,
    delivery: Delivery,
  ) {
    this.job = new RunningJob(runner.app.server, delivery, this);
  }

  catchUp(): void {
    this.runner.catchUp();
  }

  reportProgress(_: RunningJob, progress: string): void {
    this.hasReported = true;
    this.runner.post(["progress", this.mark.number, progress]);
  }

  noteFinishing(): void {
    this.runner.post(["finishing", this.mark.number]);
    this.runner.catchUp();
  }
}

export class Runner {
  /** Settles once the worker has shut down. It rejects if that was for an error. */
  readonly ended: Promise<void>;
  readonly #waiting: Waiting[] = [];
  readonly #running = new Map<number, Run>();
  /** The numbers of the jobs that are marked as done, and not yet named to the lease thread. */
  readonly #done: number[] = [];
  #isDraining = false;
  #isDrained = false;
  #error: Error | undefined;
  #isAboutToAdvance = false;
  /** When the last job started, until the thread is free again. */
  #startedAt: number | undefined;
  /**
   * How long a start has lately held the thread. A slow start raises it at once. Each quick one, and each knock,
   * halves it.
   */
  #startDuration = 0;
  #end = () => {};
  /** The async context in which the worker was started. No task's own context may reach another task. */
  readonly #context = new AsyncResource("millpond");

  constructor(
    readonly app: App,
    private readonly port: MessagePort,
    private readonly concurrency: number,
  ) {
    this.ended = new Promise((resolve, reject) => {
      this.#end = () => (this.#error ? reject(this.#error) : resolve());
    });
    port.on("message", (message: ToRunner) => this.#hear(message));
  }

  get running(): number {
    return this.#running.size;
  }

  post(message: ToThread): void {
    this.port.postMessage(message);
  }

  /** Reads the lease thread's messages at once. A task calls this, so nothing that it does may start another. */
  catchUp(): void {
    for (let next; (next = receiveMessageOnPort(this.port));) {
      const message = next.message as ToRunner;
      this.#context.runInAsyncScope(() => this.#hear(message));
    }
  }

  /** Lets the running jobs end, and gives the others back. */
  drain(): void {
    this.#isDraining = true;
    this.post(["drain"]);
  }

  /** Stops the running jobs, and gives them back. */
  stopAll(): void {
    for (const run of this.#running.values()) this.#stop(run, SHUTDOWN);
  }

  /** Ends the worker after its lease thread has died. The running jobs will lapse. */
  abandon(error: Error): void {
    this.#error ??= error;
    this.#isDraining = this.#isDrained = true;
    this.stopAll();
    this.#advance();
  }

  #hear(message: ToRunner): void {
    switch (message[0]) {
      case "jobs": {
        const { messages } = JSON.parse(message[1].reply) as { messages: Delivery[] };
        this.#waiting.push({ ...message[1], deliveries: messages, next: 0 });
        return this.#advance();
      }
      case "stop": {
        const run = this.#running.get(message[1]);
        return run && this.#stop(run, message[2]);
      }
      case "receipt": {
        const run = this.#running.get(message[1]);
        if (run) run.job.delivery.receipt = message[2];
        return;
      }
      case "knock":
        return void setImmediate(() => {
          this.post(["awake", this.#startDuration]);
          this.#startDuration /= 2;
        });
      case "log":
        return this.app.server.logger[message[1]](message[2]);
      case "failed": {
        const Kind =
          Object.values(errors.BY_CODE).find((it) => it?.name === message[1]) ?? errors.MillpondError;
        this.#error ??= new Kind(message[2]);
        return this.drain();
      }
      case "drained":
        this.#isDrained = true;
        return this.#advance();
    }
  }

  /**
   * Starts the next job once every promise that can go on has done so, which is when a tick that a microtask has asked
   * for comes. The next job may block the thread, so the last must have had its chance to end first.
   */
  #advance(): void {
    if (this.#isAboutToAdvance) return;
    this.#isAboutToAdvance = true;
    void RESOLVED.then(() => process.nextTick(() => this.#context.runInAsyncScope(() => this.#startOne())));
  }

  #startOne(): void {
    const now = clock();
    if (this.#startedAt !== undefined)
      this.#startDuration = Math.max(now - this.#startedAt, this.#startDuration / 2);
    this.#startedAt = undefined;
    this.#isAboutToAdvance = false;
    if (this.#isDrained && this.#running.size === 0) this.#end();
    if (this.#isDraining || this.#running.size >= this.concurrency) return;
    for (let batch; (batch = this.#waiting[0]);) {
      const mark = new Mark(batch, batch.first + batch.next);
      const startBy = batch.startBy[batch.next] ?? 0;
      const delivery = batch.deliveries[batch.next++];
      if (!delivery) {
        this.#waiting.shift();
      } else if (now <= startBy && mark.claim()) {
        this.#startedAt = now;
        this.#advance();
        return void this.#run(new Run(this, mark, delivery));
      }
    }
  }

  async #run(run: Run): Promise<void> {
    const { app } = this;
    const { job } = run;
    const task = app.tasks.get(job.task);
    this.#running.set(run.mark.number, run);
    let settlement;
    try {
      settlement = task?.handler ? await attempt(app, task, job) : passOn(job, app.server.logger);
    } catch (error) {
      settlement = job.whyCanceled?.message === SHUTDOWN ? RELEASE : fail(job, error, app.server.logger);
    }
    this.#settle(run, settlement);
  }

  #stop(run: Run, why: string): void {
    if (run.giveUp) return;
    run.giveUp = setTimeout(() => {
      const error = `the task has not stopped, although ${why}; pass \`job.signal\` to what it waits for`;
      this.app.server.logger.error(`${nameOf(run.job)} is given up, and may still be running: ${error}`);
      this.#settle(run, why === SHUTDOWN ? RELEASE : nack(error));
    }, TIME_TO_STOP);
    run.job.cancel(why);
  }

  /** Reports a job's end before the next starts, since that one may block the thread. */
  #settle(run: Run, settlement: Settlement): void {
    const { mark } = run;
    if (!this.#running.delete(mark.number)) return;
    clearTimeout(run.giveUp);
    if (settlement === ACK && !run.hasReported) {
      mark.setDone();
      if (this.#done.push(mark.number) === 1) setImmediate(() => this.post(["done", this.#done.splice(0)]));
    } else {
      this.post(["ended", mark.number, settlement.verb, settlement.fields]);
    }
    this.#advance();
  }
}
