import type { WireBody } from "./bodies.js";
import { type Duration, milliseconds } from "./durations.js";
import { JobCanceled, JobFailed, NotFound, ResultTimeout, Unavailable, unlessNotFound } from "./errors.js";
import { checkNames } from "./options.js";
import { type Message, type Sent, readMessage } from "./replies.js";
import { Server, path, query } from "./server.js";

export interface ResultOptions {
  /** How long to wait before throwing `ResultTimeout`. By default there is no limit. */
  timeout?: Duration | undefined;
  /** Ends the wait when it aborts. The job goes on. */
  signal?: AbortSignal | undefined;
}

/** Proxies close a connection that is silent for a minute. */
const LONGEST_WAIT = 25_000;

/** A job that has been sent. To find it again later, keep its `id`, and give that to its task's `job`. */
export class Job<Result = unknown> {
  readonly task: string;
  readonly queue: string;
  readonly id: string;
  /** Whether the send stored nothing, because the queue had a job with that `id` already. */
  readonly duplicate: boolean;
  readonly #server: Server;

  /** @internal */
  constructor(server: Server, task: string, sent: Pick<Sent, "queue" | "id" | "duplicate">) {
    this.#server = server;
    this.task = task;
    this.queue = sent.queue;
    this.id = sent.id;
    this.duplicate = sent.duplicate;
  }

  /** Waits for the job to end, through retries and restarts. Throws `JobFailed` if it is dead or canceled. */
  async result(options: ResultOptions = {}): Promise<Result> {
    checkNames(options, ["timeout", "signal"]);
    const { timeout, signal } = options;
    const cannotEnd = timeout === undefined && Server.standIn?.workers === 0;
    const ends =
      performance.now() +
      (cannotEnd ? 0 : timeout === undefined ? Infinity : milliseconds("timeout", timeout));
    for (;;) {
      const wait = Math.max(0, Math.min(ends - performance.now(), LONGEST_WAIT));
      const message = await this.#read(wait, { retryFor: wait, signal }).catch((error: unknown) => {
        if (!(error instanceof Unavailable) || performance.now() >= ends) throw error;
      });
      if (!message) continue;
      const { state, lastError, replacedBy, waiting } = message;
      const job = `job ${this.id} of task \`${this.task}\``;
      if (state === "done") return (message.result ?? null) as Result;
      if (state === "dead") throw new JobFailed(`${job} is dead: ${lastError}`);
      if (state === "canceled")
        throw new JobCanceled(`${job} was ${replacedBy ? `replaced by ${replacedBy}` : "canceled"}`);
      if (cannotEnd) throw new Error(`${job} has not ended; in a test, call \`pond.run()\` first`);
      if (performance.now() >= ends) {
        const why = lastError
          ? `. Its last attempt failed: ${lastError}`
          : waiting
            ? `: ${waiting.detail}`
            : "";
        throw new ResultTimeout(`${job} is still ${state}${why}`);
      }
    }
  }

  /** Returns the job as it is now, with its `state`, `progress`, `attempts` and `result`. */
  status(): Promise<Message<Result>> {
    return this.#read(0) as Promise<Message<Result>>;
  }

  /** Cancels the job, even while it runs. Returns false if it was done or canceled already. */
  async cancel(): Promise<boolean> {
    const route = path("queues", this.queue, "cancel");
    return (await this.#server.call<{ count: number }>("POST", route, { ids: [this.id] })).count > 0;
  }

  /** Makes the job ready now, if it is delayed or dead. A dead one gets all its attempts again. */
  async retry(): Promise<void> {
    await this.#server.call(
      "POST",
      path("queues", this.queue, "messages", this.id, "retry"),
      {},
      { once: true },
    );
  }

  async #read(wait: number, options = {}): Promise<Message> {
    const route = path("queues", this.queue, "messages", this.id) + query({ wait: `${Math.ceil(wait)}ms` });
    const wire = await unlessNotFound(
      this.#server.call<WireBody>("GET", route, undefined, { wait, ...options }),
    );
    if (!wire) {
      throw new NotFound(
        `queue "${this.queue}" has no job "${this.id}". It may have been sent to another queue, or in a transaction ` +
          "that has not committed. Or it has ended and is no longer kept: by default, a job with a result stays for " +
          "a day, and one without for 1,000 more jobs",
      );
    }
    const message = readMessage(this.queue, wire);
    if (message.headers.task !== this.task)
      throw new NotFound(`job "${this.id}" is not one of task \`${this.task}\``);
    return message;
  }
}
