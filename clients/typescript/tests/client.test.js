// The client's calls, logins, and lost connections.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { runInNewContext } from "node:vm";

import { build } from "esbuild";
import { Forbidden, InvalidRequest, SchemaMismatch, TooLarge, Unauthorized, Unavailable } from "millpond";

import {
  MILLPOND_BINARY,
  appAt,
  defer,
  eventually,
  outcomes,
  proxyTo,
  run,
  scratch,
  serve,
  work,
} from "./helpers.js";

test("messages and queues", async (t) => {
  const { client } = appAt(await serve(t));
  const { settings } = await client.setQueue("a/q", {
    lease: 90_000,
    maxAttempts: Infinity,
    keepDead: Infinity,
    backoff: { min: 5 },
    rate: { limit: 100, per: 1000 },
    labels: { ownerTeam: "a", owner_name: "b" },
  });
  assert.deepEqual(
    [settings.lease, settings.maxAttempts, settings.backoff.min, settings.rate, settings.labels],
    ["1m 30s", -1, "5ms", { limit: 100, per: "1s" }, { ownerTeam: "a", owner_name: "b" }],
  );
  await assert.rejects(client.setQueue("q", { leese: 1 }), InvalidRequest);
  await assert.rejects(client.send("q", "x".repeat(2 << 20)), TooLarge);

  await client.sendMany("a/q", [
    { body: "text" },
    { body: Buffer.from([0, 255, 1]).subarray(1) },
    { body: { a_b: 1 } },
  ]);
  const [text, bytes, json] = await client.receive("a/q", { max: 5, wait: "5s", lease: "1m" });
  assert.deepEqual(
    [text.text(), [...bytes.bytes()], json.json(), json.contentType],
    ["text", [255, 1], { a_b: 1 }, "application/json"],
  );
  assert.throws(() => bytes.text(), /not UTF-8/);
  assert.equal(await client.extend(text, { lease: 5000, progress: { min: 1 } }), "ok");
  assert.deepEqual(
    [await client.ack(text, { made_at: "x", n: 2n ** 64n }), await client.ack(text)],
    ["ok", "gone"],
  );
  const { result, progress, attempts } = await client.message("a/q", text.id);
  assert.deepEqual([result, progress], [{ made_at: "x", n: 2n ** 64n }, { min: 1 }]);
  assert.ok(attempts[0].startedAt instanceof Date);

  await client.nack(bytes, { error: "no luck", dead: true });
  await client.release(json, { delay: "1h" });
  assert.deepEqual(await client.errors("a/q"), [{ error: "no luck", count: 1 }]);
  assert.deepEqual(
    (await client.messages("a/q", { state: "dead" })).map(({ id }) => id),
    [bytes.id],
  );
  assert.equal(await client.redrive("a/q", { error: "luck" }), 1);
  assert.equal((await client.retry("a/q", json.id)).state, "ready");
  assert.deepEqual([(await client.pause("a/q")).paused, (await client.resume("a/q")).paused], [true, false]);
  assert.deepEqual(
    [await client.cancel("a/q", [json.id]), await client.purge("a/q", { state: "ready" })],
    [1, 1],
  );

  await client.sendMany("many", Array(2500).fill({ body: "" }));
  const counts = [100, Infinity, 1500].map(
    async (limit) => (await client.messages("many", { limit })).length,
  );
  assert.deepEqual(await Promise.all(counts), [100, 2500, 1500]);
  await client.deleteQueue("many");
  assert.deepEqual(
    (await client.queues()).map(({ name }) => name),
    ["a/q"],
  );
  assert.equal((await client.request("GET", "/api/me")).has_users, false);
});

