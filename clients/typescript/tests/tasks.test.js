// Sending jobs, and what becomes of them.

import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { test } from "node:test";
import { inspect } from "node:util";

import * as opentelemetry from "@opentelemetry/api";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { App, Dead, JobCanceled, JobFailed, NotFound, ResultTimeout, Retry, Snooze } from "millpond";

import { appAt, eventually, outcomes, serve, work } from "./helpers.js";

const AT_ONCE = { min: 0, max: 0 };

test("a send's options go over its task's, and numbers are milliseconds", async (t) => {
  const app = appAt(await serve(t));
  const task = app.declare("task", {
    queue: "q",
    delay: "1h",
    priority: 1,
    maxAttempts: Infinity,
    headers: { a: "1" },
  });
  const job = await task.send(
    {},
    { delay: 90_000, lease: "1m 30s", key: "k", priority: undefined, headers: { b: "2" } },
  );
  const { deliverAt, createdAt, priority, key, maxAttempts, lease, headers } = await job.status();
  assert.deepEqual(
    [deliverAt - createdAt, priority, key, maxAttempts, lease, headers],
    [90_000, 1, "k", -1, "1m 30s", { a: "1", b: "2", task: "task" }],
  );

  const at = new Date("2099-01-01T00:00:00Z");
  const timed = await task.send({}, { id: "a/b c", queue: "other", deliverAt: at });
  assert.deepEqual((await task.job("a/b c", { queue: "other" }).status()).deliverAt, at);
  assert.deepEqual(
    [timed.duplicate, (await task.send({}, { id: "a/b c", queue: "other" })).duplicate],
    [false, true],
  );
  await assert.rejects(task.job("a/b c").status(), NotFound);
  await assert.rejects(
    app.declare("another", { queue: "q" }).job(job.id).status(),
    /is not one of task `another`/,
  );
});

