// The pages for the list of schedules and for one schedule.

import { deleteButton, pauseButton } from "../actions.js";
import { get, getAll, path } from "../api.js";
import { contentCards } from "../body.js";
import { h } from "../dom.js";
import { moment, number, viewersZone } from "../format.js";
import { ago, badge, card, facts, heading, link, links, namedList, nothing, table, typed } from "../parts.js";

/** @param {Schedule} schedule */
function statusBadge({ paused, last_error, next_runs }) {
  return last_error
    ? badge("bad", "failing")
    : paused
      ? badge("calm", "paused")
      : !next_runs.length && badge("calm", "ended");
}

/**
 * @param {URLSearchParams} query
 * @returns {Promise<View>}
 */
export async function schedulesPage(query) {
  /** @type {{ schedules: Schedule[] }} */
  const { schedules } = await getAll("schedules", "schedules");
  const columns = /** @type {[string, string][]} */ ([
    ["Schedule", "grow"],
    ["Queue", "wide.share"],
    ["Next run", "times.wide"],
    ["Your time", "times"],
  ]);
  const list = namedList("All schedules", query, schedules, columns, (schedule) => {
    const {
      name,
      cron,
      queue,
      timezone,
      next_runs: [next],
    } = schedule;
    return [
      [
        h("div.title", {}, link(links.schedule(name), name), statusBadge(schedule)),
        h("code.under", {}, cron ?? "calendar"),
      ],
      link(links.queue(queue), queue),
      next && [moment(next, timezone), h("div.under", {}, timezone)],
      next && [moment(next), h("div.under", {}, ago(next))],
    ];
  });
  const example = h("code", {}, "millpond schedule set weekly reports sales --cron '0 9 * * MON'");
  const none = h("section.card", {}, nothing("No schedules yet. Make one: ", example));
  return { title: "Schedules", content: [heading(null, "Schedules"), schedules.length ? list : none] };
}

/**
 * @param {URLSearchParams} _query
 * @param {string} name
 * @returns {Promise<View>}
 */
export async function schedulePage(_query, name) {
  const route = path`schedules/${name}`;
  /** @type {Schedule} */
  const schedule = await get(route);
  const { queue, timezone, next_runs, history, last_error, runs, max_runs } = schedule;
  const buttons = [
    pauseButton(route, schedule.paused),
    deleteButton("schedule", name, "for good. The jobs that it has sent stay."),
  ];
  const coming = table(
    [
      [`In ${timezone}`, "times.share"],
      [`Your time (${viewersZone})`, "times.share"],
      ["", "number.wide"],
    ],
    next_runs.map((time) => [time, moment(time, timezone), moment(time), ago(time)]),
  );
  const past = table(
    [
      ["Job", "grow.clip"],
      ["Sent", "number"],
    ],
    history.map(({ id, sent_at }) => [id, h("a.id", { href: links.job(queue, id) }, id), ago(sent_at)]),
  );
  const about = facts([
    ["Queue", link(links.queue(queue), queue)],
    [schedule.cron ? "Cron" : "Calendar", h("code", {}, schedule.cron ?? JSON.stringify(schedule.calendar))],
    ["Time zone", timezone],
    ["Runs", number(runs) + (typeof max_runs === "number" ? ` of ${number(max_runs)}` : "")],
  ]);
  const content = [
    heading(link("#/schedules", "Schedules"), name, statusBadge(schedule), buttons),
    last_error &&
      h(
        "p.callout.bad",
        {},
        h("b", {}, "Its run cannot be sent, and is being tried again"),
        typed(last_error),
      ),
    card("Details", about),
    card(
      "Coming runs",
      next_runs.length ? coming : nothing(schedule.paused ? "None while it is paused." : "None are left."),
    ),
    history.length > 0 && card("Last runs", past),
    contentCards(schedule.message, name),
  ];
  return { title: name, content };
}
