// Orders in the shop at the given URL, and watches the progress bar fill.

import assert from "node:assert/strict";
import { launch } from "../dashboard/harness.js";

const browser = await launch();
try {
  const page = await browser.newPage();
  await page.goto(process.argv[2]);
  await page.getByRole("button").click();
  await page.waitForFunction("(({ value }) => value > 0 && value < 1)(document.querySelector('progress'))");
  await page.getByText("parcel-1").waitFor();
  assert.equal(await page.getByRole("progressbar").evaluate((bar) => bar.value), 1);
} finally {
  await browser.close();
}
