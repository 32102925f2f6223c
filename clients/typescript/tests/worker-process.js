// The worker that worker.test.js starts. Its argument is the JSON of its options.

import { readSync, writeSync } from "node:fs";
import { createServer } from "node:net";
import { setImmediate, setTimeout } from "node:timers/promises";

import { App } from "millpond";
import { z } from "zod";

const say = (line) => writeSync(1, `${line}\n`);
const app = new App({ logger: { info: say, warn: say, error: say } });
const { keepsListening, ...options } = JSON.parse(process.argv[2]);

/** Blocks the event loop until the test writes a byte. */
function block() {
  for (;;) {
    try {
      return readSync(0, Buffer.alloc(1));
    } catch {
      // Standard input does not block, and has nothing yet.
    }
  }
}

const compute = (time) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, time);

const ways = {
  quick() {},
  result: () => 42,
  block: (job) => (job.progress("blocking"), block()),
  compute: () => compute(400),
  computeBriefly: () => compute(90),
  async chunks() {
    for (;;) await setImmediate(ways.compute());
  },
  spin(job) {
    for (;;) job.signal.throwIfAborted();
  },
  heed: (job) => setTimeout(1e6, undefined, { signal: job.signal }),
  return: (job) => ways.heed(job).catch(() => "too early"),
  ignore: () => new Promise(() => {}),
};
const handler = ({ way }, job) => (say(`start ${job.id}`), ways[way](job));
app.task("task", handler);
app.task("validated", { args: z.object({ way: z.string() }) }, handler);

if (keepsListening) createServer().listen(0, "127.0.0.1");
await app.work(options);
say("resolved");
