// What is particular to this worker. tests/workers has the duties that it shares with the others.

import assert from "node:assert/strict";
import { test } from "node:test";

import { appAt, eventually, gate, outcomes, serve, start, work } from "./helpers.js";

async function stage(t) {
  const server = await serve(t);
  const app = appAt(server);
  const task = app.declare("task", { lease: "3s", backoff: { min: "1h", max: "1h" } });
  return {
    app,
    task,
    send: (way, options) => task.send({ way }, { id: way, ...options }),
    startWorker: (options = {}) =>
      start(t, process.execPath, ["worker-process.js", JSON.stringify(options)], {
        MILLPOND_URL: server.url,
      }),
  };
}

const becomes = (job, state) => eventually(async () => (await job.status()).state === state);

async function assertUntouched(job) {
  const { state, attempts } = await job.status();
  assert.deepEqual([state, attempts], ["ready", []]);
}

test("while a task blocks the event loop, its lease is kept, and a job that arrives goes back", async (t) => {
  const { send, startWorker } = await stage(t);
  const worker = startWorker();
  const blocker = await send("block");
  await worker.says("start block");
  const behind = await send("result");
  await eventually(async () => (await blocker.status()).extensions >= 4);
  assert.equal((await blocker.status()).progress, "blocking");
  await assertUntouched(behind);

  worker.child.stdin.write("x");
  assert.deepEqual([await outcomes(blocker), await outcomes(behind)], [["done"], ["done"]]);
  await worker.says("start result");
  assert.equal(worker.lines.filter((line) => line.startsWith("start")).length, 2);
});

for (const name of ["task", "validated"]) {
  test(`jobs of \`${name}\` that have ended just before one blocks are acked meanwhile`, async (t) => {
    const { app, startWorker } = await stage(t);
    const task = app.tasks.get(name) ?? app.declare(name);
    await task.sendMany(Array.from({ length: 500 }, (_, n) => ({ way: n % 10 ? "quick" : "result" })));
    await task.send({ way: "block" }, { id: "block" });
    await task.sendMany(Array(5).fill({ way: "quick" }));
    await startWorker().says("start block");
    await eventually(async () => (await app.client.queue("default")).counts.leased === 1);
    assert.equal((await app.client.messages("default", { state: "done", limit: Infinity })).length, 500);
  });
}

for (const way of ["compute", "computeBriefly"]) {
  test(`tasks that block are taken one at a time, so they use up no more of a rate than they need: ${way}`, async (t) => {
    const { app, task, startWorker } = await stage(t);
    await app.client.setQueue("default", { rate: { limit: 5, per: "1h" } });
    const jobs = await task.sendMany(Array(5).fill({ way }));
    startWorker();
    for (const job of jobs) await job.result({ timeout: "20s" });
  });
}

test("other jobs start beside a task that keeps the event loop busy", async (t) => {
  const { task, send, startWorker } = await stage(t);
  const worker = startWorker({ concurrency: 100 });
  await send("chunks", { lease: "30s" });
  await worker.says("start chunks");
  // The first cannot wait for a turn of this loop, and must not hold up the others.
  await send("quick", { timeout: 600 });
  const hurried = await send("result", { timeout: "6s", lease: "30s" });
  const jobs = await task.sendMany(Array(300).fill({ way: "quick" }), { lease: "30s" });
  for (const job of [hurried, ...jobs]) await job.result({ timeout: "25s" });
});

test("a keyed job that arrives late in a receive is run, even with a short lease", async (t) => {
  const { app, task, startWorker } = await stage(t);
  await app.client.setQueue("default", { rate: { limit: 1, per: 900 } });
  const jobs = await task.sendMany(Array(4).fill({ way: "quick" }), { key: "k", lease: "2s" });
  startWorker();
  for (const job of jobs) await job.result({ timeout: "20s" });
});

test("a loop that blocks sees its signal abort", async (t) => {
  const { send, startWorker } = await stage(t);
  const worker = startWorker();
  const job = await send("spin");
  await worker.says("start spin");
  await job.cancel();
  await worker.says("has stopped, since it was canceled");
  assert.equal(await (await send("result")).result(), 42);
});

