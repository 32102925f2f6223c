// Tests the dashboard in headless Chromium, against the binary that `BINARY` names.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { after, describe, test } from "node:test";
import { Server, launch, open, visit } from "./harness.js";

const browser = await launch();
after(() => browser.close());

const MARKUP = `<img src=x onerror=alert(1)>  "'&amp;/?#%41</script>`;
const PHONE = { viewport: { width: 360, height: 740 }, isMobile: true, hasTouch: true };

/**
 * Declares a test. `run` gets a server of its own, not yet started, and a function that opens a page.
 * The test fails if a page has an error that does not match `expected`.
 */
function story(name, run, expected = /^$/) {
  test(name, async (t) => {
    const server = new Server();
    const pages = [];
    t.after(() => server.remove());
    await run(server, async (hash = "", options) => {
      const page = await open(browser, server, hash, options);
      pages.push(page);
      return page;
    });
    for (const page of pages) await page.close();
    assert.deepEqual(
      pages.flatMap((page) => page.errors).filter((error) => !expected.test(error)),
      [],
    );
  });
}

const see = (within, text) => within.getByText(text).first().waitFor();
const press = (within, name) => within.getByRole("button", { name, exact: true }).click();
const card = (page, name) => page.getByRole("region", { name, exact: true });

describe("the dashboard", { concurrency: 3 }, () => {
  story("a failed job is found, read, redriven and seen to finish", async (server, show) => {
    await server.start();
    await server.api("PUT", ["queues", "emails"], { keep_finished: "1h" });
    await server.sendDead("emails", "550 no such mailbox", {
      id: "welcome",
      body: '{"n":12345678901234567890,"a":[]}',
    });
    const page = await show();
    await card(page, "Needs attention")
      .getByRole("link", { name: /dead jobs/ })
      .click();
    await card(page, "Why jobs died").getByRole("link", { name: "550 no such mailbox" }).click();
    await page.getByRole("link", { name: "welcome" }).click();
    await see(card(page, "Last error"), "550 no such mailbox");
    assert.equal(
      await card(page, "Body").locator("pre").textContent(),
      '{\n  "n": 12345678901234567890,\n  "a": []\n}',
    );
    await press(page, "Redrive");
    await see(page, /No worker is receiving|Waiting for its turn/);
    const receipts = await server.receive("emails", 1, "mailer-1");
    await see(card(page, "Details"), "mailer-1");
    await server.api("POST", ["queues", "emails", "ack"], { receipts });
    await see(page, "It ended after 1 attempt");
    await server.api("POST", ["queues", "emails", "purge"], { all: true });
    await see(page, "Finished, or never there");
  });

  story("one click redrives a group and no other, by keyboard too", async (server, show) => {
    await server.start();
    await server.sendDead("q", "timeout", { body: "" }, { body: "" });
    await server.sendDead("q", "timeout again", { body: "", key: "k" });
    const page = await show("#/queues/q");
    const redrive = page.locator('tr[data-key="timeout"] button');
    await redrive.waitFor();
    while (!(await redrive.evaluate((button) => button === document.activeElement)))
      await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    await see(page, "Redrove 2 jobs");
    assert.equal((await server.counts("q")).dead, 1);

    await page.keyboard.press("/");
    await page.keyboard.type("again");
    await page.getByLabel("Find by").selectOption("error");
    await server.send("q", { body: "a refresh keeps what was typed" });
    await see(page, "a refresh keeps what was typed");
    await page.keyboard.press("Enter");
    await page.waitForURL(/error=again/);
    await page.reload();
    await see(card(page, "Jobs"), "timeout again");
    assert.equal(await card(page, "Jobs").locator("tbody tr").count(), 1);
  });

  story("a double click acts once, and groups keep their places", async (server, show) => {
    await server.start();
    await server.sendDead("q", "first", { body: "" }, { body: "" });
    await server.sendDead("q", "second", { body: "" });
    const page = await show("#/queues/q");
    const groups = card(page, "Why jobs died");
    await see(groups, "second");
    await server.sendDead("q", "second", { body: "" }, { body: "" });
    await see(groups, "3");
    assert.deepEqual(await groups.getByRole("link").allTextContents(), ["first", "second"]);

    const changes = [];
    page.on("request", (request) => request.method() === "POST" && changes.push(request.postData()));
    await groups.locator("tbody button").first().click();
    await groups.getByText("first").waitFor({ state: "detached" });
    await page.mouse.down({ clickCount: 2 });
    await page.mouse.up({ clickCount: 2 });
    await press(page, "Pause");
    await see(page.locator(".heading"), "paused");
    assert.deepEqual(changes, ['{"error":"first","exact":true}', "{}"]);
    assert.equal(await page.locator(":focus").textContent(), "Resume");
  });

  story(
    "an empty server shows how to start, and a queue is looked after",
    async (server, show) => {
      await server.start();
      const page = await show();
      await see(page, `curl ${server.url}/api/queues/emails/send`);
      await press(page, "Send a test job");
      await press(page, "Send");
      await see(card(page, "Body"), '"hello": "world"');
      await visit(page, "#/");
      await see(card(page, "Needs attention"), "no workers");
      await visit(page, "#/queues/emails");
      await press(page, "Pause");
      await see(page.locator(".heading"), "paused");

      await press(page, "Settings");
      await page.getByLabel("lease", { exact: true }).fill("soon");
      await press(page, "Save");
      await see(page.getByRole("dialog").getByRole("alert"), "soon");
      const typed = { lease: "5m", rate: "100/1m", backoff: "2s to 1m", max_attempts: "3", keep_dead: "7d" };
      for (const [name, value] of Object.entries(typed))
        await page.getByLabel(name, { exact: true }).fill(value);
      await press(page, "Save");
      await see(page, "removed for good");
      await page.keyboard.press("Enter");
      await see(page, "Nothing has been saved");
      await press(page, "Save");
      await press(page, "Save and remove");
      await see(card(page, "Settings"), "100/1m");
      const { settings, paused } = await server.api("GET", ["queues", "emails"]);
      assert.deepEqual(
        [paused, settings.lease, settings.max_attempts, settings.backoff],
        [true, "5m", 3, { min: "2s", max: "1m" }],
      );

      await server.send("emails", { id: "other", body: "" });
      for (const [hash, opener, verb, left] of [
        ["/jobs/other", "Cancel…", "Cancel the job", 1],
        ["?state=ready", "Purge…", "Purge", 0],
      ]) {
        await visit(page, `#/queues/emails${hash}`);
        await press(page, opener);
        await page.keyboard.press("Enter");
        await page.getByRole("dialog").waitFor({ state: "detached" });
        assert.equal((await server.counts("emails")).ready, left + 1);
        await press(page, opener);
        await press(page, verb);
        await page.getByRole("dialog").waitFor({ state: "detached" });
        assert.equal((await server.counts("emails")).ready, left);
      }
      await press(page, "Delete…");
      await press(page, "Delete");
      await see(page, "No queues yet");
    },
    /status of 400/,
  );

  story("markup appears as typed, and fits a phone", async (server, show) => {
    await server.start();
    const message = { body: MARKUP, content_type: "text/html", headers: { [MARKUP]: MARKUP } };
    const name = encodeURIComponent(MARKUP);
    const long = "w".repeat(256);
    await server.sendDead(MARKUP, MARKUP, { ...message, id: MARKUP, key: MARKUP });
    await server.sendDead(long, long, { id: long, body: long });
    await server.api("POST", ["topics", MARKUP, "publish"], message);
    await server.api("POST", ["topics", MARKUP, "groups", MARKUP, "poll"], {});
    await server.api("PUT", ["schedules", MARKUP], { cron: "@daily", queue: MARKUP, message });
    const page = await show("", PHONE);
    const places = [
      ["", 2],
      [`queues/${name}`, 5],
      [`queues/${name}/jobs/${name}`, 7],
      ["topics", 2],
      [`topics/${name}`, 3],
      [`topics/${name}/0`, 4],
      ["schedules", 2],
      [`schedules/${name}`, 5],
      [`queues/${long}`, 0],
      [`queues/${long}/jobs/${long}`, 0],
    ];
    for (const [place, least] of places) {
      await visit(page, `#/${place}`);
      const times = (await page.locator("main").textContent()).split(MARKUP).length - 1;
      assert.ok(times >= least, `${place} has it ${times} times`);
      assert.equal(await page.locator("main img, main script").count(), 0);
      const spills = await page.evaluate(
        () =>
          [document.documentElement, ...document.querySelectorAll(".card")].filter(
            (box) => box.scrollWidth > Math.min(box.clientWidth, 360),
          ).length,
      );
      assert.equal(spills, 0, place);
    }
    const policy = (await fetch(server.url)).headers.get("content-security-policy");
    assert.match(policy, /default-src 'none'; script-src 'self';.*require-trusted-types-for/);
  });

  story("binary is hex, and a large body is cut and downloads whole", async (server, show) => {
    await server.start();
    const bytes = Buffer.from(Array.from({ length: 500_000 }, (_, at) => 255 - (at % 256)));
    await server.send(
      "q",
      { id: "bytes", body_base64: bytes.toString("base64") },
      { id: "text", body: "é".repeat(400_000) },
    );
    const page = await show("#/queues/q/jobs/bytes");
    await see(page, "000000  ff fe fd");
    for (const [id, whole] of [
      ["bytes", bytes],
      ["text", Buffer.from("é".repeat(400_000))],
    ]) {
      await visit(page, `#/queues/q/jobs/${id}`);
      assert.ok((await page.locator("pre").textContent()).length <= 20_000);
      const [download] = await Promise.all([page.waitForEvent("download"), press(page, "Download")]);
      assert.ok(readFileSync(await download.path()).equals(whole));
    }
  });

  story("a topic has a live tail, lag and seek, and a schedule two zones", async (server, show) => {
    await server.start();
    server.cli(["publish", "orders", "--lines", "-"], "one\ntwo\n");
    server.cli(["topic", "seek", "orders", "billing", "start"]);
    const page = await show("#/topics/orders");
    await see(card(page, "Tail"), "two");
    server.cli(["publish", "orders", "three"]);
    await see(card(page, "Tail"), "three");
    await see(card(page, "Groups").locator(".badge"), "3");
    await press(page, "Seek…");
    await page.getByLabel("To", { exact: true }).fill("2");
    await press(page, "Seek");
    await see(card(page, "Groups").locator(".badge"), "1");

    server.cli(["schedule", "set", "new-year", "q", "x", "--cron", "0 9 1 1 *", "--timezone", "Asia/Tokyo"]);
    await visit(page, "#/schedules/new-year");
    const [theirs, mine] = await card(page, "Coming runs").locator("td").allTextContents();
    assert.match(`${theirs} is ${mine}`, /1 Jan \d+, 09:00:00 is .*31 Dec \d+, 19:00:00/);
  });

  story("a topic shows what its groups are stuck on, keep and have missed", async (server, show) => {
    await server.start();
    const group = ["topics", "orders", "groups", "billing"];
    await server.api("PUT", group, { max_attempts: 9 });
    await server.api("PUT", ["topics", "orders"], { retain_for: "1ms", retain_bytes: 1 });
    server.cli(["publish", "orders", "--lines", "-"], "one\ntwo\nthree\n");
    const { messages } = await server.api("POST", [...group, "poll"], {});
    await server.api("POST", [...group, "nack"], { receipts: [messages[0].receipt], error: "no such user" });
    const page = await show("#/topics/orders");
    await see(page, "billing is stuck on offset 2 after 1 attempt");
    await see(page, "no such user");
    await see(page, "billing keeps 1 message past");
    await see(card(page, "Groups"), "9 attempts, 0s to 3s apart");
    await visit(page, "#/topics");
    await see(page, "2 skipped");
  });

  story("a topic whose write has failed says so", async (server, show) => {
    await server.start();
    server.cli(["publish", "orders", "one"]);
    const page = await show("#/topics");
    // Fake a failed write by changing the API's reply. The Rust tests of the binary cause a real one.
    await page.route("**/api/topics/orders", async (route) => {
      const topic = await (await route.fetch()).json();
      await route.fulfill({ json: { ...topic, fault: "cannot write to 1.seg" } });
    });
    await visit(page, "#/topics/orders");
    await see(page, "This topic takes no messages");
    await see(page, "cannot write to 1.seg");
  });

  story(
    "it signs in, and a viewer cannot purge",
    async (server, show) => {
      const add = (name, ...rest) =>
        server.cli(["user", "add", name, "--config", "users.toml", "--role", ...rest], "sécret");
      server.token = add("ada", "admin", "--token");
      add("vic", "viewer");
      await server.start("--config", "users.toml");
      await server.sendDead("q", "boom", { id: "a", body: "" });
      const page = await show("#/queues/q");
      const signIn = async (name, secret) => {
        await page.getByLabel("Name").fill(name);
        await page.getByLabel("Password or token").fill(secret);
        await page.keyboard.press("Enter");
      };
      await page.getByLabel("Name").waitFor();
      assert.deepEqual(page.errors, []);
      await signIn("vic", "guess");
      await see(page, "is wrong");
      await signIn("vic", "sécret");
      await see(page, "boom");
      assert.deepEqual(await page.locator("main button").allTextContents(), ["Find"]);
      const refusal = await page.evaluate(async () => {
        const { call } = await import("/dashboard/api.js");
        return call("POST", "queues/q/purge", { all: true }).catch((error) => error.code);
      });
      assert.equal(refusal, "forbidden");
      await press(page, "Sign out");
      await signIn("", server.token);
      await page.getByRole("button", { name: "Purge…" }).waitFor();

      const crossed = await fetch(`${server.url}/api/queues/q`, {
        method: "DELETE",
        headers: { Origin: "http://localhost", Authorization: `Bearer ${server.token}` },
      });
      assert.deepEqual([crossed.status, (await server.counts("q")).dead], [403, 1]);
    },
    /status of 40[13]/,
  );

  story(
    "it shows a growing backlog, says when the server is away, and recovers",
    async (server, show) => {
      await server.start();
      const feeding = setInterval(() => server.send("q", { body: "" }).catch(() => {}), 100);
      const page = await show("", { colorScheme: "dark" });
      await see(card(page, "Needs attention"), "growing").finally(() => clearInterval(feeding));
      assert.notEqual(await card(page, "Jobs a second").locator(".legend b").first().textContent(), "0");
      assert.equal(
        await page.evaluate(() => getComputedStyle(document.body).backgroundColor),
        "rgb(14, 20, 23)",
      );
      await server.kill();
      await see(page.getByRole("alert"), "This is how it was");
      await page.getByRole("link", { name: "Topics" }).click();
      await page.locator("main:empty").waitFor({ state: "attached" });
      await server.start();
      await page.locator("#offline:empty").waitFor({ state: "attached" });
      await see(page, "No topics yet");
    },
    /ERR_CONNECTION|ERR_EMPTY/,
  );
});

test("the API's page works under a proxy's sub-path", async (t) => {
  const server = await new Server().start();
  const strays = [];
  t.after(() => server.remove());
  const proxy = createServer((asked, reply) => {
    const path = /^\/queue(\/.*)/.exec(asked.url)?.[1];
    if (!path) return strays.push(asked.url) && reply.writeHead(404).end();
    const { method, headers } = asked;
    const pass = (answer) => answer.pipe(reply.writeHead(answer.statusCode, answer.headers));
    return asked.pipe(request(server.url + path, { method, headers }, pass));
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  t.after(() => proxy.close());
  await server.send("behind the proxy", { body: "" });

  const page = await open(browser, { url: `http://127.0.0.1:${proxy.address().port}/queue` }, "api/docs");
  await page.locator('.opblock-get [data-path="/api/queues"]').click();
  await press(page, "Try it out");
  await press(page, "Execute");
  await see(page.locator(".live-responses-table"), "behind the proxy");
  await page.close();
  assert.deepEqual(strays, []);
});
