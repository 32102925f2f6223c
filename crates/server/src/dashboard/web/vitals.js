// Reads the queues' vitals, remembers them while this tab is open, and says what needs attention.

import { getAll } from "./api.js";
import { length, number, plural } from "./format.js";

export const HISTORY_MS = 5 * 60_000;
/** The shortest time between two samples. Closer samples would make the rates jump. */
const SHORTEST_STEP_MS = 900;
const TREND_MS = 60_000;
/** A backlog counts as growing once it has grown for this long, and by this many jobs. */
const GROWTH = { ms: 6000, jobs: 10 };
const LONG_WAIT_SECONDS = 300;
const COUNTERS = /** @type {const} */ (["sent", "acked", "nacked"]);
/** The key for the totals over all queues. No queue has this name. */
export const ALL = "";

/**
 * A sample's `sent`, `acked` and `nacked` are per second, and missing if there is no earlier sample.
 * @typedef {{ time: number, sent?: number, acked?: number, nacked?: number, ready: number, leased: number }} Sample
 * @typedef {{ tone: "bad" | "warn" | "calm", label: string, detail: string, state: State }} Concern
 */

/** @type {Map<string, Sample[]>} */
let histories = new Map();
/** @type {{ time: number, queues: Map<string, Vitals> }} */
let last = { time: 0, queues: new Map() };

/** @returns {Promise<{ queues: Vitals[], fault: string | null }>} */
export async function readVitals() {
  const vitals = await getAll("vitals", "queues");
  if (Date.now() - last.time >= SHORTEST_STEP_MS) record(vitals.queues, Date.now());
  return vitals;
}

/**
 * @param {Vitals[]} queues
 * @param {number} time
 */
function record(queues, time) {
  const seconds = (time - last.time) / 1000;
  const hasBefore = seconds * 1000 < HISTORY_MS;
  /** @type {Sample} */
  const total = { time, ready: 0, leased: 0, ...(hasBefore && { sent: 0, acked: 0, nacked: 0 }) };
  /** @type {Map<string, Sample>} */
  const samples = new Map([[ALL, total]]);
  for (const queue of queues) {
    /** @type {Sample} */
    const sample = { time, ready: queue.counts.ready, leased: queue.counts.leased };
    total.ready += sample.ready;
    total.leased += sample.leased;
    for (const name of hasBefore ? COUNTERS : []) {
      // A server restart resets the counters, so the difference can be negative.
      sample[name] = Math.max(0, queue[name] - (last.queues.get(queue.name)?.[name] ?? 0)) / seconds;
      total[name] = (total[name] ?? 0) + sample[name];
    }
    samples.set(queue.name, sample);
  }
  const recent = (/** @type {string} */ name) =>
    historyOf(name).filter((old) => time - old.time <= HISTORY_MS);
  histories = new Map([...samples].map(([name, sample]) => [name, [...recent(name), sample]]));
  last = { time, queues: new Map(queues.map((queue) => [queue.name, queue])) };
}

/** @param {string} name */
export function historyOf(name) {
  return histories.get(name) ?? [];
}

/**
 * Returns how much a queue's backlog grew in the last minute, or null unless it grew in both halves of that
 * time, since one burst is not a trend.
 * @param {string} name
 */
function growthOf(name) {
  const recent = historyOf(name).filter(({ time }) => last.time - time <= TREND_MS);
  const first = recent[0];
  const middle = recent[recent.length >> 1];
  const latest = recent[recent.length - 1];
  if (!first || latest.time - first.time < GROWTH.ms) return null;
  const jobs = latest.ready - first.ready;
  const isSteady = first.ready < middle.ready && middle.ready < latest.ready;
  return isSteady && jobs >= GROWTH.jobs ? { jobs, seconds: (latest.time - first.time) / 1000 } : null;
}

/**
 * Returns the reasons why a queue needs attention, worst first.
 * @param {Vitals} queue
 */
export function concernsOf({ name, counts, paused, lacks_workers, oldest_ready_seconds }) {
  const growth = growthOf(name);
  const waited = oldest_ready_seconds ?? 0;
  const waiting = `${plural(counts.ready, "job")} ready${waited ? `, the oldest for ${length(waited)}` : ""}`;
  /** @type {(Concern | false | null)[]} */
  const all = [
    lacks_workers && { tone: "bad", label: "no workers", detail: waiting, state: "ready" },
    counts.dead > 0 && {
      tone: "bad",
      label: "dead jobs",
      detail: `${plural(counts.dead, "job")} failed for good`,
      state: "dead",
    },
    growth && {
      tone: "warn",
      label: "growing",
      detail: `${number(growth.jobs)} more ready than ${length(growth.seconds)} ago`,
      state: "ready",
    },
    waited > LONG_WAIT_SECONDS &&
      !lacks_workers &&
      !paused && { tone: "warn", label: "behind", detail: waiting, state: "ready" },
    paused && { tone: "calm", label: "paused", detail: waiting, state: "ready" },
  ];
  return all.filter((concern) => !!concern);
}
