// The module `millpond/testing`: a server for one test, which shows what was sent, and runs jobs in the test itself.

import "./index.js";

import type { App } from "../app.js";
import { attempt, fail } from "../attempts.js";
import { joined } from "../bundle.js";
import { Client } from "../client/index.js";
import { sleep } from "../durations.js";
import { InUse, JobFailed, messageOf, unlessNotFound } from "../errors.js";
import type { Delivery, Message } from "../replies.js";
import { RunningJob } from "../running-job.js";
import { Server, type StandIn, path } from "../server.js";
import type { Entry } from "../settlements.js";
import type { AnyTask, Task } from "../task.js";
import { type Process, serve } from "./serve.js";

/** A task can hold the test for as long as a debugger likes, and nothing extends its lease. */
const LEASE = "1d";
/** The server looks each second for members that were finished in SQL. */
const TIME_TO_NOTICE = 5000;

export interface PondOptions {
  /** The URL of an empty database. Without it the server is in memory, and a job with a `conn` is sent at once. */
  postgres?: string | undefined;
}

export interface RunOptions {
  /** Whether a job may end up dead. By default `run` then throws. */
  allowDead?: boolean | undefined;
  /** The most attempts to run: 1,000 by default. */
  limit?: number | undefined;
}

/** A job that was sent, as it is now, with its task's name and its arguments. */
export type SentJob<Args = unknown> = Message & { task: string; args: Args };

/** A new server, to which every `App` and `Client` of this process goes until it is closed. */
export class Pond {
  readonly url: string;
  readonly client = new Client();
  readonly #app: App;
  readonly #process: Process;
  readonly #standIn: StandIn;
  #hasFinishedInSql = false;

  /** Starts a server. `run` uses the tasks of `app`. */
  static async start(app: App, options: PondOptions = {}): Promise<Pond> {
    if (!(app?.server instanceof Server))
      throw new TypeError("`Pond.start` takes the `App` whose tasks it is to run");
    const process = await serve(options.postgres);
    if (!Server.standIn) return new Pond(app, process, options.postgres !== undefined);
    await process.stop();
    throw new Error(
      "another pond is open in this process; close it first, and run a file's tests one at a time",
    );
  }

  private constructor(app: App, process: Process, takesConnections: boolean) {
    // An earlier test may have used the same names for its bundles.
    joined.clear();
    this.url = process.url;
    this.#app = app;
    this.#process = process;
    const server = new Server({ url: process.url, token: "", caCert: "" });
    this.#standIn = Server.standIn = { server, takesConnections, workers: 0, sent: [] };
  }

  async close(): Promise<void> {
    if (Server.standIn === this.#standIn) Server.standIn = undefined;
    await this.#process.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Returns the jobs that this process has sent, in order, or those of one task. Uncommitted ones are left out. */
  async sent<Args, Result, Parsed>(task?: Task<Args, Result, Parsed>): Promise<SentJob<Args>[]> {
    const jobs = [];
    for (const { queue, id } of this.#standIn.sent) {
      const message = await unlessNotFound(this.client.message(queue, id));
      const name = message?.headers.task;
      if (name && name === (task?.name ?? name))
        jobs.push({ ...message, task: name, args: message.json<Args>() });
    }
    return jobs;
  }

  /**
   * Runs jobs one by one until none is left, and returns how many attempts have run. When no job is ready, the one that
   * is due next runs at once, so delays and backoff take no time.
   */
  async run({ allowDead = false, limit = 1000 }: RunOptions = {}): Promise<number> {
    const errors = new Map<string, { job: RunningJob; error: unknown }>();
    let count = 0;
    for (let delivery; (delivery = await this.#next()); count++) {
      const reports: Entry[] = [];
      const job = this.#runningJob(delivery, reports);
      const task = this.#taskOf(job);
      if (count === limit) {
        const advice = "see whether a task snoozes, fails or sends itself for ever, or raise `limit`";
        throw new Error(`jobs are left after ${limit} attempts, the next of \`${job.task}\`; ${advice}`);
      }
      const settlement = await attempt(this.#app, task, job).catch((error: unknown) => {
        errors.set(JSON.stringify([job.queue, job.id]), { job, error });
        return fail(job, error);
      });
      for (const { verb, fields } of [...reports.slice(-1), settlement]) {
        const request = `{"receipts":["${delivery.receipt}"],"late":true${fields}}`;
        await this.#standIn.server.call("POST", path("queues", delivery.queue, verb), request);
      }
    }
    for (const { job, error } of allowDead ? [] : errors.values()) {
      if ((await this.client.message(job.queue, job.id)).state !== "dead") continue;
      const dead = `a job of task \`${job.task}\` is dead after attempt ${job.attempt}: ${messageOf(error)}`;
      throw new JobFailed(`${dead}. If the test expects that, pass { allowDead: true }`, { cause: error });
    }
    return count;
  }

  #runningJob(delivery: Delivery, reports: Entry[]): RunningJob {
    return new RunningJob(this.#standIn.server, delivery, {
      catchUp() {},
      reportProgress: (_, progress) =>
        reports.push({ verb: "extend", job: delivery, fields: `,"progress":${progress}` }),
      noteFinishing: (job) =>
        (this.#hasFinishedInSql ||= this.#standIn.takesConnections && job.bundle !== undefined),
    });
  }

  #taskOf(job: RunningJob): AnyTask {
    const task = this.#app.tasks.get(job.task);
    if (task?.handler) return task;
    throw new Error(
      `queue "${job.queue}" has a job of task "${job.task}", which has no function; import its module`,
    );
  }

