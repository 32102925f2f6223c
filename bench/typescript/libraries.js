// The same calls on each library. Every job is empty, and has an argument of 256 bytes.

import { Queue, QueueEvents, Worker } from "bullmq";
import { App } from "millpond";

const CONCURRENCY = 100;
const ARGS = { text: "x".repeat(256) };

function millpond() {
  const app = new App();
  const empty = app.task("empty", async () => {});
  const length = app.task("length", async ({ text }) => text.length);
  return {
    add: () => empty.send(ARGS),
    addBulk: (count) => empty.sendMany(Array(count).fill(ARGS)),
    call: async () => (await length.send(ARGS)).result(),
    work: () => app.work({ concurrency: CONCURRENCY }),
    async unfinished() {
      const { counts } = await app.client.queue("default");
      return counts.ready + counts.leased + counts.scheduled;
    },
    close() {},
  };
}

function bullmq(name, options) {
  const connection = { url: process.env.REDIS_URL };
  const queue = new Queue(name, { connection });
  let events;
  return {
    add: () => queue.add("empty", ARGS, options),
    addBulk: (count) => queue.addBulk(Array(count).fill({ name: "empty", data: ARGS, opts: options })),
    async call() {
      await (events ??= new QueueEvents(name, { connection })).waitUntilReady();
      return (await queue.add("length", ARGS)).waitUntilFinished(events);
    },
    work() {
      const run = async (job) => (job.name === "length" ? job.data.text.length : undefined);
      return new Worker(name, run, { connection, concurrency: CONCURRENCY });
    },
    unfinished: () => queue.getJobCountByTypes("waiting", "active"),
    close: () => Promise.all([queue.close(), events?.close()]),
  };
}

export const LIBRARIES = {
  millpond,
  BullMQ: () => bullmq("kept", {}),
  "BullMQ, `removeOnComplete`": () => bullmq("removed", { removeOnComplete: true }),
};
