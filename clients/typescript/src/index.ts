// All that users import. This entry point needs only `fetch`, and is the one that bundlers get. When Node itself
// loads the package, node/index.ts adds the worker to it.

export { App, type AppOptions, type Hook, type WorkOptions } from "./app.js";
export { Bundle } from "./bundle.js";
export { Client } from "./client/index.js";
export type { GroupSettings, NewMessage, QueueSettings, TopicSettings } from "./client/arguments.js";
export type { GroupEvent, ReadOptions } from "./client/reader.js";
export type { Duration } from "./durations.js";
export {
  Canceled,
  Dead,
  DiskFull,
  Forbidden,
  InUse,
  InvalidRequest,
  JobCanceled,
  JobFailed,
  LeaseLost,
  MillpondError,
  NotFound,
  QueueFull,
  ResultTimeout,
  Retry,
  SchemaMismatch,
  Snooze,
  TooLarge,
  Unauthorized,
  Unavailable,
  WrongDatabase,
} from "./errors.js";
export { Job, type ResultOptions } from "./job.js";
export { ExactNumber, type Jsonified } from "./json.js";
export type { Backoff, JobOptions } from "./options.js";
export type {
  Attempt,
  BundleCounts,
  Event,
  GroupInfo,
  Member,
  Message,
  QueueInfo,
  ScheduleInfo,
  SchemaInfo,
  Sent,
  Settled,
  State,
  TopicInfo,
} from "./replies.js";
export { RunningJob } from "./running-job.js";
export type { ClientOptions, Logger } from "./server.js";
export {
  type Handler,
  PreparedJob,
  type ScheduleOptions,
  type SendOptions,
  Task,
  type TaskOptions,
} from "./task.js";
export type { Connection } from "./transactions.js";
export type { Validator } from "./validators.js";
