// Runs one attempt of a job, and decides how it is settled. Workers and tests share this.

import type { App, Hook } from "./app.js";
import { Dead, Retry, Snooze, describe, messageOf } from "./errors.js";
import { isLongerThan, stringify } from "./json.js";
import type { RunningJob } from "./running-job.js";
import type { Logger } from "./server.js";
import { ACK, type Settlement, nack, release } from "./settlements.js";
import type { AnyTask } from "./task.js";
import { inTrace } from "./tracing.js";

const MOST_RESULT_BYTES = 1 << 20;
/** How many seconds a job of an unknown task waits for another worker, once it has no attempt to spare. */
const UNKNOWN_TASK_DELAY = 5;

/** Runs a job's task within its hooks and its trace. Returns the job's ack, or throws what the task throws. */
export function attempt(app: App, task: AnyTask, job: RunningJob): Promise<Settlement> {
  const call = async () => {
    const args = task.hasValidator ? await task.parse(job.delivery) : task.parse(job.delivery);
    // A validator or a hook may have taken any time.
    if (task.hasValidator || app.hooks.length > 0) job.throwIfCanceled();
    return succeed(job, await task.handler?.(args as never, job));
  };
  return inTrace(
    app.server.opentelemetry,
    job,
    app.hooks.length > 0 ? () => withinHooks(app.hooks, job, call) : call,
  );
}

/** The settlement is that of `call` itself, so a hook that swallows an error, or forgets to await, gets no job acked. */
async function withinHooks(
  hooks: Hook[],
  job: RunningJob,
  call: () => Promise<Settlement>,
): Promise<Settlement> {
  const [hook, ...inner] = hooks;
  if (!hook) return call();
  let running: Promise<Settlement> | undefined;
  const run = () => {
    const ended = (running ??= withinHooks(inner, job, call)).then(() => {});
    // A rejection that nobody awaits would end the process.
    ended.catch(() => {});
    return ended;
  };
  try {
    await hook(job, run);
  } finally {
    await running?.catch(() => {});
  }
  if (!running) throw new Error("a hook has returned without calling `run`, so the task has not run");
  return running;
}

function succeed(job: RunningJob, result: unknown): Settlement {
  // If the transaction has committed, the job is done, and this nack changes nothing.
  if (job.hasFinished) return nack("the task has called `finish`, but that transaction has not committed");
  // A task that returns early because of its signal looks just like one that has done its work.
  if (job.mayHaveStopped) throw job.whyCanceled as Error;
  if (result == null) return ACK;
  // The work is done, so a retry would only repeat it and then fail in the same way.
  let text;
  try {
    text = stringify("result", result);
  } catch (error) {
    throw new Dead(`the task has run, but what it returns cannot be stored: ${messageOf(error)}`);
  }
  if (isLongerThan(MOST_RESULT_BYTES, text)) {
    throw new Dead(
      "the task has run, but its result is over 1 MiB of JSON; store it elsewhere, and return where it is",
    );
  }
  return { verb: "ack", fields: `,"result":${text}` };
}

/** Returns the settlement of an attempt that has thrown `error`. */
export function fail(job: RunningJob, error: unknown, logger?: Logger): Settlement {
  if (error instanceof Snooze) return release(error.seconds);
  const text = describe(error);
  if (job.whyCanceled) {
    logger?.warn(`${nameOf(job)} has stopped, since ${job.whyCanceled.message}`);
    return nack(`the task was stopped, since ${job.whyCanceled.message}\n${text}`, fateOf(error));
  }
  const failed = `${nameOf(job)} has failed in attempt ${job.attempt}`;
  if (error instanceof Dead || job.isLastAttempt) logger?.error(`${failed}, and is dead: ${text}`);
  else logger?.warn(`${failed}, and will be retried: ${text}`);
  return nack(text, fateOf(error));
}

function fateOf(error: unknown): string {
  if (error instanceof Retry) return `,"delay":${error.seconds}`;
  return error instanceof Dead ? ',"dead":true' : "";
}

/**
 * Leaves a job to a worker that has its task, such as this one after a deploy.
 *
 * A nack shows the reason with the job, but uses up an attempt. So only the first few attempts end that way, and the
 * job keeps at least half of them for its task.
 */
export function passOn(job: RunningJob, logger: Logger): Settlement {
  const error = job.task
    ? `this worker has no task ${JSON.stringify(job.task)}; deploy its code, and import it before \`app.work()\``
    : "the job has no header `task`, so this worker cannot tell what to run";
  logger.warn(
    `job ${JSON.stringify(job.id)} of queue ${JSON.stringify(job.queue)} will be retried: ${error}`,
  );
  const most = job.delivery.max_attempts;
  const canSpare = job.attempt <= (most < 0 ? 3 : Math.min(3, most / 2));
  return canSpare || !job.task ? nack(error) : release(UNKNOWN_TASK_DELAY);
}

export function nameOf(job: RunningJob): string {
  return `job ${JSON.stringify(job.id)} of task \`${job.task}\``;
}
