// The page for one job: its state, last error, body and details.

import { cancelButton, redriveButton } from "../actions.js";
import { get, getSparingly, path } from "../api.js";
import { contentCards } from "../body.js";
import { h } from "../dom.js";
import { plural, relative } from "../format.js";
import { badge, card, facts, heading, link, links, typed, when } from "../parts.js";

/** @type {Record<string, string>} */
const REASONS = {
  delay: "Waiting for its delay",
  backoff: "Waiting to be retried",
  paused: "Its queue is paused",
  key: "Waiting for its key",
  concurrency: "Waiting for the concurrency limit",
  rate: "Waiting for the rate limit",
  backlog: "Waiting for its turn",
  no_worker: "No worker is receiving",
};

/**
 * @param {URLSearchParams} _query
 * @param {string} queue
 * @param {string} id
 * @returns {Promise<View>}
 */
export async function jobPage(_query, queue, id) {
  /** @type {{ messages: (Job | undefined)[] }} */
  const {
    messages: [job],
  } = await getSparingly(path`queues/${queue}/messages?id=${id}`, String(Date.now()));
  const trail = [link("#/", "Queues"), " / ", link(links.queue(queue), queue)];
  if (!job) return { title: id, content: [heading(trail, id, badge("calm", "gone")), await gone(queue)] };
  const isFinished = job.state === "done" || job.state === "canceled";
  const buttons = [
    job.state === "dead" && redriveButton(queue, "Redrive", { ids: [id] }, "primary"),
    !isFinished && cancelButton(queue, id),
  ];
  const details = facts([
    ["Attempts", `${job.attempt} of ${job.max_attempts > 0 ? job.max_attempts : "any number"}`],
    ["Priority", String(job.priority)],
    ["Key", job.key && link(links.queue(queue, { key: job.key }), job.key)],
    ["Sent", when(job.created_at)],
    ["Due", when(job.deliver_at)],
    ["Expires", when(job.expires_at)],
    ["Worker", job.worker && typed(job.worker)],
    ["Started", when(job.leased_at)],
    ["Lease ends", when(job.lease_expires_at)],
    ["Finished", when(job.finished_at)],
  ]);
  const error =
    job.last_error !== null && card("Last error", h("pre.alarm", { tabindex: 0 }, job.last_error));
  const content = [
    heading(trail, id, badge(job.state), buttons),
    statusCallout(job),
    error,
    contentCards(job, id),
    card("Details", details),
  ];
  return { title: id, content };
}

/** @param {Job} job */
function statusCallout({ state, waiting, attempt, leased_at, finished_at }) {
  const began = leased_at ? `Attempt ${attempt} began ${relative(leased_at)}.` : "";
  const ended = `after ${plural(attempt, "attempt")}${finished_at ? `, ${relative(finished_at)}` : ""}.`;
  const [title, detail] = waiting
    ? [REASONS[waiting.reason] ?? "Waiting", `${waiting.detail[0].toUpperCase()}${waiting.detail.slice(1)}.`]
    : state === "leased"
      ? ["Running", began]
      : state === "dead"
        ? ["Dead", `It gave up ${ended} A redrive gives it all its attempts again.`]
        : [state === "done" ? "Finished" : "Canceled", `It ended ${ended}`];
  return h(
    `p.callout.${waiting?.reason === "no_worker" ? "warn" : state}`,
    {},
    h("b", {}, title),
    typed(detail),
  );
}

/**
 * Returns the notice for a job that its queue does not have.
 * @param {string} queue
 */
async function gone(queue) {
  const { settings } = await get(path`queues/${queue}`);
  const kept =
    {
      "0s": "keeps no finished jobs, so one that was done, canceled or purged leaves no trace",
      forever: "keeps finished jobs until they are purged",
    }[String(settings.keep_finished)] ??
    `keeps finished jobs for ${settings.keep_finished}, unless they are purged`;
  return h(
    "p.callout.done",
    {},
    h("b", {}, "Finished, or never there"),
    `The queue has no such job now. It ${kept}.`,
  );
}
