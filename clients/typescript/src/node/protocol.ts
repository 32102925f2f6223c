// A worker has two halves. The *runner* runs tasks, on the thread that has called `app.work()`. The *lease thread* does
// all that involves the server, so leases are extended and finished jobs are acked even while a task blocks the runner.
//
// The lease thread hands over each batch of jobs with a byte of shared memory for each. Whichever half first changes
// that byte has the job: the runner to start it, or the lease thread to give it back. So a job that waits behind a
// blocked runner can go to another worker, and is never started here as well.
//
// The runner also marks in that byte a job that is done and has nothing else to report. It can then name many such jobs
// in one message, and if the next job blocks it before that, the lease thread still finds them.

import type { MessagePort } from "node:worker_threads";

import type { Logger, Login } from "../server.js";
import type { Settlement } from "../settlements.js";

export interface Setup {
  port: MessagePort;
  login: Login;
  queues: readonly string[];
  concurrency: number;
  name: string;
}

export interface Batch {
  /** The server's reply. Parsing it again takes less time than copying its objects between threads. */
  reply: string;
  /** The number by which both halves know its first job. The others follow on. */
  first: number;
  marks: Uint8Array;
  /** The runner does not start a job after its time here, since it may have been frozen past the lease. */
  startBy: Float64Array;
}

export type ToRunner =
  | [kind: "jobs", batch: Batch]
  /** The job's task should stop. */
  | [kind: "stop", number: number, why: string]
  /** The job's lease has lapsed, and it goes on as its next attempt. */
  | [kind: "receipt", number: number, receipt: string]
  /** No more jobs come until the runner answers that it is `awake`, which it does from its event loop. */
  | [kind: "knock"]
  | [kind: "log", level: keyof Logger, message: string]
  /** The worker has to shut down, for the error of this class. */
  | [kind: "failed", name: string, message: string]
  /** The lease thread has drained, and has nothing more to say. */
  | [kind: "drained"];

export type ToThread =
  | [kind: "ended", number: number, verb: Settlement["verb"], fields: string]
  /** These jobs are marked as done. */
  | [kind: "done", numbers: number[]]
  | [kind: "progress", number: number, progress: string]
  /** The task is acking the job in its own transaction. */
  | [kind: "finishing", number: number]
  /** The answer to a knock, with how long tasks have lately held the thread as they started. */
  | [kind: "awake", startDuration: number]
  /** The runner starts no more jobs. */
  | [kind: "drain"];

const WAITING = 0;
const CLAIMED = 1;
const DONE = 2;

/** One job's byte of the shared memory. */
export class Mark {
  readonly #marks: Uint8Array;
  readonly #index: number;

  constructor(
    batch: Pick<Batch, "first" | "marks">,
    readonly number: number,
  ) {
    this.#marks = batch.marks;
    this.#index = number - batch.first;
  }

  /** Takes the job for the calling half, and returns false if either half has taken it before. */
  claim(): boolean {
    return Atomics.compareExchange(this.#marks, this.#index, WAITING, CLAIMED) === WAITING;
  }

  setDone(): void {
    Atomics.store(this.#marks, this.#index, DONE);
  }

  get isDone(): boolean {
    return Atomics.load(this.#marks, this.#index) === DONE;
  }
}

/** Returns milliseconds by a steady clock that all threads share. */
export function clock(): number {
  const [seconds, nanoseconds] = process.hrtime();
  return seconds * 1e3 + nanoseconds / 1e6;
}
