// Measures how soon each dashboard page is drawn, and how much server CPU an open page uses, with 1,000
// queues and a million messages. Prints Markdown. Needs Linux.
//
//   BINARY=target/release/millpond node tests/dashboard/measure.js [SERVER FLAG...]

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Server, launch, open } from "./harness.js";

const ROUNDS = 5;
const WATCH_MS = 10_000;
const browser = await launch();
const server = await new Server().start(...process.argv.slice(2));
const jobs = (count) => Array(count).fill({ body: "x".repeat(256) });
for (let at = 0; at < 10; at++) await server.sendDead("large", `error ${at}`, ...jobs(10_000));
for (let at = 0; at < 80; at++) await server.send("large", ...jobs(10_000));
await server.send("large", { id: "last", body: "" });
for (let at = 1; at < 1000; at++) await server.send(`queue-${at}`, ...jobs(100));
for (let at = 0; at < 100; at++) {
  await server.api("POST", ["topics", `topic-${at}`, "publish"], { messages: jobs(100) });
  await server.api("PUT", ["schedules", `schedule-${at}`], {
    cron: "@yearly",
    queue: "large",
    message: { body: "" },
  });
}

/** Returns the server's CPU time in milliseconds. Linux counts it in hundredths of a second. */
function cpuMs() {
  const fields = readFileSync(`/proc/${server.process.pid}/stat`, "utf8").split(" ");
  return (Number(fields[13]) + Number(fields[14])) * 10;
}

/** Runs in the page. Sets `window.readyAt` to the time from navigation until the content is drawn. */
function timeReady() {
  new MutationObserver((_, observer) => {
    if (!document.querySelector("main:not([aria-busy]) h1")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => (window.readyAt = performance.now())));
  }).observe(document, { subtree: true, childList: true, attributes: true });
}

const PAGES = {
  "the queues": "",
  "a queue of 900,000": "queues/large",
  "a search that goes through it all": "queues/large?error=none",
  "its last job": "queues/large/jobs/last",
  "100 topics": "topics",
  "a topic": "topics/topic-1",
  "100 schedules": "schedules",
};
console.log("| page | ready in ms | the server, while it is open: % of a core |\n|---|---|---|");
for (const [name, place] of Object.entries(PAGES)) {
  const page = await open(browser, server, `#/${place}`);
  const times = [];
  await page.addInitScript(timeReady);
  for (let round = 0; round < ROUNDS; round++) {
    await page.reload();
    times.push(await (await page.waitForFunction(() => window.readyAt)).jsonValue());
  }
  // Keep the counts changing, since that makes the page fetch its lists again.
  const changing = setInterval(() => server.send("large", ...jobs(1)), 1000);
  const before = cpuMs();
  await sleep(WATCH_MS);
  clearInterval(changing);
  const median = times.sort((a, b) => a - b)[ROUNDS >> 1];
  const share = ((cpuMs() - before) / WATCH_MS) * 100;
  console.log(`| ${name} | ${median.toFixed(0)} | ${share.toFixed(1)} |`, ...page.errors);
  await page.close();
}
await browser.close();
await server.remove();
