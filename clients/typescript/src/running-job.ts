import { type Returning, doneResults } from "./bundle.js";
import { Canceled } from "./errors.js";
import { isLongerThan, stringify } from "./json.js";
import { type Delivery, type Member, isLastAttempt } from "./replies.js";
import { type Server, path } from "./server.js";
import * as transactions from "./transactions.js";

const MOST_PROGRESS_BYTES = 4096;

/** Whoever holds a running job's lease: a worker, or a test. */
export interface Holder {
  /** Takes in any word that a job should stop, even while the event loop is blocked. */
  catchUp(): void;
  reportProgress(job: RunningJob, progress: string): void;
  noteFinishing(job: RunningJob): void;
}

/** One attempt of a job. A task gets it after its arguments. */
export class RunningJob {
  readonly id: string;
  readonly queue: string;
  readonly task: string;
  readonly headers: Record<string, string>;
  readonly key: string | undefined;
  /** The number of this attempt, from 1. */
  readonly attempt: number;
  readonly isLastAttempt: boolean;
  /** The name of the bundle of which the job is a member. */
  readonly bundle: string | undefined;

  /** @internal Why the task should stop, once it should. */
  whyCanceled: Canceled | undefined;
  /** @internal Whether the task has called `finish`. */
  hasFinished = false;
  readonly #delivery: Delivery;
  readonly #server: Server;
  readonly #holder: Holder;
  /** This is made only for a task that asks for its signal, since it costs more than all the rest of a job. */
  #controller: AbortController | undefined;
  #progress: string | undefined;

  /** @internal */
  constructor(server: Server, delivery: Delivery, holder: Holder) {
    this.id = delivery.id;
    this.queue = delivery.queue;
    this.headers = delivery.headers ?? {};
    this.task = this.headers.task ?? "";
    this.key = delivery.key ?? undefined;
    this.attempt = delivery.attempt;
    this.isLastAttempt = isLastAttempt(delivery);
    this.bundle = delivery.bundle;
    this.#delivery = delivery;
    this.#server = server;
    this.#holder = holder;
  }

  /**
   * Aborts when the task should stop: its job is canceled, out of time, or no longer this worker's. Pass it to `fetch`
   * and the like. In a loop that blocks, call `job.signal.throwIfAborted()`.
   */
  get signal(): AbortSignal {
    this.#holder.catchUp();
    this.#controller ??= new AbortController();
    if (this.whyCanceled) this.#controller.abort(this.whyCanceled);
    return this.#controller.signal;
  }

  /** @internal */
  get delivery(): Delivery {
    return this.#delivery;
  }

  /** @internal Whether the task may have cut its work short, because it has had a signal that has aborted. */
  get mayHaveStopped(): boolean {
    return this.#controller?.signal.aborted ?? false;
  }

  /** Stores how far the job has got, as JSON of up to 4 KiB. It does not wait for the server, so call it freely. */
  progress(progress: unknown): Promise<void> {
    const text = stringify("progress", progress);
    if (isLongerThan(MOST_PROGRESS_BYTES, text))
      throw new TypeError("the progress is over 4 KiB of JSON; report less");
    if (text !== this.#progress) this.#holder.reportProgress(this, (this.#progress = text));
    return Promise.resolve();
  }

  /** Returns the results of the done jobs that this one has waited for, in order. The task gives their type. */
  bundleResults<Result = unknown>(task?: Returning<Result>): Promise<Result[]>;
  async bundleResults(): Promise<unknown[]> {
    const members = (name: string) => this.#server.list<Member>(path("bundles", name, "results"), "results");
    return doneResults((await Promise.all((this.#delivery.after ?? []).map(members))).flat());
  }

  /**
   * Marks the job as done in `conn`'s transaction, so that the task's writes commit once.
   *
   * Call it last in the transaction, since the lease is not extended from then on. It throws `LeaseLost` if the job is
   * canceled or another worker's. From here on the transaction alone decides whether the job is done, and its result
   * is `result`, whatever the task returns.
   */
  async finish(conn: transactions.Connection, result?: unknown): Promise<void> {
    if (conn === undefined)
      throw new TypeError("`finish` takes the pg client whose transaction the task is in");
    const isInSql = transactions.isUsed(conn);
    const text = stringify("result", result);
    this.hasFinished = true;
    this.#holder.noteFinishing(this);
    const { queue, receipt } = this.#delivery;
    if (!isInSql) {
      const ack = `{"queue":${JSON.stringify(queue)},"receipt":${JSON.stringify(receipt)},"result":${text}}`;
      await this.#server.call("POST", "/api/commit", `{"ack":[${ack}],"late":true}`);
      return;
    }
    // The worker reports nothing more of a job that this transaction locks.
    const progress = this.#progress;
    if (progress)
      await transactions.execute(this.#server, conn, transactions.EXTEND, [{ queue, receipt, progress }]);
    await transactions.execute(this.#server, conn, transactions.ACK, [{ queue, receipt, result: text }]);
  }

  /** @internal */
  throwIfCanceled(): void {
    this.#holder.catchUp();
    if (this.whyCanceled) throw this.whyCanceled;
  }

  /** @internal */
  cancel(why: string): void {
    this.whyCanceled ??= new Canceled(why);
    this.#controller?.abort(this.whyCanceled);
  }
}
