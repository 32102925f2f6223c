// Starts a millpond server and headless Chromium for the dashboard's tests. `BINARY` names the server's
// binary, and `CHROMIUM` names the browser if it is not on the PATH.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { chromium } from "playwright-core";

const BINARY = resolve(process.env.BINARY);

export function launch() {
  const executablePath =
    process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath });
}

export class Server {
  dir = mkdtempSync(join(tmpdir(), "millpond-"));
  port = 0;

  async start(...flags) {
    const words = ["serve", "--http", `127.0.0.1:${this.port}`, "--stomp", "off", ...flags];
    this.process = spawn(BINARY, words, { cwd: this.dir, stdio: ["ignore", "pipe", "inherit"] });
    this.exit = once(this.process, "exit");
    let banner = "";
    for await (const text of this.process.stdout) if ((banner += text).includes("/receive")) break;
    [this.url, this.port] = /http:\/\/127\.0\.0\.1:(\d+)/.exec(banner);
    return this;
  }

  async kill() {
    this.process?.kill("SIGKILL");
    await this.exit;
  }

  async remove() {
    await this.kill();
    rmSync(this.dir, { recursive: true });
  }

  cli(words, input = "") {
    const env = { ...process.env, MILLPOND_URL: this.url };
    return execFileSync(BINARY, words, { cwd: this.dir, env, input, encoding: "utf8", stdio: "pipe" }).trim();
  }

  /** Calls the native API, and returns the reply's JSON. `route` lists the path's segments after /api. */
  async api(method, route, request) {
    const headers = {
      "Content-Type": "application/json",
      ...(this.token && { Authorization: `Bearer ${this.token}` }),
    };
    const url = `${this.url}/api/${route.map(encodeURIComponent).join("/")}`;
    const reply = await fetch(url, { method, headers, body: request && JSON.stringify(request) });
    const answer = await reply.json();
    assert.ok(reply.ok, JSON.stringify(answer));
    return answer;
  }

  send(queue, ...messages) {
    return this.api("POST", ["queues", queue, "send"], { messages });
  }

  /** Sends jobs, and nacks them as dead with `error`. The queue must have no other ready jobs. */
  async sendDead(queue, error, ...messages) {
    await this.send(queue, ...messages);
    const receipts = await this.receive(queue, messages.length);
    await this.api("POST", ["queues", queue, "nack"], { receipts, error, dead: true });
  }

  async receive(queue, max, worker) {
    const { messages } = await this.api("POST", ["queues", queue, "receive"], { max, worker });
    return messages.map((job) => job.receipt);
  }

  async counts(queue) {
    return (await this.api("GET", ["queues", queue])).counts;
  }
}

/** Opens a page. `page.errors` collects its errors, warnings, dialogs and requests to other servers. */
export async function open(browser, server, hash, options = {}) {
  const page = await browser.newPage({ locale: "en-GB", timezoneId: "America/New_York", ...options });
  page.setDefaultTimeout(20_000);
  page.errors = [];
  page.on("console", (line) => ["error", "warning"].includes(line.type()) && page.errors.push(line.text()));
  page.on("pageerror", (error) => page.errors.push(error.stack));
  page.on("dialog", (dialog) => page.errors.push(dialog.message()));
  page.on("request", (request) => request.url().includes(server.url) || page.errors.push(request.url()));
  await page.goto(`${server.url}/${hash}`);
  return page;
}

/** Navigates to `hash` within the dashboard, and waits until the page has loaded. */
export async function visit(page, hash) {
  await page.evaluate((to) => {
    if (location.hash === to) return null;
    location.hash = to;
    return new Promise((done) => addEventListener("hashchange", () => done(), { once: true }));
  }, hash);
  await page.locator("main:not([aria-busy])").waitFor();
}
