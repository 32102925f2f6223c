// Measures the npm package beside BullMQ, and prints Markdown. See ../typescript.sh.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { setTimeout } from "node:timers/promises";

import { LIBRARIES } from "./libraries.js";

const ROUNDS = Number(process.env.ROUNDS ?? 3);
/** The fastest worker needs some seconds for this, so that its time is not mostly that of warming up. */
const BACKLOG = 400_000;
const BULK = 1000;
const SINGLES = 5000;
const ROUND_TRIPS = 300;

async function withWorker(name, measure) {
  const worker = spawn(process.execPath, [`${import.meta.dirname}/worker.js`, name], {
    stdio: ["ignore", "ignore", "inherit"],
  });
  try {
    return await measure(worker);
  } finally {
    worker.kill();
    await once(worker, "exit");
  }
}

/** Returns how many jobs a second are added by so many calls, one after another. */
async function adding(calls, jobsPerCall, call) {
  const started = performance.now();
  for (let made = 0; made < calls; made++) await call(jobsPerCall);
  return (1000 * calls * jobsPerCall) / (performance.now() - started);
}

/** Times a worker from when the server has a tenth of the backlog as finished, until it has all. */
async function draining(library, worker) {
  const waitFor = async (most) => {
    for (;;) {
      const left = await library.unfinished();
      if (left <= most) return [left, performance.now()];
      assert.equal(worker.exitCode, null, "the worker has ended");
      await setTimeout(20);
    }
  };
  const [left, started] = await waitFor(0.9 * (BACKLOG + SINGLES));
  const [, ended] = await waitFor(0);
  return (1000 * left) / (ended - started);
}

async function roundTrips(library) {
  const times = [];
  await library.call();
  while (times.length < ROUND_TRIPS) {
    await setTimeout(10);
    const started = performance.now();
    assert.equal(await library.call(), 256);
    times.push(performance.now() - started);
  }
  return times;
}

const quantile = (values, share) => values.toSorted((a, b) => a - b)[Math.floor(values.length * share)];
const rows = Object.entries(LIBRARIES).map(([name, open]) => ({
  name,
  library: open(),
  bulk: [],
  single: [],
  drained: [],
}));

for (let round = 0; round < ROUNDS; round++) {
  for (const { name, library, bulk, single, drained } of rows) {
    bulk.push(await adding(BACKLOG / BULK, BULK, library.addBulk));
    single.push(await adding(SINGLES, 1, library.add));
    assert.equal(await library.unfinished(), BACKLOG + SINGLES);
    drained.push(await withWorker(name, (worker) => draining(library, worker)));
  }
}

console.log(
  "| jobs a second | drained | millpond's are | added in bulk | millpond's are | added singly | add to result, ms (99%) |",
);
console.log("|---|---|---|---|---|---|---|");
for (const row of rows) {
  const times = await withWorker(row.name, () => roundTrips(row.library));
  const rate = (figure) => Math.round(quantile(row[figure], 0.5)).toLocaleString("en");
  const ratio = (figure) =>
    row === rows[0] ? "" : `${(quantile(rows[0][figure], 0.5) / quantile(row[figure], 0.5)).toFixed(1)}×`;
  const latency = `${quantile(times, 0.5).toFixed(1)} (${quantile(times, 0.99).toFixed(1)})`;
  const cells = [
    row.name,
    rate("drained"),
    ratio("drained"),
    rate("bulk"),
    ratio("bulk"),
    rate("single"),
    latency,
  ];
  console.log(`| ${cells.join(" | ")} |`);
  await row.library.close();
}
