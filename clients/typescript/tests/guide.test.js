// The package's types, and the code of its guide.

import assert from "node:assert/strict";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { test } from "node:test";

import * as imported from "millpond";

import { ROOT, postgres, run, serve, start } from "./helpers.js";

const TSC = "node_modules/.bin/tsc";
const STRICT = ["--noEmit", "--strict", "--target", "es2022", "--module", "nodenext"];
const TSX = ["--import", "tsx"];

/** Runs a program, and returns its output. If it fails, the test fails with that output. */
async function output(program, args, env = {}) {
  const ended = await run(program, args, {
    env: { ...process.env, ...env, NODE_TEST_CONTEXT: undefined },
  }).catch((it) => it);
  assert.ok(!(ended instanceof Error), ended.stdout + ended.stderr);
  return ended.stdout;
}

test("`import` and `require` get the same classes", () => {
  const required = createRequire(import.meta.url)("millpond");
  assert.ok("App" in required);
  for (const [name, value] of Object.entries(required)) assert.equal(imported[name], value);
});

test("right calls pass the type checker, and wrong ones do not", async () => {
  await output(TSC, [...STRICT, "--exactOptionalPropertyTypes", "--skipLibCheck", "typed.ts", "typed.cts"]);
  // This checks the package's own declarations too, in a project that has the web's types and not Node's.
  const forTheWeb = ["--typeRoots", "none", "--lib", "es2022,dom"];
  await output(TSC, [...STRICT, ...forTheWeb, "node_modules/millpond/dist/index.d.ts"]);
});

test("the guide's code has the right types, and prints what it says", async (t) => {
  // A block that begins with a file's name is that file. The others make up one program.
  const blocks = [
    ...readFileSync(`${ROOT}/docs/typescript.md`, "utf8").matchAll(
      /^```ts\n(?:\/\/ (\S+\.ts)\n)?([^]*?)^```/gm,
    ),
  ];
  const files = Object.fromEntries(blocks.filter(([, name]) => name).map(([, name, code]) => [name, code]));
  const [first, ...later] = blocks.filter(([, name]) => !name).map(([, , code]) => code);
  // The first block's job is for the guide's worker. The later tasks are only in this program, so it starts a worker
  // of its own, once its standard input is closed.
  const ownWorker =
    "const stop = new AbortController();\nconst worker = app.work({ signal: stop.signal });\n";
  files["main.ts"] = [
    first,
    "await process.stdin.toArray();\n",
    ownWorker,
    ...later,
    "stop.abort();\nawait worker;\n",
  ].join("");
  mkdirSync("guide", { recursive: true });
  for (const [name, code] of Object.entries(files)) writeFileSync(`guide/${name}`, code);
  await output(TSC, [...STRICT, "--skipLibCheck", ...Object.keys(files).map((name) => `guide/${name}`)]);

  const database = await postgres(t);
  await run(`${ROOT}/scripts/postgres`, [
    "psql",
    database,
    "-c",
    "create table orders (id int); create table payments (id int)",
  ]);
  const env = { DATABASE_URL: database, MILLPOND_URL: (await serve(t, "--postgres", database)).url };
  const worker = start(t, process.execPath, [...TSX, "guide/worker.ts"], env);
  const main = start(t, process.execPath, [...TSX, "guide/main.ts"], env);
  await main.says("report-42.pdf");
  worker.child.kill("SIGTERM");
  assert.equal(await worker.exited, 0);
  main.child.stdin.end();
  assert.equal(await main.exited, 0);
  const promised = [...files["main.ts"].matchAll(/console\.log\(.*\); \/\/ (.*)/g)].map(([, line]) => line);
  assert.deepEqual(
    main.lines.filter((line) => !line.startsWith("millpond: ")),
    promised,
  );
  assert.match(await output(process.execPath, [...TSX, "guide/report.test.ts"]), /pass 1/);
});