test("topics, schedules and schemas", async (t) => {
  const { client } = appAt(await serve(t));
  assert.equal((await client.setTopic("t", { retainFor: 3_600_000, dropUnread: true })).retainFor, "1h");
  assert.deepEqual(
    [await client.publish("t", "a"), await client.publishMany("t", [{ body: 1 }, { body: 2 }])],
    [0, [1, 2]],
  );
  assert.deepEqual(
    (await client.events("t", { from: 1, limit: 1 })).map((event) => event.json()),
    [1],
  );
  assert.equal((await client.setGroup("t", "g", { maxAttempts: 3 })).maxAttempts, 3);
  assert.deepEqual(
    [(await client.seek("t", "g", "end")).lag, (await client.seek("t", "g", new Date(0))).lag],
    [0, 3],
  );
  await client.deleteGroup("t", "g");
  assert.deepEqual([(await client.topic("t")).groups, (await client.topics())[0].endOffset], [[], 3]);
  await client.deleteTopic("t");

  const schema = { type: "object", required: ["user_id"], properties: { user_id: { maximum: 2n ** 63n } } };
  await client.setSchema("s", schema);
  assert.deepEqual([(await client.schema("s@1")).schema, (await client.schemas()).length], [schema, 1]);
  await client.setQueue("q", { schema: "s" });
  await assert.rejects(client.send("q", {}), SchemaMismatch);
  await client.setQueue("q", { schema: null });
  await client.deleteSchema("s");

  const schedule = await client.setSchedule("n", {
    queue: "q",
    message: { body: "hi" },
    cron: "0 2 * * *",
    maxRuns: 5,
  });
  assert.equal(schedule.nextRuns[0].getUTCHours(), 2);
  assert.deepEqual(
    [(await client.pauseSchedule("n")).paused, (await client.resumeSchedule("n")).paused],
    [true, false],
  );
  await client.deleteSchedule("n");
  await assert.rejects(client.schedule("n"), { name: "NotFound" });
});

for (const [name, options] of [
  ["Node's client", {}],
  ["fetch", { fetch }],
]) {
  test(`over ${name}, a send whose reply is lost is stored once, and a publish is not repeated`, async (t) => {
    const proxy = await proxyTo(t, await serve(t));
    const { client } = appAt(proxy, options);
    proxy.loseReplyTo("/api/commit");
    await client.send("q", "once");
    assert.equal((await client.queue("q")).counts.ready, 1);
    proxy.loseReplyTo("/publish");
    await assert.rejects(client.publish("t", "once"), {
      name: "Unavailable",
      message: /may have taken effect/,
    });
    assert.equal((await client.topic("t")).endOffset, 1);
  });

  test(`over ${name}, calls wait for a server that is away`, async (t) => {
    const server = await serve(t, "--data", scratch(t));
    const app = appAt(server, { retryFor: "1m", ...options });
    const task = app.task("task", () => 42);
    const result = (await task.send()).result();
    await server.kill();
    await assert.rejects(appAt(server, { retryFor: 50, ...options }).client.queues(), Unavailable);
    const published = appAt(server, { retryFor: "1m", ...options }).client.publish("t", "late");
    work(t, app);
    await eventually(() => app.log.some((line) => line.includes("will keep trying")));
    await server.start();
    assert.deepEqual([await result, await published], [42, 0]);
  });
}

test("thousands of sends at once get through while as many wait for results", async (t) => {
  const app = appAt(await serve(t));
  const task = app.task("task", ({ n }) => n);
  const early = (await task.sendMany(Array(100).fill({ n: 1 }))).map((job) => job.result());
  await Promise.all(Array.from({ length: 2000 }, () => task.send({ n: 0 })));
  work(t, app);
  assert.deepEqual(await Promise.all(early), Array(100).fill(1));
});

