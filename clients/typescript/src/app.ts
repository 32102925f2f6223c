import { Bundle } from "./bundle.js";
import { Client } from "./client/index.js";
import type { Duration } from "./durations.js";
import type { Job } from "./job.js";
import { type ConnOption, checkNames } from "./options.js";
import { platform } from "./platform.js";
import type { RunningJob } from "./running-job.js";
import { Schedules } from "./schedules.js";
import type { ClientOptions, Server } from "./server.js";
import { type AnyTask, type Handler, PreparedJob, Task, type TaskOptions, sendPrepared } from "./task.js";
import type { Validator } from "./validators.js";

export interface AppOptions extends ClientOptions {
  /** Tells this app's schedules from those of others on the same server. Only an app with schedules needs one. */
  name?: string | undefined;
}

export interface WorkOptions {
  /** How many jobs run at once: 8 by default. */
  concurrency?: number | undefined;
  /** The queues to serve, with equal shares. By default they are those of the app's tasks. */
  queues?: readonly string[] | undefined;
  /** Shuts the worker down when it aborts. Without it, SIGTERM and Ctrl-C do. */
  signal?: AbortSignal | undefined;
  /** How long running jobs get at a shutdown, before they are stopped and given back. By default there is no limit. */
  grace?: Duration | undefined;
  /** What a job's attempts call this worker. By default it is `HOST:PID`. */
  name?: string | undefined;
}

/** Runs around each job. It has to await `run`, which rejects if the task throws. */
export type Hook = (job: RunningJob, run: () => Promise<void>) => unknown;

type Validated<Args, Parsed> = TaskOptions & {
  /** Checks the arguments when a job is sent, and again before it runs. */
  args: Validator<Args, Parsed>;
};

type JobsOf<Prepared> = {
  -readonly [At in keyof Prepared]: Prepared[At] extends PreparedJob<infer R> ? Job<R> : never;
};

/** A set of tasks, and the server that their jobs go to. It connects only when it is first used. */
export class App {
  /** The calls on queues, topics and schedules. */
  readonly client: Client;
  /** @internal */
  readonly tasks = new Map<string, AnyTask>();
  /** @internal */
  readonly hooks: Hook[] = [];
  readonly #schedules: Schedules;

  constructor(options: AppOptions | string = {}) {
    const { name, ...rest }: AppOptions = typeof options === "string" ? { url: options } : options;
    this.client = new Client(rest);
    this.#schedules = new Schedules(name);
  }

  /** Makes a task. Its name is stored with its jobs, so renaming it leaves the waiting ones without a task. */
  task<Args, Parsed, Result>(
    name: string,
    options: Validated<Args, Parsed>,
    handler: Handler<Parsed, Result>,
  ): Task<Args, Result, Parsed>;
  task<Args extends object, Result>(
    name: string,
    options: TaskOptions & { args?: never },
    handler: Handler<Args, Result>,
  ): Task<Args, Result>;
  task<Args extends object, Result>(name: string, handler: Handler<Args, Result>): Task<Args, Result>;
  task(
    name: string,
    second: TaskOptions | Handler<object, unknown>,
    third?: Handler<object, unknown>,
  ): unknown {
    if (typeof second === "function" && third !== undefined) {
      throw new TypeError("a task's options go before its function: app.task(name, options, handler)");
    }
    const [options, handler] = typeof second === "function" ? [{}, second] : [second, third];
    return this.declare(name, options).handle(handler as Handler<object, unknown>);
  }

  /** Makes a task that has no function here: one that Python runs, or that only your workers give to its `handle`. */
  declare<Args, Result = unknown, Parsed = Args>(
    name: string,
    options: Validated<Args, Parsed>,
  ): Task<Args, Result, Parsed>;
  declare<Args extends object = object, Result = unknown>(
    name: string,
    options?: TaskOptions,
  ): Task<Args, Result>;
  declare(name: string, options: TaskOptions = {}): unknown {
    if (this.tasks.has(name)) throw new Error(`there are two tasks \`${name}\`; give one another name`);
    const task = new Task(this.server, this.#schedules, name, options);
    this.tasks.set(name, task);
    return task;
  }

  /** Sends jobs of any tasks together. Each comes from its task's `prepare`. */
  async sendMany<const Prepared extends readonly PreparedJob[]>(
    jobs: Prepared,
    options: ConnOption = {},
  ): Promise<JobsOf<Prepared>> {
    checkNames(options, ["conn"]);
    if (!Array.isArray(jobs) || !jobs.every((job) => job instanceof PreparedJob)) {
      throw new TypeError("`app.sendMany` takes an array of what `task.prepare(args, options)` returns");
    }
    return sendPrepared(this.server, jobs, options.conn) as Promise<JobsOf<Prepared>>;
  }

  /** Returns a new bundle, or the one of that name. Give each run a name of its own. */
  bundle(name: string = crypto.randomUUID()): Bundle {
    return new Bundle(this.server, name);
  }

  /** Adds a hook. The first is the outermost. A job fails if its task throws, even if a hook catches that. */
  aroundEachJob(hook: Hook): void {
    this.hooks.push(hook);
  }

  /** Brings the server's schedules into line with the app's, as a worker does when it starts. */
  setSchedules(): Promise<void> {
    const queues = Array.from(this.tasks.values(), (task) => task.queue);
    return this.#schedules.apply(this.server, queues);
  }

  /** Runs the app's jobs until it is shut down, and resolves once those that were running have ended. */
  async work(options: WorkOptions = {}): Promise<void> {
    this.#schedules.isClosed = true;
    await platform.work(this, options);
  }

  /** @internal */
  get server(): Server {
    return this.client.server;
  }

  /** @internal The queues of the tasks that this app can run. */
  get queues(): string[] {
    const handled = [...this.tasks.values()].filter((task) => task.handler);
    return [...new Set(handled.map((task) => task.queue))];
  }
}
