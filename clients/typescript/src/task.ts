import { JSON_TYPE, jsonOf } from "./bodies.js";
import type { Returning } from "./bundle.js";
import { Job } from "./job.js";
import { type Jsonified, stringify } from "./json.js";
import {
  type ConnOption,
  JOB_OPTIONS,
  type JobOptions,
  MESSAGE_OPTIONS,
  type MessageOptions,
  type Wire,
  checkNames,
  toWire,
} from "./options.js";
import type { RunningJob } from "./running-job.js";
import type { Schedules, Timing } from "./schedules.js";
import { send } from "./sending.js";
import type { Server } from "./server.js";
import type { Connection } from "./transactions.js";
import { type Validator, validate } from "./validators.js";

export interface QueueOption {
  /** The queue that the jobs go to: `"default"`, unless the task names another. */
  queue?: string | undefined;
}

export type TaskOptions = JobOptions & QueueOption;
export type SendOptions = MessageOptions & QueueOption & ConnOption;

/** The function that runs a task's jobs. What it returns is the job's result. */
export type Handler<Args, Result> = (args: Args, job: RunningJob) => Result | PromiseLike<Result>;

/** The parameters of a call that takes a task's arguments. They can be left out if none is required. */
type WithArgs<Args, Options> = object extends Args
  ? [args?: Args, options?: Options]
  : [args: Args, options?: Options];

export type ScheduleOptions<Args> = Timing & (object extends Args ? { args?: Args } : { args: Args });

/** A job that is ready for `app.sendMany`. */
export class PreparedJob<Result = unknown> implements Returning<Result> {
  declare readonly resultType?: Result;

  /** @internal */
  constructor(
    /** @internal */ readonly task: AnyTask,
    /** @internal */ readonly message: Wire,
  ) {}
}

/** @internal What sending and running a job need of its task, whatever that task's types are. */
export type AnyTask = Pick<Task<object, unknown>, "name" | "queue" | "handler" | "hasValidator" | "parse">;

/**
 * A named function whose calls are jobs. `app.task` makes one.
 *
 * It is sent `Args`, and its function gets `Parsed`. Those differ only if its validator transforms them.
 */
export class Task<Args, Result, Parsed = Args> implements Returning<Jsonified<Result>> {
  declare readonly resultType?: Jsonified<Result>;
  readonly name: string;
  readonly queue: string;
  readonly #server: Server;
  readonly #schedules: Schedules;
  readonly #validator: Validator | undefined;
  readonly #defaults: Wire;
  #handler: Handler<never, unknown> | undefined;

  /** @internal */
  constructor(
    server: Server,
    schedules: Schedules,
    name: string,
    options: TaskOptions & { args?: Validator },
  ) {
    if (typeof name !== "string" || !name)
      throw new TypeError("a task's first argument is its name; give a string");
    this.#defaults = toWire(options, JOB_OPTIONS, ["queue", "args"]);
    if (options.args !== undefined && !("~standard" in Object(options.args))) {
      throw new TypeError("`args` is not a validator; give a Standard Schema, such as Zod's z.object({ … })");
    }
    this.name = name;
    this.queue = options.queue ?? "default";
    this.#server = server;
    this.#schedules = schedules;
    this.#validator = options.args;
  }

  /** Sends a job. It is on disk when this resolves. */
  async send(...[args, options]: WithArgs<Args, SendOptions>): Promise<Job<Jsonified<Result>>> {
    const [job] = await this.sendMany([args as Args], options);
    return job as Job<Jsonified<Result>>;
  }