test("a mistake is named, with the counterpart of BullMQ's option", async () => {
  const app = new App("http://127.0.0.1:9");
  const task = app.declare("task");
  const mistakes = [
    [() => task.send({}, { attempts: 3 }), /no option `attempts` here; use `maxAttempts`/],
    [() => task.send({}, { backoff: { type: "fixed", delay: 5 } }), /first and the longest wait/],
    [() => task.send({}, { delay: "5000" }), /`delay` is "5000", which is not a duration/],
    [() => task.send({}, { delay: Date.now() }), /not a duration from 0 to 31 years/],
    [() => task.send({}, { deliverAt: new Date("never") }), /give a valid Date/],
    [() => task.send({}, { id: 42 }), /`id` is 42; give a string/],
    [() => task.send({}, { after: task.job("a") }), /takes a bundle/],
    [() => task.sendMany([{}, {}], { id: "a" }), /cannot share an `id`/],
    [() => task.job("..").status(), /not a name or an id/],
    [() => task.schedule("* * * * *"), /needs a name/],
    [() => app.sendMany([{ name: "task", data: {} }]), /task\.prepare/],
    [() => app.task("task", () => {}), /two tasks `task`/],
    [() => app.task("lazy", {}), /has no function/],
    [() => app.task("checked", { args: {} }, () => {}), /not a validator/],
    [() => app.task("late", () => {}, { maxAttempts: 1 }), /options go before/],
    [() => task.send("name", { order: 1 }), /as one object/],
    [() => task.send({}, { maxAttempts: 0 }), /or Infinity/],
    [() => task.schedule({ every: 1000 }), /a cron expression/],
    [() => app.client.publishMany("t", [{ id: 1 }]), /such as { body/],
    [() => app.client.send("q", new Error("x")), /of the class Error/],
    [() => app.work(), /no queue/],
    [() => task.schedule("* * * * *"), /app\.client\.setSchedule/],
    [() => app.work({ queues: ["q"], concurrency: 0 }), /`concurrency` is 0/],
    [() => new App({ connection: { port: 6379 } }), /use `url`/],
    [() => new App("redis://me:secret@cache").client.queues(), /URL \(…cache\) has to be that of a server/],
  ];
  for (const [mistake, message] of mistakes) await assert.rejects(async () => mistake(), message);
});

test("what a task throws decides how its job goes on", async (t) => {
  const app = appAt(await serve(t));
  const secret = Object.assign(new Error("inner \ud83d"), { password: "hunter2" });
  const thrown = [
    new Error("outer", { cause: secret }),
    new Snooze(1),
    new Retry(1),
    "a string",
    null,
    new AggregateError([{ password: "hunter2" }], "several"),
    new Dead("hopeless"),
  ];
  const task = app.task("task", { backoff: AT_ONCE }, () => {
    throw thrown.shift();
  });
  work(t, app);
  const job = await task.send();
  await assert.rejects(
    job.result(),
    (error) => error instanceof JobFailed && /is dead: Dead: hopeless/.test(error.message),
  );
  const errors = (await job.status()).attempts.map(({ error }) => error);
  assert.match(errors[0], /^Error: outer\n {4}at .*tasks\.test\.js[^]*\nCaused by: Error: inner \ufffd/);
  assert.deepEqual(
    errors.slice(1).map((error) => error.split(/[:\n]/)[0]),
    ["Retry", "a string", "null", "AggregateError", "Dead"],
  );
  assert.doesNotMatch(errors.join() + app.log.join(), /hunter2/);

  thrown.push(new Retry("1h"));
  await job.retry();
  await eventually(async () => (await job.status()).state === "scheduled");
  await assert.rejects(
    job.result({ timeout: 50 }),
    (error) => error instanceof ResultTimeout && /in 3600 s/.test(error.message),
  );
  await assert.rejects(job.result({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  assert.deepEqual([await job.cancel(), await job.cancel()], [true, false]);
  await assert.rejects(job.result(), JobCanceled);
});

test("a long list is sent in parts and in order, and a short one all or nothing", async (t) => {
  const app = appAt(await serve(t));
  const [a, b] = [app.declare("a"), app.declare("b", { queue: "b" })];
  const jobs = await a.sendMany(Array.from({ length: 20_001 }, (_, n) => ({ n })));
  assert.deepEqual([jobs.length, (await jobs[20_000].status()).json()], [20_001, { n: 20_000 }]);
  assert.equal((await b.sendMany(Array(80).fill({ text: "x".repeat(900_000) }))).length, 80);
  assert.deepEqual(await a.sendMany([]), []);

  await app.client.setQueue("b", { maxMessages: 80 });
  await assert.rejects(app.sendMany([a.prepare(), b.prepare()]), { name: "QueueFull" });
  assert.equal((await app.client.queue("default")).counts.ready, 20_001);
});

test("a follower waits for its members, even if their sends were not awaited, but not for an empty bundle", async (t) => {
  const app = appAt(await serve(t));
  const part = app.task("part", async ({ n }, job) => {
    if (n === 2) await part.send({ n: 3 }, { bundle: job.bundle });
    return n;
  });
  const gather = app.task("gather", (_, job) => job.bundleResults());
  const [unawaited, together, named, empty] = [app.bundle(), app.bundle(), app.bundle("named"), app.bundle()];
  const members = part.sendMany([...Array(10_000).fill({ n: 0 }), { n: 1 }], {
    bundle: unawaited,
    priority: 0,
  });
  const followers = [gather.send({}, { after: unawaited, priority: 1 })];
  await members;
  followers.push(
    (
      await app.sendMany([
        gather.prepare({}, { after: together }),
        part.prepare({ n: 2 }, { bundle: together }),
      ])
    )[0],
  );
  await part.send({ n: 4 }, { bundle: "named" });
  followers.push(
    gather.send({}, { after: [named, empty], priority: 1 }),
    gather.send({}, { after: empty, afterAny: true }),
  );
  await assert.rejects(gather.send({}, { after: "mistyped" }), NotFound);
  assert.deepEqual([(await empty.counts()).waiting, await empty.results(), await empty.cancel()], [0, [], 0]);

  work(t, app, { concurrency: 100 });
  const [many, ...others] = await Promise.all(followers.map(async (job) => (await job).result()));
  assert.deepEqual([many.length, many.at(-1), others], [10_001, 1, [[2, 3], [4], []]]);
  assert.deepEqual([(await together.counts()).done, await together.results(part)], [2, [2, 3]]);
});

test("a follower never runs ahead of members, however their bundle is named", async (t) => {
  const app = appAt(await serve(t));
  const task = app.declare("task");
  const together = [
    task.prepare({}, { after: app.bundle("a") }),
    task.prepare({}, { bundle: app.bundle("a") }),
  ];
  const [first] = await app.sendMany(together);
  const [, second] = await Promise.all([
    task.send({}, { bundle: "b" }),
    task.send({}, { after: app.bundle("b") }),
  ]);
  await app.client.request("POST", "/api/queues/q/send", { body: "from another process", bundle: "c" });
  const third = await task.send({}, { after: app.bundle("c") });
  for (const job of [first, second, third]) assert.equal((await job.status()).state, "scheduled");

  const bundle = app.bundle();
  await task.send({}, { after: bundle });
  await assert.rejects(task.send({}, { bundle }), /send the members first/);
});

test("no task's async context reaches another", async (t) => {
  const app = appAt(await serve(t));
  const tenant = new AsyncLocalStorage();
  let seen;
  const other = app.task("other", () => void (seen = { tenant: tenant.getStore() }));
  const busy = app.task("busy", () => 1);
  const looking = app.task("looking", (_, job) =>
    tenant.run("acme", async () => {
      await other.send({}, { delay: 50 });
      // The loop stays on this thread, so the other job's delivery can only be read through the signal.
      for (const until = Date.now() + 150; Date.now() < until;) job.signal.throwIfAborted();
    }),
  );
  work(t, app);
  await (await busy.send()).result();
  await looking.send();
  assert.deepEqual(await eventually(() => seen), { tenant: undefined });
});

test("a hook sees each job, and cannot get one acked that has failed or has not run", async (t) => {
  const app = appAt(await serve(t));
  const seen = [];
  app.aroundEachJob(async (job, run) => {
    seen.push(`outer ${job.id}`);
    if (job.id === "unawaited") run();
    else if (job.id !== "skipped") await run().catch((error) => seen.push(error.message));
  });
  app.aroundEachJob((job, run) => (seen.push("inner"), run()));
  const task = app.task("task", { maxAttempts: 1 }, async (_, job) => {
    if (job.id !== "fine") throw new Error("no luck");
    return 42;
  });
  work(t, app);
  assert.equal(await (await task.send({}, { id: "fine" })).result(), 42);
  await assert.rejects((await task.send({}, { id: "swallowed" })).result(), /no luck/);
  assert.deepEqual(seen, ["outer fine", "inner", "outer swallowed", "inner", "no luck"]);
  await assert.rejects((await task.send({}, { id: "unawaited" })).result(), /no luck/);
  await assert.rejects((await task.send({}, { id: "skipped" })).result(), /without calling `run`/);
});

test("a job whose task is unknown keeps attempts for a worker that has it", async (t) => {
  const app = appAt(await serve(t));
  const task = app.declare("new", { maxAttempts: 2, backoff: AT_ONCE });
  work(t, app, { queues: ["default"] });
  const job = await task.send();
  await eventually(() => app.log.filter((line) => line.includes('has no task "new"')).length === 2);
  task.handle(() => {});
  assert.deepEqual(await outcomes(job), ["failed", "done"]);
});

test("a worker sets its app's schedules, and deletes only those that it had", async (t) => {
  const server = await serve(t);
  const declare = (name, ...tasks) => {
    const app = appAt(server, { name });
    app.task("other", () => {});
    for (const [task, options] of tasks)
      app.task(task, options, ({ n }) => n).schedule("0 2 * * *", { args: { n: 7 } });
    return app;
  };
  const names = async (app) => (await app.client.schedules()).map(({ name }) => name);
  await declare("blog", ["theirs", {}]).setSchedules();
  await declare("shop", ["kept", {}], ["dropped", {}], ["elsewhere", { queue: "q" }]).setSchedules();

  const app = declare("shop", ["kept", {}]);
  work(t, app);
  await eventually(() => app.log.some((line) => line.includes("serves")));
  assert.deepEqual(await names(app), ["default.kept", "default.theirs", "q.elsewhere"]);
  assert.deepEqual(
    app.log.slice(0, -1).map((line) => line.slice(0, 30)),
    ['deleted the schedule "default.', 'the schedule "q.elsewhere" is '],
  );
  const { history } = await app.client.runSchedule("default.kept");
  assert.equal((await app.client.message("default", history[0].id, { wait: "20s" })).result, 7);

  const wrong = appAt(server, { name: "wrong" });
  wrong.task("task", () => {}).schedule("every day");
  await assert.rejects(wrong.work(), /schedule "default.task": /);
});

test("a trace goes from the sender through a task to the jobs that it sends", async (t) => {
  const exporter = new InMemorySpanExporter();
  new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
  const app = appAt(await serve(t), { opentelemetry, token: "hunter2" });
  const child = app.task("child", () => Promise.reject(new Dead("no luck")));
  const parent = app.task("parent", async () => (await child.send()).id);
  work(t, app);
  const job = await opentelemetry.trace
    .getTracer("test")
    .startActiveSpan("request", (span) => parent.send().finally(() => span.end()));
  await assert.rejects(child.job(await job.result()).result(), /no luck/);

  const spans = Object.fromEntries(exporter.getFinishedSpans().map((span) => [span.name, span]));
  assert.equal(spans.parent.parentSpanContext.spanId, spans.request.spanContext().spanId);
  assert.equal(spans.child.parentSpanContext.spanId, spans.parent.spanContext().spanId);
  assert.deepEqual(
    [spans.parent.status.code, spans.child.status.code],
    [0, opentelemetry.SpanStatusCode.ERROR],
  );
  assert.doesNotMatch(inspect([app, job], { depth: 9 }), /hunter2/);
});