test("logins and TLS, for the worker too", async (t) => {
  const dir = scratch(t);
  const [config, cert, key] = ["millpond.toml", "cert.pem", "key.pem"].map((name) => `${dir}/${name}`);
  const openssl =
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
  await run("openssl", [...openssl.split(" "), "-keyout", key, "-out", cert]);
  writeFileSync(config, "");
  const add = (...words) => run(MILLPOND_BINARY, ["user", "add", "--config", config, "--role", ...words]);
  const adding = add("admin", "root");
  adding.child.stdin.end("pass:wörd@1234\n");
  await adding;
  const token = (await add("worker", "mailer", "--token")).stdout;
  const { port } = await serve(t, "--memory", "--config", config, "--tls-cert", cert, "--tls-key", key);
  const url = `https://127.0.0.1:${port}`;

  await assert.rejects(appAt({ url }, { token }).client.queues(), /is not trusted .* MILLPOND_CA_CERT/);
  await assert.rejects(
    appAt({ url: (await serve(t)).url.replace("http", "https") }).client.queues(),
    /does not speak TLS/,
  );
  await assert.rejects(
    appAt({ url }, { caCert: cert, token: "wrong" }).work({ queues: ["q"] }),
    Unauthorized,
  );

  const shop = (url, options) => {
    const app = appAt({ url }, { name: "shop", caCert: cert, ...options });
    const task = app.task("task", () => 42);
    task.schedule("0 2 * * *");
    return { app, task };
  };
  const worker = shop(url, { token });
  await assert.rejects(
    worker.app.work(),
    (error) => error instanceof Forbidden && /setSchedules/.test(error.message),
  );
  await shop(url.replace("//", `//root:${encodeURIComponent("pass:wörd@1234")}@`)).app.setSchedules();
  work(t, worker.app);
  assert.equal(await (await worker.task.send()).result(), 42);
});

test("acks get through a proxy that takes only small requests", async (t) => {
  const server = await serve(t);
  const proxy = createServer(async (request, response) => {
    const body = Buffer.concat(await request.toArray());
    if (body.length > 2000) return response.writeHead(413).end();
    const reply = await fetch(server.url + request.url, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body,
    });
    response.end(await reply.text());
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  defer(t, () => void proxy.close());
  const app = appAt({ url: `http://127.0.0.1:${proxy.address().port}` });
  app.task("task", () => "x".repeat(500));
  const jobs = await appAt(server).declare("task").sendMany(Array(100).fill({}));
  work(t, app, { concurrency: 50 });
  for (const job of jobs) assert.deepEqual(await outcomes(job), ["done"]);
});

test("a sender works in an ES module bundle for Node", async (t) => {
  const { url } = await serve(t);
  const contents = `import { App } from "millpond"; await new App("${url}").client.send("q", new ArrayBuffer(3));`;
  const outfile = `${scratch(t)}/bundle.mjs`;
  await build({
    stdin: { contents, resolveDir: "." },
    bundle: true,
    platform: "node",
    outfile,
    format: "esm",
  });
  await run(process.execPath, [outfile]);
  assert.equal((await appAt({ url }).client.messages("q"))[0].text(), "\0\0\0");
});

test("a bundle for another runtime sends with nothing but the web's globals", async (t) => {
  const server = await serve(t);
  const app = appAt(server);
  app.task("double", ({ n }) => 2n * n);
  work(t, app);
  const contents = `import { App } from "millpond";
    const app = new App(url);
    app.declare("double").send({ n: 2n ** 60n }).then((job) => job.result())
      .then((result) => app.work().catch((error) => resolve([result, error.message])), resolve);`;
  const outfile = `${scratch(t)}/bundle.js`;
  await build({
    stdin: { contents, resolveDir: "." },
    bundle: true,
    platform: "neutral",
    outfile,
    format: "iife",
  });
  const globals = { fetch, crypto, URL, AbortController, TextEncoder, setTimeout, clearTimeout, performance };
  const [result, refusal] = await new Promise((resolve) =>
    runInNewContext(readFileSync(outfile, "utf8"), { ...globals, url: server.url, resolve }),
  );
  assert.equal(result, 2n ** 61n);
  assert.match(refusal, /a worker needs Node/);
});