  /** Sends a job for each of the arguments, all with the same options. That is far quicker than single sends. */
  async sendMany(list: Iterable<Args>, options: SendOptions = {}): Promise<Job<Jsonified<Result>>[]> {
    if (typeof list !== "object" || !(Symbol.iterator in list)) {
      throw new TypeError("`sendMany` takes an array, with the arguments of each job");
    }
    const bodies = Array.from(list, (args) => this.#body(args));
    const model = this.#model(options, ["conn"]);
    const jobs = bodies.map((body) => new PreparedJob(this, { ...model, body }));
    if (jobs.length > 1 && model.id !== undefined) {
      throw new TypeError(
        "jobs cannot share an `id`; give each its own with `prepare`, and use `app.sendMany`",
      );
    }
    return sendPrepared(this.#server, jobs, options.conn) as Promise<Job<Jsonified<Result>>[]>;
  }

  /** Returns a job with options of its own, which `app.sendMany` sends together with others of any task. */
  prepare(...[args, options]: WithArgs<Args, MessageOptions & QueueOption>): PreparedJob<Jsonified<Result>> {
    return new PreparedJob(this, { ...this.#model(options), body: this.#body(args) });
  }

  /** Returns the job that has this id. */
  job(id: string, options: QueueOption = {}): Job<Jsonified<Result>> {
    checkNames(options, ["queue"]);
    return new Job(this.#server, this.name, { queue: options.queue ?? this.queue, id, duplicate: false });
  }

  /** Has the server send a job at the times of a cron expression. Workers set the schedule when they start. */
  schedule(
    cron: string,
    ...[options]: object extends Args ? [options?: ScheduleOptions<Args>] : [options: ScheduleOptions<Args>]
  ): void {
    const { args, ...timing } = (options ?? {}) as Timing & { args?: Args };
    const message = { ...this.#model(), body: this.#body(args) };
    this.#schedules.declare(`${this.queue}.${this.name}`, cron, timing, message, () => this.parse(message));
  }

  /** Gives its function to a task that `app.declare` has made, so that this app's workers run it. */
  handle(handler: Handler<Parsed, Result>): this {
    if (typeof handler !== "function") {
      throw new TypeError(
        `task \`${this.name}\` has no function; give one, or use \`app.declare\` to only send it`,
      );
    }
    if (this.#handler) throw new Error(`task \`${this.name}\` has a function already`);
    this.#handler = handler;
    return this;
  }

  /** @internal */
  get handler(): Handler<never, unknown> | undefined {
    return this.#handler;
  }

  /** @internal */
  get hasValidator(): boolean {
    return this.#validator !== undefined;
  }

  /** @internal Returns the arguments that the task's function gets for a message, or a promise of them. */
  parse(message: Pick<Wire, "body">): unknown {
    const args = jsonOf(message);
    if (typeof args !== "object" || args === null || Array.isArray(args)) {
      throw new TypeError(
        `the body of a job of task \`${this.name}\` has to be a JSON object of its arguments`,
      );
    }
    return this.#validator ? validate(this.#validator, this.name, args) : args;
  }

  /** Returns a message with the task's options and then these, and with no body yet. */
  #model(options: MessageOptions & QueueOption = {}, others: string[] = []): Wire {
    const given = toWire(options, MESSAGE_OPTIONS, ["queue", ...others]);
    const headers = { ...this.#defaults.headers, ...given.headers, task: this.name };
    const model = {
      ...this.#defaults,
      ...given,
      queue: options.queue ?? this.queue,
      headers,
      content_type: JSON_TYPE,
    };
    return given.deliver_at && !given.delay ? { ...model, delay: undefined } : model;
  }

  #body(args: unknown = {}): string {
    // A validator can make a `Date` of its text again, and is given that text before anything is sent.
    const body = stringify("args", args, this.#validator ? "any" : "plain");
    if (body.startsWith("{")) return body;
    throw new TypeError(`task \`${this.name}\` takes its arguments as one object, such as { order: 42 }`);
  }
}

/** Sends jobs, once the validators of their tasks have accepted all of them. */
export async function sendPrepared(
  server: Server,
  jobs: readonly PreparedJob[],
  conn?: Connection,
): Promise<Job[]> {
  const check = async () => {
    for (const { task, message } of jobs) if (task.hasValidator) await task.parse(message);
  };
  // A prepared job can be sent again, so what a send adds to its message must not stay there.
  const messages = jobs.map(({ message }) => ({ ...message }));
  const sent = await send(server, messages, conn, check);
  return sent.map((one, at) => new Job(server, jobs[at]?.task.name ?? "", one));
}
