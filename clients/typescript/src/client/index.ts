import { stringify } from "../json.js";
import { type Optional, checkNames } from "../options.js";
import { type ScheduleInfo, type SchemaInfo, readReply } from "../replies.js";
import { path } from "../server.js";
import { type NewMessage, toWireMessage } from "./arguments.js";
import { TopicCalls } from "./topics.js";

type ScheduleSettings = { queue: string; message: NewMessage } & Optional<{
  cron: string;
  /** A calendar in the server's JSON, in place of `cron`. docs/schedules.md has its fields. */
  calendar: object;
  timezone: string;
  overlap: "allow" | "skip";
  maxRuns: number;
}>;

/** Makes each of the server's calls: those on queues and topics, which it inherits, and on schedules and schemas. */
export class Client extends TopicCalls {
  /** Has a message sent at the times of a `cron` expression or a `calendar`. */
  async setSchedule(name: string, settings: ScheduleSettings): Promise<ScheduleInfo> {
    checkNames(settings, ["queue", "message", "cron", "calendar", "timezone", "overlap", "maxRuns"]);
    const { message, maxRuns, ...rest } = settings;
    return this.call("PUT", ["schedules", name], {
      ...rest,
      max_runs: maxRuns,
      message: toWireMessage(message),
    });
  }

  schedule(name: string): Promise<ScheduleInfo> {
    return this.call("GET", ["schedules", name]);
  }

  async schedules(): Promise<ScheduleInfo[]> {
    return readReply(await this.server.list(path("schedules"), "schedules"));
  }

  /** Sends a schedule's message now, and leaves its next run as it is. */
  runSchedule(name: string): Promise<ScheduleInfo> {
    return this.callOnce("POST", ["schedules", name, "run"], {});
  }

  pauseSchedule(name: string): Promise<ScheduleInfo> {
    return this.call("POST", ["schedules", name, "pause"], {});
  }

  resumeSchedule(name: string): Promise<ScheduleInfo> {
    return this.call("POST", ["schedules", name, "resume"], {});
  }

  deleteSchedule(name: string): Promise<ScheduleInfo> {
    return this.callOnce("DELETE", ["schedules", name]);
  }

  /** Adds a version of a JSON Schema, unless the latest is the same. */
  async setSchema(name: string, schema: object): Promise<SchemaInfo> {
    return this.call("PUT", ["schemas", name], stringify("schema", schema));
  }

  /** Reads the latest version of a schema, or the one in a name such as `"order@2"`. */
  schema(name: string): Promise<SchemaInfo> {
    return this.call("GET", ["schemas", name]);
  }

  async schemas(): Promise<SchemaInfo[]> {
    return readReply(await this.server.list(path("schemas"), "schemas"));
  }

  deleteSchema(name: string): Promise<SchemaInfo> {
    return this.callOnce("DELETE", ["schemas", name]);
  }
}
