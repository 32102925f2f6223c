// Reading a topic with `for await`.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";

import { MILLPOND_BINARY, appAt, eventually, scratch, serve } from "./helpers.js";

async function topic(t, count, ...flags) {
  const server = await serve(t, ...flags);
  const app = appAt(server, { retryFor: 100 });
  await app.client.publishMany(
    "t",
    Array.from({ length: count }, (_, body) => ({ body })),
  );
  await app.client.setGroup("t", "g", { backoff: { min: 1, max: 1 } });
  return { server, app, client: app.client };
}

async function rest(client) {
  const seen = [];
  for await (const event of client.read("t", "g", { untilEnd: true, batch: 2 }))
    seen.push([event.json(), event.attempt]);
  return seen;
}

test("an event at which the loop is left comes again, unless it was acked", async (t) => {
  const { client } = await topic(t, 5);
  await assert.rejects(async () => {
    for await (const event of client.read("t", "g")) if (event.json() === 1) throw new Error("no luck");
  }, /no luck/);
  assert.equal((await client.group("t", "g")).stuck.offset, 1);
  for await (const event of client.read("t", "g")) {
    if (event.json() === 2) {
      event.ack();
      break;
    }
  }
  for await (const event of client.read("t", "g")) if (event.json() === 3) break;
  assert.deepEqual(await rest(client), [
    [3, 2],
    [4, 1],
  ]);
});

test("a failed event comes again before the later ones, or goes to the dead-letter queue", async (t) => {
  const { client } = await topic(t, 4);
  const seen = [];
  let last;
  for await (const event of client.read("t", "g", { untilEnd: true })) {
    seen.push(event.json());
    if (event.json() === 1 && event.attempt < 3) event.fail(new Error("not yet"));
    if (event.json() === 2) event.fail("hopeless", { dead: true });
    last = event;
  }
  assert.deepEqual(seen, [0, 1, 1, 1, 2, 3]);
  assert.throws(() => last.fail("too late"), /acked already/);
  const [dead] = await client.messages("t.g.dead");
  assert.deepEqual([dead.json(), dead.lastError], [2, "hopeless"]);
});

test("while one event takes long, those before it are acked and its batch stays leased", async (t) => {
  const { client } = await topic(t, 3);
  const seen = [];
  for await (const event of client.read("t", "g", { untilEnd: true, lease: "2s" })) {
    seen.push([event.json(), event.attempt]);
    if (event.json() !== 1) continue;
    await eventually(async () => (await client.group("t", "g")).cursor === 1);
    const another = await client.request("POST", "/api/topics/t/groups/g/poll", { wait: "3s" });
    assert.deepEqual(another.messages, []);
  }
  assert.deepEqual(seen, [
    [0, 1],
    [1, 1],
    [2, 1],
  ]);
});

test("a reader goes on through an outage, and its signal ends it with no event failed", async (t) => {
  const { server, app, client } = await topic(t, 1, "--data", scratch(t));
  const stop = new AbortController();
  const seen = [];
  const reading = (async () => {
    for await (const event of client.read("t", "g", { signal: stop.signal })) {
      seen.push(event.json());
      if (event.json() === 1) stop.abort();
    }
  })();
  await eventually(async () => (await client.group("t", "g")).lag === 0);
  await server.kill();
  await eventually(() => app.log.length > 0);
  await server.start();
  await client.publishMany("t", [{ body: 1 }, { body: 2 }]);
  await reading;
  assert.deepEqual([seen, await rest(client)], [[0, 1], [[2, 1]]]);

  for await (const event of client.read("t", "g", { signal: AbortSignal.timeout(10) }))
    assert.fail(event.text());
});

test("a body that never awaits still has its events acked as it goes", async (t) => {
  const { server, client } = await topic(t, 4);
  const cursors = [];
  for await (const event of client.read("t", "g", { untilEnd: true, lease: "3s" })) {
    const group = execFileSync(MILLPOND_BINARY, ["topic", "group", "t", "g", "--json", "--url", server.url]);
    cursors.push(JSON.parse(group).cursor);
    if (event.json() === 1) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1100);
  }
  assert.equal(cursors[2], 2);
});

test("while the server is away, a signal still ends the loop, and an error still leaves it", async (t) => {
  const { server, client } = await topic(t, 1);
  await assert.rejects(async () => {
    for await (const event of client.read("t", "g")) {
      await server.kill();
      throw new Error(`no luck with ${event.text()}`);
    }
  }, /no luck with 0/);
  for await (const event of client.read("t", "g", { signal: AbortSignal.timeout(300) }))
    assert.fail(event.text());
});

test("a reader that holds events in an outage gives no more after its signal, and ends quietly", async (t) => {
  const { server, app, client } = await topic(t, 3);
  const stop = new AbortController();
  const seen = [];
  for await (const event of client.read("t", "g", { signal: stop.signal })) {
    seen.push(event.json());
    await server.kill();
    stop.abort();
  }
  assert.deepEqual(seen, [0]);
  assert.match(app.log.at(-1), /they may come again/);
});

test("a loop's last acks outlast a dropped connection", async (t) => {
  const { server, client } = await topic(t, 3);
  let drops = 1;
  const flaky = (url, init) =>
    String(url).endsWith("/ack") && drops-- > 0 ? Promise.reject(new TypeError("reset")) : fetch(url, init);
  for await (const event of appAt(server, { fetch: flaky }).client.read("t", "g")) {
    event.ack();
    break;
  }
  assert.equal(drops, -1);
  assert.deepEqual(await rest(client), [
    [1, 1],
    [2, 1],
  ]);
});

test("in an outage, a loop with `untilEnd` ends at its signal, or fails after `retryFor`", async (t) => {
  const { server, client } = await topic(t, 1);
  await server.kill();
  const options = { untilEnd: true, signal: AbortSignal.timeout(300) };
  for await (const event of appAt(server).client.read("t", "g", options)) assert.fail(event.text());
  await assert.rejects(rest(client), { name: "Unavailable" });
});

test("each outage gets the whole of `retryFor`, while a loop waits for another reader's event", async (t) => {
  const { server, client } = await topic(t, 1);
  const [held] = (await client.request("POST", "/api/topics/t/groups/g/poll", {})).messages;
  let polls = 0;
  // The third poll waits for a second and finds nothing, which puts more than `retryFor` between the two outages.
  const flaky = async (url, init) => {
    if (String(url).endsWith("/poll")) {
      if ([1, 4].includes(++polls)) throw new TypeError("reset");
      if (polls === 5)
        await client.request("POST", "/api/topics/t/groups/g/release", { receipts: [held.receipt] });
    }
    return fetch(url, init);
  };
  assert.deepEqual(await rest(appAt(server, { fetch: flaky, retryFor: 100 }).client), [[0, 1]]);
});

test("a refusal of a loop's last acks is logged, although the loop throws an error of its own", async (t) => {
  const { server } = await topic(t, 1);
  const refusal = () =>
    Response.json({ error: { code: "forbidden", message: "not yours" } }, { status: 403 });
  const app = appAt(server, {
    fetch: (url, init) => (String(url).endsWith("/ack") ? refusal() : fetch(url, init)),
  });
  await assert.rejects(async () => {
    for await (const event of app.client.read("t", "g")) {
      event.ack();
      throw new Error("no luck");
    }
  }, /no luck/);
  assert.match(app.log.at(-1), /they may come again: .*not yours/);
});
