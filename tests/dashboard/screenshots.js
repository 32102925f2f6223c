// Takes screenshots of every dashboard page with made-up jobs: desktop and phone, light and dark.
//
//   BINARY=target/release/millpond node tests/dashboard/screenshots.js DIR

import { setTimeout as sleep } from "node:timers/promises";
import { Server, launch, open, visit } from "./harness.js";

const SCREENS = {
  desktop: { viewport: { width: 1200, height: 800 } },
  phone: { viewport: { width: 390, height: 800 }, isMobile: true },
};
const PAGES = {
  overview: "",
  queue: "queues/emails",
  job: "queues/emails/jobs/receipt-4100",
  topics: "topics",
  topic: "topics/orders",
  schedules: "schedules",
  schedule: "schedules/weekly-sales",
};

const browser = await launch();
const server = await new Server().start("--memory");
const many = (count, make) => Array.from({ length: count }, (_, at) => make(at));
const shoot = (page, name) => page.screenshot({ path: `${process.argv[2]}/${name}.png`, fullPage: true });
const pages = {};
for (const [screen, options] of Object.entries(SCREENS)) {
  pages[screen] = await open(browser, server, "", options);
  await visit(pages[screen], "#/");
  await shoot(pages[screen], `${screen}-empty`);
}

const email = (number) => ({
  id: `receipt-${number}`,
  json: { to: `customer${number}@example.org`, template: "receipt", order: { id: number, lines: [3, 14] } },
  headers: { tenant: "eu-1" },
});
await server.sendDead(
  "emails",
  "SMTP 421: too many connections from this address",
  ...many(11, (at) => email(4100 + at)),
);
await server.sendDead(
  "emails",
  "KeyError: 'locale' in render_receipt (templates.py:88)",
  ...many(3, (at) => email(4200 + at)),
);
await server.send("invoices.pdf", ...many(37, () => ({ body: "" })));
await server.send("reminders", ...many(1204, () => ({ body: "", delay: "3h" })));
await server.api("POST", ["topics", "orders", "publish"], {
  messages: many(420, (id) => ({ json: { id, event: "paid", cents: 1999 + id } })),
});
for (const [group, to] of Object.entries({ billing: 420, shipping: 395, analytics: 130 })) {
  await server.api("POST", ["topics", "orders", "groups", group, "seek"], { to });
}
server.cli([
  "schedule",
  "set",
  "weekly-sales",
  "reports",
  '{"report":"sales"}',
  "--cron",
  "0 9 * * MON",
  "--timezone",
  "Europe/Berlin",
]);
server.cli(["schedule", "set", "clean-up", "reports", "tmp", "--cron", "30 2 * * *", "--paused"]);

const leased = {};
for (let tick = 0; tick < 64; tick++) {
  const wave = (period) => 1 + 0.35 * Math.sin(tick / period) + 0.15 * Math.sin(tick * 1.7);
  const rates = {
    emails: [60 * wave(5), 150],
    "images.resize": [90 * wave(8), 70],
    webhooks: [140 * wave(3), 300],
  };
  for (const [queue, [sent, taken]] of Object.entries(rates)) {
    await server.send(queue, ...many(Math.round(sent), (at) => ({ json: { tick, at } })));
    await server.api("POST", ["queues", queue, "ack"], { receipts: leased[queue] ?? [] });
    leased[queue] = await server.receive(queue, taken);
  }
  await sleep(500);
}
for (const [name, place] of Object.entries(PAGES)) {
  for (const [screen, page] of Object.entries(pages)) {
    await visit(page, `#/${place}`);
    for (const colorScheme of ["dark", "light"]) {
      await page.emulateMedia({ colorScheme });
      await shoot(page, `${screen}-${name}-${colorScheme}`);
    }
  }
}
for (const [screen, page] of Object.entries(pages)) {
  await visit(page, "#/queues/emails");
  await page.getByRole("button", { name: "Settings" }).click();
  await page.screenshot({ path: `${process.argv[2]}/${screen}-settings.png` });
  await visit(page, "#/sign-in");
  await shoot(page, `${screen}-sign-in`);
}
await browser.close();
await server.remove();
