// Sends and acks on the caller's own connection, on a real PostgreSQL.

import assert from "node:assert/strict";
import { test } from "node:test";

import { LeaseLost, WrongDatabase } from "millpond";
import { Pond } from "millpond/testing";
import pg from "pg";

import { appAt, defer, gate, outcomes, postgres, serve, work } from "./helpers.js";

async function connect(t, connectionString) {
  const conn = new pg.Client({ connectionString });
  await conn.connect();
  defer(t, () => conn.end());
  return conn;
}

test("on PostgreSQL", async (t) => {
  const database = await postgres(t);
  const server = await serve(t, "--postgres", database);
  const count = async (conn, table) => (await conn.query(`select from ${table}`)).rowCount;

  await t.test("jobs and events commit with the transaction, with all their options", async (t) => {
    const [app, conn] = [appAt(server), await connect(t, database)];
    const task = app.declare("task", { queue: "sent" });
    const options = {
      key: "k",
      priority: 3,
      delay: "1h",
      ttl: "2h",
      maxAttempts: 4,
      lease: "5s",
      headers: { "a'": "$1" },
    };
    const args = { text: "'); drop table x; -- \0 \\ é", id: 2n ** 63n };
    for (const end of ["rollback", "commit"]) {
      await conn.query("begin");
      const bundle = app.bundle();
      await task.send(args, {
        conn,
        id: "in SQL",
        bundle: bundle.name,
        timeout: "1m",
        backoff: { min: 1, max: 2 },
        ...options,
      });
      await task.send({}, { conn, after: bundle, afterAny: true });
      await app.client.send("bytes", Uint8Array.of(255), { conn });
      assert.equal(await app.client.publish("t", "event", { conn }), undefined);
      await assert.rejects(task.job("in SQL").status(), /has not committed/);
      await conn.query(end);
    }
    const fields = async (job) => {
      const { body, contentType, headers, priority, key, maxAttempts, lease, ...times } = await job.status();
      const spans = [times.deliverAt - times.createdAt, times.expiresAt - times.createdAt];
      return [body, contentType, headers, priority, key, maxAttempts, lease, spans];
    };
    assert.deepEqual(await fields(task.job("in SQL")), await fields(await task.send(args, options)));
    assert.equal((await app.client.queue("sent")).counts.scheduled, 3);
    assert.equal((await app.client.messages("sent")).filter((job) => job.after).length, 1);
    assert.deepEqual([...(await app.client.messages("bytes"))[0].bytes()], [255]);
    assert.equal((await app.client.events("t", { wait: "20s" }))[0].text(), "event");
    assert.equal((await task.send({}, { conn, id: "in SQL" })).duplicate, true);
    await assert.rejects(task.send({}, { conn, priority: -1 }), { name: "InvalidRequest" });
  });

  await t.test("a pool, another database or another kind of server is refused", async (t) => {
    const task = appAt(server).declare("task");
    await assert.rejects(task.send({}, { conn: new pg.Pool() }), /is a pool/);
    await assert.rejects(task.send({}, { conn: null }), /has no `query`/);
    const admin = await connect(t, database.replace("app@", "postgres@"));
    await admin.query("create database other owner app");
    const otherUrl = database.replace(/app$/, "other");
    const other = await connect(t, otherUrl);
    await assert.rejects(task.send({}, { conn: other }), /without millpond/);
    await serve(t, "--postgres", otherUrl);
    await assert.rejects(task.send({}, { conn: other }), WrongDatabase);
    assert.equal(await count(other, "millpond.jobs"), 0);
    await assert.rejects(
      appAt(await serve(t)).client.send("q", "", { conn: other }),
      /does not keep its jobs in PostgreSQL/,
    );
  });

  await t.test("a task's writes commit once with `finish`, and not at all for a canceled job", async (t) => {
    const [app, conn] = [appAt(server), await connect(t, database)];
    await conn.query("create table paid (id text)");
    const [started, canceled, lost] = [gate(), gate(), gate()];
    const pay = app.task("pay", { queue: "paying", backoff: { min: 0, max: 0 } }, async (_, job) => {
      if (job.id === "canceled") await (started.open(), canceled);
      await conn.query("begin");
      await conn.query("insert into paid values ($1)", [job.id]);
      await job.progress("paid");
      await job.finish(conn, { id: 2n ** 63n }).catch(lost.open);
      await conn.query(job.attempt === 1 && job.id !== "canceled" ? "rollback" : "commit");
      return "ignored";
    });
    work(t, app, { concurrency: 1 });
    const job = await pay.send();
    assert.deepEqual([await job.result(), await outcomes(job)], [{ id: 2n ** 63n }, ["failed", "done"]]);
    assert.equal((await job.status()).progress, "paid");

    const doomed = await pay.send({}, { id: "canceled" });
    await started;
    await doomed.cancel().then(canceled.open);
    assert.ok((await lost) instanceof LeaseLost);
    assert.equal(await count(await connect(t, database), "paid"), 1);
  });

  await t.test("results and errors that SQL's text cannot hold are stored all the same", async (t) => {
    const app = appAt(server);
    const task = app.task("nul", { queue: "nul", maxAttempts: 1 }, async ({ fails }, job) => {
      await job.progress("\0");
      if (fails) throw new Error("a\0b");
      return ["\0", 10n ** 30n];
    });
    work(t, app);
    const [done, dead] = await task.sendMany([{}, { fails: true }]);
    assert.deepEqual(await done.result({ timeout: "20s" }), ["\0", 10n ** 30n]);
    await assert.rejects(dead.result({ timeout: "20s" }), /is dead: Error: a.b/);
  });

  await t.test("a pond has real transactions", async (t) => {
    const admin = await connect(t, database.replace("app@", "postgres@"));
    await admin.query("create database pond owner app");
    const url = database.replace(/app$/, "pond");
    const [app, conn] = [appAt({ url: "http://127.0.0.1:9" }), await connect(t, url)];
    const part = app.task("part", (_, job) => job.finish(conn, 7));
    const gather = app.task("gather", (_, job) => job.bundleResults());
    const pond = await Pond.start(app, { postgres: url });
    defer(t, () => pond.close());
    await conn.query("begin");
    await part.send({}, { conn });
    await conn.query("rollback");
    assert.deepEqual(await pond.sent(), []);
    await part.send({}, { conn, bundle: "b" });
    const job = await gather.send({}, { conn, after: "b" });
    assert.deepEqual([await pond.run(), await job.result()], [2, [7]]);
  });
});
