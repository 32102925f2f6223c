// Servers, databases and workers for the tests. scripts/test-typescript sets ROOT and MILLPOND_BINARY.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { chmodSync, mkdtempSync, rmSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";

import { App } from "millpond";

export const { ROOT, MILLPOND_BINARY } = process.env;
export const run = promisify(execFile);

const cleanUps = new WeakMap();

/** Calls `cleanUp` after the test, before whatever was deferred earlier. */
export function defer(t, cleanUp) {
  if (!cleanUps.has(t)) {
    cleanUps.set(t, []);
    t.after(async () => {
      const errors = [];
      for (const next of cleanUps.get(t).reverse())
        await (async () => next())().catch((it) => errors.push(it));
      assert.deepEqual(errors, []);
    });
  }
  cleanUps.get(t).push(cleanUp);
}

/** Returns the first true value that `look` gives, and fails if there is none within 30 seconds. */
export async function eventually(look) {
  for (const giveUpAt = Date.now() + 30_000; Date.now() < giveUpAt; await setTimeout(20)) {
    const found = await look();
    if (found) return found;
  }
  assert.fail(`this does not come true: ${look}`);
}

export function scratch(t) {
  const dir = mkdtempSync(`${tmpdir()}/millpond-`);
  defer(t, () => rmSync(dir, { recursive: true, force: true }));
  return dir;
}

/** Starts a process that is killed after the test. `lines` has its output so far. */
export function start(t, command, args, env = {}) {
  const child = spawn(command, args, { env: { ...process.env, ...env }, stdio: ["pipe", "pipe", "inherit"] });
  const lines = [];
  createInterface(child.stdout).on("line", (line) => lines.push(line));
  const exited = once(child, "close").then(([status, signal]) => status ?? signal);
  const kill = () => (child.kill("SIGKILL"), exited);
  defer(t, kill);
  const says = (words) => eventually(() => lines.find((line) => line.includes(words)));
  return { child, lines, exited, kill, says };
}

async function listen(server, port = 0) {
  await once(server.listen(port, "127.0.0.1"), "listening");
  return server.address().port;
}

/** Returns a port below the range that the system assigns, so that it stays free while its server is down. */
export async function freePort() {
  for (;;) {
    const probe = createServer();
    // Each of the test files that run at once has ports of its own, as far as their process ids differ.
    const port = await listen(
      probe,
      20_000 + (process.pid % 100) * 100 + Math.floor(Math.random() * 100),
    ).catch(() => 0);
    if (port) return (await promisify(probe.close).call(probe), port);
  }
}

/** Starts a server, in memory unless the flags say otherwise. It can be killed and started again. */
export async function serve(t, ...flags) {
  const port = await freePort();
  const args = [
    "serve",
    "--http",
    `127.0.0.1:${port}`,
    "--stomp",
    "off",
    ...(flags.length ? flags : ["--memory"]),
  ];
  const server = {
    port,
    url: `http://127.0.0.1:${port}`,
    async start() {
      const process = start(t, MILLPOND_BINARY, args, { MILLPOND_LOG_LEVEL: "error" });
      server.kill = process.kill;
      await process.says("/receive");
    },
  };
  await server.start();
  return server;
}

/** Starts a private PostgreSQL cluster, and returns the URL of its database. */
export async function postgres(t) {
  const [script, dir, port] = [
    `${ROOT}/scripts/postgres`,
    mkdtempSync(`${tmpdir()}/millpond-`),
    await freePort(),
  ];
  chmodSync(dir, 0o755);
  const keeper = start(t, script, ["keep", dir]);
  defer(t, () => (keeper.child.stdin.end(), keeper.exited));
  await run(script, ["create", dir, String(port)]);
  return `postgres://app@127.0.0.1:${port}/app`;
}

/** Returns an app whose log is the array `log`. */
export function appAt({ url }, options = {}) {
  const log = [];
  const logger = { info: (it) => log.push(it), warn: (it) => log.push(it), error: (it) => log.push(it) };
  return Object.assign(new App({ url, logger, ...options }), { log });
}

/** Starts a worker in this process, and returns what shuts it down. That happens after the test in any case. */
export function work(t, app, options = {}) {
  const controller = new AbortController();
  const working = app.work({ signal: controller.signal, ...options });
  const stop = () => (controller.abort(), working);
  defer(t, stop);
  return stop;
}

export async function outcomes(job) {
  await job.result().catch(() => {});
  return (await job.status()).attempts.map((attempt) => attempt.outcome);
}

export function gate() {
  let open;
  return Object.assign(new Promise((resolve) => (open = resolve)), { open });
}

/** Starts a proxy. After `loseReplyTo(text)`, it drops the connection in place of one reply to such a request. */
export async function proxyTo(t, server) {
  let marker;
  const proxy = createServer((client) => {
    const upstream = connect(server.port, "127.0.0.1");
    let isDoomed = false;
    client.on("data", (bytes) => {
      if (marker && bytes.includes(marker)) [isDoomed, marker] = [true, undefined];
      upstream.write(bytes);
    });
    upstream.on("data", (bytes) => (isDoomed ? client.destroy() : client.write(bytes)));
    for (const socket of [client, upstream]) {
      socket.on("error", () => {}).on("close", () => [client, upstream].forEach((it) => it.destroy()));
    }
  });
  defer(t, () => void proxy.close());
  return { url: `http://127.0.0.1:${await listen(proxy)}`, loseReplyTo: (text) => (marker = text) };
}
