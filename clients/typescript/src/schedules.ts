// The schedules that an app declares, and how the server is brought into line with them.

import { toBase64 } from "./bodies.js";
import { Forbidden, InvalidRequest, unlessNotFound } from "./errors.js";
import { type Wire, checkNames } from "./options.js";
import type { ScheduleInfo } from "./replies.js";
import { type Server, path } from "./server.js";

export interface Timing {
  /** The schedule's name on the server. By default it is `QUEUE.TASK`. */
  name?: string | undefined;
  /** Such as `"Europe/Berlin"`. By default it is UTC. */
  timezone?: string | undefined;
  /** With `"skip"`, no job is sent while the last one is unfinished. */
  overlap?: "allow" | "skip" | undefined;
}

// A declared schedule's message has these headers. The first says which app may delete the schedule, and the second
// lets a worker see that it is up to date.
const APP = "x-app";
const DIGEST = "x-declaration";

interface Declared {
  request: { queue: string | undefined; message: Wire };
  /** Throws if the task would refuse the schedule's arguments. */
  check(): unknown;
}

export class Schedules {
  /** Whether a worker has started, so that a schedule that is declared now would never be set. */
  isClosed = false;
  readonly #declared = new Map<string, Declared>();

  constructor(private readonly app: string | undefined) {}

  declare(
    usualName: string,
    cron: string,
    timing: Timing,
    { queue, ...message }: Wire,
    check: () => unknown,
  ): void {
    checkNames(timing, ["name", "timezone", "overlap"]);
    const { name = usualName, timezone, overlap } = timing;
    if (typeof cron !== "string")
      throw new TypeError('a schedule takes a cron expression, such as "*/5 * * * *"');
    if (this.isClosed) {
      throw new Error(
        "declare schedules before `app.work()`; to make one at run time, use `app.client.setSchedule`",
      );
    }
    if (!this.app) {
      throw new Error(
        'an app with schedules needs a name, such as new App({ name: "shop" }), so that its workers can delete the ' +
          "schedules that it no longer has, and leave those of other apps alone",
      );
    }
    if (this.#declared.has(name))
      throw new Error(`there are two schedules "${name}"; give one another \`name\``);
    const request = { cron, timezone, overlap, queue, message };
    this.#declared.set(name, { request, check });
  }

  /**
   * Sets the schedules that have changed, and deletes those in `queues` that the app no longer declares. Nothing is
   * written while all is up to date, so the role `worker` is then enough.
   */
  async apply(server: Server, queues: string[]): Promise<void> {
    const { app } = this;
    if (!app) return;
    const listed = await server.list<ScheduleInfo>(path("schedules"), "schedules");
    const stored = new Map(listed.map((schedule) => [schedule.name, schedule.message.headers]));
    try {
      for (const [name, declared] of this.#declared) {
        await declared.check();
        const { request } = declared;
        const digest = await digestOf(JSON.stringify([app, request]));
        if (stored.get(name)?.[DIGEST] === digest) continue;
        const headers = { ...request.message.headers, [APP]: app, [DIGEST]: digest };
        await set(server, name, { ...request, message: { ...request.message, headers } });
      }
      for (const { name, queue, message } of listed) {
        if (message.headers?.[APP] !== app || this.#declared.has(name)) continue;
        // Another program of the same app may have the tasks of other queues.
        if (queues.includes(queue)) {
          await unlessNotFound(server.call("DELETE", path("schedules", name)));
          server.logger.info(`deleted the schedule "${name}", which the app no longer declares`);
        } else {
          server.logger.warn(
            `the schedule "${name}" is this app's, but not declared here. Unless another of its programs declares it, ` +
              "delete it with `millpond schedule delete`",
          );
        }
      }
    } catch (error) {
      if (!(error instanceof Forbidden)) throw error;
      throw new Forbidden(
        `the app's schedules have changed, but ${error.message}. Call \`app.setSchedules()\` with an admin's token first`,
      );
    }
  }
}

async function set(server: Server, name: string, request: object): Promise<void> {
  try {
    await server.call("PUT", path("schedules", name), request);
  } catch (error) {
    throw error instanceof InvalidRequest
      ? new InvalidRequest(`schedule "${name}": ${error.message}`)
      : error;
  }
  server.logger.info(`set the schedule "${name}"`);
}

async function digestOf(text: string): Promise<string> {
  return toBase64(
    new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text)), 0, 12),
  );
}
