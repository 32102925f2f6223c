// Starts a worker's two halves, and shuts them down.

import { hostname } from "node:os";
import { join } from "node:path";
import { MessageChannel, Worker } from "node:worker_threads";

import type { App, WorkOptions } from "../app.js";
import { milliseconds, sleep } from "../durations.js";
import { isPassing } from "../errors.js";
import { checkNames } from "../options.js";
import { Server } from "../server.js";
import type { Setup } from "./protocol.js";
import { Runner } from "./runner.js";
import { listenForSignals } from "./signals.js";

const RETRY_PAUSE = 250;
/** A timer that is set for longer fires at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

export async function work(app: App, options: WorkOptions): Promise<void> {
  checkNames(options, ["concurrency", "queues", "signal", "grace", "name"]);
  const { concurrency = 8, queues = app.queues, name = `${hostname()}:${process.pid}` } = options;
  const grace = options.grace === undefined ? Infinity : milliseconds("grace", options.grace);
  if (!Number.isInteger(concurrency) || concurrency < 1) {
    throw new TypeError(`\`concurrency\` is ${concurrency}; give a whole number from 1`);
  }
  if (!Array.isArray(queues) || queues.length === 0) {
    throw new TypeError(
      "the worker has no queue; import the app's tasks before `app.work()`, or give an array of `queues`",
    );
  }

  const { standIn } = Server;
  const ownSignal = new AbortController();
  const signal = options.signal ?? ownSignal.signal;
  let runner: Runner | undefined;
  const onProcessSignal = () => {
    if (signal.aborted) return runner?.stopAll();
    const waits = ` once ${runner?.running} running jobs have ended. Signal again to stop them and give them back`;
    app.server.logger.info(`stopping${runner?.running ? waits : ""}`);
    ownSignal.abort();
  };
  const stopListening = options.signal ? undefined : listenForSignals(onProcessSignal);
  if (standIn) standIn.workers += 1;
  try {
    await setSchedules(app, signal);
    if (signal.aborted) return;
    const { port1, port2 } = new MessageChannel();
    const thread = startThread({ port: port2, login: app.server.endpoint.login, queues, concurrency, name });
    runner = new Runner(app, port1, concurrency);
    app.server.logger.info(
      `${name} serves ${queues.join(", ")} at ${app.server.endpoint.url}, ${concurrency} jobs at a time`,
    );
    await supervise(runner, thread, signal, grace).finally(() => port1.close());
  } finally {
    stopListening?.();
    if (standIn) standIn.workers -= 1;
  }
}

/** Sets the app's schedules, and waits for a server that is away. */
async function setSchedules(app: App, signal: AbortSignal): Promise<void> {
  while (!signal.aborted) {
    try {
      return await app.setSchedules();
    } catch (error) {
      if (!isPassing(error)) throw error;
      await sleep(RETRY_PAUSE);
    }
  }
}

function startThread(setup: Setup): Worker {
  const file = join(__dirname, "thread", "index.js");
  // The thread runs none of the app's code, so it needs none of the loaders and agents that the process was given.
  const env = { ...process.env, NODE_OPTIONS: undefined };
  return new Worker(file, { workerData: setup, transferList: [setup.port], execArgv: [], env });
}

async function supervise(runner: Runner, thread: Worker, signal: AbortSignal, grace: number): Promise<void> {
  let graceTimer: NodeJS.Timeout | undefined;
  const drain = () => {
    runner.drain();
    if (grace <= LONGEST_TIMER) graceTimer = setTimeout(() => runner.stopAll(), grace);
  };
  signal.addEventListener("abort", drain);
  thread.on("error", (error) => runner.abandon(error));
  try {
    await runner.ended;
  } finally {
    signal.removeEventListener("abort", drain);
    clearTimeout(graceTimer);
    await thread.terminate();
  }
}