test("a task that ignores its signal gives up its slot", async (t) => {
  const { send, startWorker } = await stage(t);
  const worker = startWorker({ concurrency: 1 });
  const hung = await send("ignore", { timeout: "1s", maxAttempts: 1 });
  assert.equal(await (await send("result")).result(), 42);
  assert.deepEqual(await outcomes(hung), ["timed_out"]);
  await worker.says("is given up, and may still be running");
});

test("a keyed task is told before its timeout, and returning then does not make it done", async (t) => {
  const { send, startWorker } = await stage(t);
  startWorker();
  const job = await send("return", { key: "k", timeout: "3s", maxAttempts: 1 });
  await assert.rejects(job.result(), /the task was stopped, since it has reached its timeout of 3s/);
});

for (const [how, options, signals] of [
  ["its grace", { grace: 100 }, 1],
  ["a second signal", {}, 2],
]) {
  test(`after ${how}, a worker gives its jobs back with no attempt used`, async (t) => {
    const { send, startWorker } = await stage(t);
    const worker = startWorker(options);
    const jobs = [await send("heed"), await send("return"), await send("ignore")];
    await worker.says("start ignore");
    worker.child.kill("SIGTERM");
    await worker.says("once 3 running jobs have ended");
    if (signals === 2) worker.child.kill("SIGINT");
    assert.equal(await worker.exited, 0);
    for (const job of jobs) await assertUntouched(job);
  });
}

test("a signal ends a process that has other things open", async (t) => {
  const worker = (await stage(t)).startWorker({ keepsListening: true });
  await worker.says("serves");
  worker.child.kill("SIGTERM");
  assert.deepEqual([await worker.exited, worker.lines.at(-1)], [0, "resolved"]);
});

test("no more jobs run at once than the concurrency, and those taken ahead go back when jobs turn slow", async (t) => {
  const app = appAt(await serve(t));
  const slow = gate();
  const ran = [];
  let [running, most] = [0, 0];
  const task = app.task("task", async ({ n }) => {
    ran.push(n);
    most = Math.max(most, ++running);
    await (n >= 2000 && slow);
    running -= 1;
  });
  const numbers = Array.from({ length: 4000 }, (_, n) => n);
  await task.sendMany(numbers.map((n) => ({ n })));
  work(t, app, { concurrency: 3 });
  const counts = async () => (await app.client.queue("default")).counts;
  await eventually(async () => ran.length === 2003 && (await counts()).ready === 1997);
  slow.open();
  await eventually(async () => Object.values(await counts()).every((count) => count === 0));
  assert.deepEqual([most, ran.sort((a, b) => a - b)], [3, numbers]);
});

test("a killed worker's jobs run again together if they have attempts to spare, and otherwise alone", async (t) => {
  const { app, task, send, startWorker } = await stage(t);
  const backoff = { min: 0, max: 0 };
  const spare = await task.sendMany(Array(3).fill({ way: "heed" }), { backoff });
  const last = await send("heed", { backoff, maxAttempts: 2 });
  const first = startWorker();
  await first.says("start heed");
  await first.kill();
  for (const job of [...spare, last]) await becomes(job, "ready");

  const [running, together, company] = [new Set(), gate(), new Map()];
  task.handle(async (_, job) => {
    if (running.add(job.id).size === 3) together.open();
    if (job.id !== last.id) await together;
    await app.client.queues();
    company.set(job.id, running.size - 1);
    running.delete(job.id);
  });
  work(t, app);
  for (const job of [...spare, last]) assert.deepEqual(await outcomes(job), ["lapsed", "done"]);
  assert.equal(company.get(last.id), 0);
});

test("a job that has to run alone does not stop a worker that has a long job", async (t) => {
  const { app, task, send, startWorker } = await stage(t);
  await task.send(
    { way: "heed" },
    { id: "suspect", queue: "other", maxAttempts: 2, lease: "1s", backoff: { min: 0, max: 0 } },
  );
  await app.client.receive("other");
  await app.client.pause("other");
  const long = await send("heed");
  const worker = startWorker({ queues: ["default", "other"] });
  await worker.says("start heed");
  const suspect = task.job("suspect", { queue: "other" });
  await becomes(suspect, "ready");
  await app.client.resume("other");
  await becomes(suspect, "scheduled");
  assert.equal(await (await send("result")).result(), 42);
  assert.ok(!worker.lines.includes("start suspect"));
  await long.cancel();
  await worker.says("start suspect");
});