  /** Leases the next job that is ready or can be made ready. */
  async #next(): Promise<Delivery | undefined> {
    const queues = await this.#queues();
    let delivery = await this.#receive(queues);
    while (!delivery && ((await this.#awaitFollowers(queues)) || (await this.#hasten(queues)))) {
      delivery = await this.#receive(queues);
    }
    // A job can have fallen due by itself between the last receive and the look at the times.
    return delivery ?? this.#receive(queues);
  }

  /** Returns the queues that a worker would serve, and any other that begins with a job of the app's tasks. */
  async #queues(): Promise<string[]> {
    const names = [];
    for (const { name, paused } of await this.client.queues()) {
      const [first] = this.#app.queues.includes(name) ? [] : await this.client.messages(name, { limit: 1 });
      const isServed =
        this.#app.queues.includes(name) || this.#app.tasks.get(first?.headers.task ?? "")?.handler;
      if (isServed && !paused) names.push(name);
    }
    return names;
  }

  async #receive(queues: string[]): Promise<Delivery | undefined> {
    for (const queue of queues) {
      const request = { queues: [queue], lease: LEASE, worker: "test" };
      const { messages } = await this.client.request<{ messages: Delivery[] }>(
        "POST",
        "/api/receive",
        request,
      );
      if (messages[0]) return messages[0];
    }
    return undefined;
  }

  async #scheduled(queues: string[], limit: number): Promise<Message[]> {
    return (
      await Promise.all(queues.map((queue) => this.client.messages(queue, { state: "scheduled", limit })))
    ).flat();
  }

  /** Waits for the server to notice members that were finished in SQL. Returns whether there were any. */
  async #awaitFollowers(queues: string[]): Promise<boolean> {
    if (!this.#hasFinishedInSql) return false;
    this.#hasFinishedInSql = false;
    const isOver = async (bundle: string) => {
      const { waiting, leased } = await this.#app.bundle(bundle).counts();
      return waiting + leased === 0;
    };
    const isFree = async ({ after = [], deliverAt }: Message) =>
      !deliverAt && (await Promise.all(after.map(isOver))).every(Boolean);
    // A follower that a dead member holds never moves.
    for (const giveUpAt = performance.now() + TIME_TO_NOTICE; performance.now() < giveUpAt; await sleep(20)) {
      if (!(await Promise.all((await this.#scheduled(queues, Infinity)).map(isFree))).includes(true)) break;
    }
    return true;
  }

  /** Makes the job that is due next ready now, and returns whether there was one. */
  async #hasten(queues: string[]): Promise<boolean> {
    // A queue lists its scheduled jobs by their times, and then its followers, which have none.
    const timed = (await this.#scheduled(queues, 1)).filter((job) => job.deliverAt);
    const [next] = timed.sort((a, b) => Number(a.deliverAt) - Number(b.deliverAt));
    if (!next) return false;
    await this.client.retry(next.queue, next.id).catch((error: unknown) => {
      // The job may have fallen due by itself meanwhile.
      if (!(error instanceof InUse)) throw error;
    });
    return true;
  }
}
