// What the type checker has to accept and refuse. guide.test.js checks this file, and never runs it.

import { App, type Job, type Jsonified } from "millpond";
import pg from "pg";
import * as v from "valibot";
import { z } from "zod";
import * as opentelemetry from "@opentelemetry/api";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
declare function typeOf<Actual>(value: Actual): { is<Expected>(same: Same<Actual, Expected>): void };

const app = new App({ opentelemetry, logger: console, fetch, url: process.env.URL });

interface Order {
  order: number;
  note?: string;
}
const report = app.task("report", { queue: "reports" }, async (args: Order, job) => {
  await job.progress(0.5);
  await fetch("/", { signal: job.signal });
  return { pdf: "a", at: new Date(), pages: [{ made: new Date() }], note: args.note, more: {} as unknown };
});
const job = await report.send({ order: 42 }, { key: "acme", conn: new pg.Client() });
type Report = { pdf: string; at: string; pages: { made: string }[]; note: string | undefined; more: unknown };
typeOf(await job.result()).is<Report>(true);
typeOf(await app.bundle().results(report)).is<Report[]>(true);
typeOf(null as unknown as Jsonified<{ id: bigint; any: never[]; save(): void }>).is<{
  id: number | bigint;
  any: never[];
}>(true);

const plain = app.task("plain", async () => {});
typeOf(await (await plain.send()).result()).is<null>(true);
plain.schedule("* * * * *");

const args = z.object({ count: z.string().transform(Number) });
const parsed = app.task("parsed", { args }, ({ count }) => count);
typeOf(await parsed.send({ count: "1" })).is<Job<number>>(true);
const named = app.task("named", { args: v.object({ name: v.string() }) }, ({ name }) => name);
const remote = app.declare<{ n: number }, boolean>("remote").handle(({ n }) => n > 0);
typeOf(await app.sendMany([named.prepare({ name: "a" }), remote.prepare({ n: 1 })])).is<
  [Job<string>, Job<boolean>]
>(true);
typeOf(await app.sendMany([1, 2].map((n) => remote.prepare({ n })))).is<Job<boolean>[]>(true);

// @ts-expect-error an argument has the wrong type
await report.send({ order: "42" });
// @ts-expect-error the arguments are missing
await report.send();
// @ts-expect-error an argument is not one of the task's
await report.send({ order: 42, rush: true });
// @ts-expect-error the option is BullMQ's
await report.send({ order: 42 }, { attempts: 3 });
// @ts-expect-error a send takes the validator's input, and not its output
await parsed.send({ count: 1 });
// @ts-expect-error the function does not fit its validator
app.task("unfit", { args }, (given: { count: string }) => given);
// @ts-expect-error the function does not return the declared result
app.declare<{ n: number }, boolean>("wrong").handle(({ n }) => n);
// @ts-expect-error a schedule needs the task's arguments
report.schedule("* * * * *");
// @ts-expect-error a pool is in no transaction
await plain.send({}, { conn: new pg.Pool() });
// @ts-expect-error a job is not a bundle
await plain.send({}, { after: job });
// @ts-expect-error what the package shares within itself is not for users
void app.server;
