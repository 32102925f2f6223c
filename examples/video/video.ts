import { App, Dead } from "millpond";

const app = new App();
const damaged = new Set([7]);

const transcode = app.task("transcode", { queue: "video" }, async ({ part }: { part: number }) => {
  if (damaged.has(part)) throw new Dead(`part ${part} is damaged`);
  return `part-${part}.mp4`;
});
const merge = app.task("merge", { queue: "video" }, async (_, job) => job.bundleResults(transcode));

const parts = app.bundle();
const numbers = Array.from({ length: 200 }, (_, part) => ({ part }));
const jobs = await transcode.sendMany(numbers, { bundle: parts });
const video = await merge.send({}, { after: parts });

const stop = new AbortController();
const worker = app.work({ signal: stop.signal });
await Promise.allSettled(jobs.map((job) => job.result()));
console.log(await parts.counts(), "so the merge is", (await video.status()).state);

damaged.clear();
await app.client.redrive("video", { error: "damaged" });
console.log("merged", (await video.result()).length, "parts");
stop.abort();
await worker;
