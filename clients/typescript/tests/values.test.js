// Arguments and results on their way through JSON.

import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";

import { ExactNumber } from "millpond";
import * as v from "valibot";
import { z } from "zod";

import { appAt, serve, work } from "./helpers.js";

/** Returns a seeded source of whole numbers below its argument. */
function random(seed) {
  return (below) => (seed = (seed * 48271) % 2147483647) % below;
}

/** Returns a number's exact value as a fraction, which shares no code with the package. */
function fraction(text) {
  const [digits, exponent = 0] = text.toLowerCase().split("e");
  const power = BigInt(exponent) - BigInt(digits.split(".")[1]?.length ?? 0);
  const whole = BigInt(digits.replace(".", ""));
  return power < 0 ? [whole, 10n ** -power] : [whole * 10n ** power, 1n];
}

test("no number is changed by a task that passes it on", async (t) => {
  const server = await serve(t);
  const app = appAt(server);
  const echo = app.task("echo", async ({ n }) => n);
  work(t, app, { concurrency: 50 });

  const next = random(1);
  const digits = (most) => Array.from({ length: 1 + next(most) }, () => next(10)).join("");
  const texts = [
    "9007199254740991",
    "9007199254740992",
    "-9007199254740993",
    "1e400",
    "1e-400",
    "5e-324",
    "1e17",
  ];
  texts.push("0.1", "0.10000000000000001", "999999999999999e9", "1234567e9", "9999999e9", "9".repeat(2000));
  while (texts.length < 1000) {
    const parts = [next(2) ? "-" : "", BigInt(digits(22)), next(2) ? `.${digits(20)}` : ""];
    texts.push(
      parts.join("") +
        (next(3) ? "" : `${"eE"[next(2)]}${["", "+", "-"][next(3)]}${next(2) ? next(10) : next(330)}`),
    );
  }
  const messages = texts.map((text) => ({ body: `{"n":${text}}`, headers: { task: "echo" } }));
  const sent = await app.client.sendMany("default", messages);
  for (const [at, { id }] of sent.entries()) {
    const result = await echo.job(id).result();
    const stored = await (await fetch(`${server.url}/api/queues/default/messages/${id}`)).text();
    for (const text of [String(result), /"result":([^,}]+)/.exec(stored)[1]]) {
      const [[a, b], [c, d]] = [fraction(text), fraction(texts[at])];
      assert.ok(a * d === c * b, `${texts[at]} has become ${text}`);
    }
  }
});

test("a number arrives as the plainest type that holds it, and text stays text", async (t) => {
  const app = appAt(await serve(t));
  const text = String.raw`{"a":[9007199254740991,0.30000000000000004,1e21,9007199254740993,0.12345678901234567890],
    "12345678901234567890":"\\\" 12345678901234567890","__proto__":12345678901234567890}`;
  const { id } = await app.client.send("q", `\uFEFF${text}`);
  assert.deepEqual((await app.client.message("q", id)).json(), {
    a: [9007199254740991, 0.1 + 0.2, 1e21, 9007199254740993n, new ExactNumber("0.12345678901234567890")],
    "12345678901234567890": '\\" 12345678901234567890',
    ["__proto__"]: 12345678901234567890n,
  });
});

test("arguments that would arrive changed are refused, with their place", async (t) => {
  const app = appAt(await serve(t));
  const task = app.declare("task");
  const circle = {};
  circle.self = circle;
  const refused = [
    [{ a: [{ at: new Date() }] }, /args\.a\[0\]\.at is of the class Date/],
    [{ ids: new Set() }, /args\.ids is of the class Set/],
    [{ n: NaN }, /args\.n is NaN/],
    [{ id: 2 ** 60 }, /args\.id is 1152921504606847000, which is too large .* bigint/],
    [{ list: [undefined] }, /args\.list\[0\] is undefined/],
    [{ call() {} }, /args\.call is a function/],
    [{ text: "😀".slice(1) }, /lone surrogate/],
    [{ file: new Blob([]) }, /of the class Blob/],
    [circle, /contains itself/],
    [[1], /as one object/],
    [42, /as one object/],
  ];
  for (const [args, message] of refused)
    await assert.rejects(task.send(args), { name: "TypeError", message });
  assert.deepEqual(await app.client.queues(), []);

  const foreign = runInNewContext("({ list: [{}], gone: undefined })");
  const job = await task.send({ foreign, bare: Object.create(null), id: 2n ** 70n });
  assert.equal(
    (await job.status()).text(),
    '{"foreign":{"list":[{}]},"bare":{},"id":1180591620717411303424}',
  );
});

test("a result is stored as its JSON, and one that cannot be makes the job dead at once", async (t) => {
  const app = appAt(await serve(t));
  const row = new (class Row {
    at = new Date(0);
    save = () => {};
  })();
  const results = [row, undefined, new Map(), "é".repeat(600_000), { pending: Promise.resolve() }];
  const give = app.task("give", async ({ at }) => results[at]);
  work(t, app);
  const jobs = await give.sendMany(results.map((_, at) => ({ at })));
  assert.deepEqual(await jobs[0].result(), { at: "1970-01-01T00:00:00.000Z" });
  assert.equal(await jobs[1].result(), null);
  await assert.rejects(jobs[2].result(), /result is of the class Map/);
  await assert.rejects(jobs[3].result(), /over 1 MiB/);
  await assert.rejects(jobs[4].result(), /result\.pending is of the class Promise/);
  assert.equal((await jobs[2].status()).attempt, 1);
});

test("a validator checks the arguments at both ends, and can rebuild them", async (t) => {
  const app = appAt(await serve(t));
  const dated = z.object({ at: z.coerce.date(), id: z.coerce.bigint(), copies: z.number().default(1) });
  const byZod = app.task(
    "zod",
    { args: dated, maxAttempts: 1 },
    ({ at, id, copies }) => `${+at} ${id + 1n} ${copies}`,
  );
  const short = v.objectAsync({
    names: v.arrayAsync(
      v.pipeAsync(
        v.string(),
        v.checkAsync(async (it) => it.length < 4, "too long"),
      ),
    ),
  });
  const byValibot = app.task("valibot", { args: short }, ({ names }) => names.join());
  work(t, app);

  assert.equal(await (await byZod.send({ at: new Date(5), id: 7n })).result(), "5 8 1");
  assert.equal(await (await byValibot.send({ names: ["a", "b"] })).result(), "a,b");
  await assert.rejects(
    byValibot.sendMany([{ names: [] }, { names: ["a", "bcde"] }]),
    /args\.names\.1: too long/,
  );
  await assert.rejects(
    app.declare("date", { args: z.object({ at: z.date() }) }).send({ at: new Date() }),
    /args\.at: /,
  );
  assert.equal((await app.client.messages("default")).length, 2);

  const { id } = await app.client.send(
    "default",
    { at: "never", id: 1 },
    { headers: { task: "zod" }, maxAttempts: 1 },
  );
  await assert.rejects(byZod.job(id).result(), /do not fit task `zod`: args\.at: /);
});
