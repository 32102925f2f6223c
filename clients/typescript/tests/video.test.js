// examples/video, which scripts/test-typescript has copied beside these tests, and given the packed package.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { run, scratch, serve } from "./helpers.js";

test("the video example prints what its README shows", async (t) => {
  const flags = ["--noEmit", "--strict", "--skipLibCheck", "--target", "es2022", "--module", "nodenext"];
  await run("node_modules/.bin/tsc", [...flags, "../video/video.ts"]);
  const env = { ...process.env, MILLPOND_URL: (await serve(t, "--data", scratch(t))).url };
  const { stdout, stderr } = await run("npm", ["start", "--silent"], { cwd: "../video", env });
  const [, shown] = /```text\n([^]*?)```/.exec(readFileSync("../video/README.md", "utf8"));
  assert.equal(stdout.replace(/^millpond: .*\n/, ""), shown);
  assert.match(stderr, /is dead: Dead: part 7 is damaged/);
});
