// The test helper.

import assert from "node:assert/strict";
import { test } from "node:test";

import { App, Client, Snooze } from "millpond";
import { Pond } from "millpond/testing";

import { appAt, defer, serve, work } from "./helpers.js";

async function pondFor(t, app) {
  const pond = await Pond.start(app);
  defer(t, () => pond.close());
  return pond;
}

test("every client goes to the pond until it is closed", async (t) => {
  const real = await serve(t);
  const app = appAt(real);
  const [mail, remote] = [app.task("mail", () => {}), app.declare("remote", { queue: "python" })];
  await app.client.queues();
  const pond = await pondFor(t, app);
  await assert.rejects(Pond.start(app), /another pond is open/);
  const conn = { query: assert.fail };
  await mail.send({ to: "a" }, { conn, key: "k" });
  await remote.send({ n: 1 });
  await new Client(real.url).send("raw", "text");
  assert.deepEqual(
    (await pond.sent()).map(({ task, args, key }) => [task, args, key]),
    [
      ["mail", { to: "a" }, "k"],
      ["remote", { n: 1 }, null],
    ],
  );
  assert.deepEqual([(await pond.sent(remote)).length, await pond.run()], [1, 1]);
  await pond.close();
  assert.deepEqual(await app.client.queues(), []);
});

test("delays, retries and followers take no time", async (t) => {
  const app = new App();
  const order = [];
  const step = app.task("step", { backoff: { min: "1d", max: "1d" } }, async ({ name }, job) => {
    order.push(name);
    await job.progress(job.attempt);
    if (name === "flaky" && job.attempt === 1) throw new Error("no luck");
    return name;
  });
  const pond = await pondFor(t, app);
  const flaky = await step.send({ name: "flaky" }, { bundle: "b" });
  await step.send({ name: "follower" }, { after: "b" });
  await step.send({ name: "later" }, { delay: "2h", queue: "other" });
  await step.send({ name: "sooner" }, { delay: "1h" });
  await assert.rejects(flaky.result(), /call `pond.run\(\)` first/);
  assert.equal(await pond.run(), 5);
  assert.deepEqual(order, ["flaky", "sooner", "later", "flaky", "follower"]);
  assert.deepEqual([await flaky.result(), (await flaky.status()).progress], ["flaky", 2]);

  work(t, app);
  assert.equal(await (await step.send({ name: "by a worker" })).result(), "by a worker");
});

test("a job that dies, never ends or has no task fails the test", async (t) => {
  const app = new App();
  const error = new Error("no luck");
  const broken = app.task("broken", { maxAttempts: 2 }, () => Promise.reject(error));
  const sleepy = app.task("sleepy", () => Promise.reject(new Snooze("1h")));
  const pond = await pondFor(t, app);
  await broken.send();
  await assert.rejects(pond.run(), { name: "JobFailed", cause: error });
  await broken.send();
  assert.equal(await pond.run({ allowDead: true }), 2);
  await sleepy.send();
  await assert.rejects(pond.run({ limit: 5 }), /left after 5 attempts, the next of `sleepy`/);
  await app.declare("missing").send();
  await assert.rejects(pond.run(), /"missing", which has no function/);
});
