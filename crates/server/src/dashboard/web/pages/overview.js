// The front page: what needs attention, the totals and charts, and the list of queues.

import { sendButton } from "../actions.js";
import { session } from "../api.js";
import { charts } from "../chart.js";
import { h } from "../dom.js";
import { length, number, plural, short } from "../format.js";
import { badge, card, count, heading, link, links, namedList, typed } from "../parts.js";
import { ALL, concernsOf, historyOf, readVitals } from "../vitals.js";

const MOST_CONCERNS = 6;
const TONES = ["bad", "warn", "calm", undefined];
const STATES = /** @type {const} */ (["ready", "leased", "scheduled", "dead"]);

/** @type {[string, string][]} */
const COLUMNS = [
  ["Queue", "grow"],
  ["Ready", "number"],
  ["Leased", "number.wide"],
  ["Scheduled", "number.wide"],
  ["Dead", "number"],
  ["Oldest", "number"],
  ["Done/s", "number.wide"],
];

/**
 * @param {URLSearchParams} query
 * @returns {Promise<View>}
 */
export async function overviewPage(query) {
  const { queues, fault } = await readVitals();
  const trouble = fault && h("p.callout.bad", {}, h("b", {}, "The server cannot store new jobs"), fault);
  if (!queues.length) return { title: "Queues", content: [trouble, welcome()] };
  const judged = queues.map((queue) => ({ ...queue, concerns: concernsOf(queue) }));
  judged.sort((a, b) => TONES.indexOf(a.concerns[0]?.tone) - TONES.indexOf(b.concerns[0]?.tone));
  const totals = STATES.map((state) => {
    const total = queues.reduce((sum, queue) => sum + queue.counts[state], 0);
    return h(`div.tile.${state}`, {}, h("span.key", {}, state), h("b", {}, number(total)));
  });
  const list = namedList(
    plural(queues.length, "queue"),
    query,
    judged,
    COLUMNS,
    ({ name, counts, concerns, oldest_ready_seconds: waited }) => {
      const rate = historyOf(name).at(-1)?.acked;
      return [
        h(
          "div.title",
          {},
          link(links.queue(name), name),
          concerns.map(({ tone, label }) => badge(tone, label)),
        ),
        ...[counts.ready, counts.leased, counts.scheduled].map(count),
        counts.dead
          ? h("a.alarm", { href: links.queue(name, { state: "dead" }) }, number(counts.dead))
          : count(0),
        waited === null ? h("span.faint", {}, "–") : length(waited),
        rate ? short(rate) : count(0),
      ];
    },
  );
  list.dataset.key = "queues";
  return {
    title: "Queues",
    content: [
      heading(null, "Queues"),
      trouble,
      attention(judged),
      h("div.tiles", {}, totals),
      charts(ALL),
      list,
    ],
  };
}

/** @param {{ name: string, concerns: import("../vitals.js").Concern[] }[]} queues */
function attention(queues) {
  const all = queues.flatMap(({ name, concerns }) => concerns.map((concern) => ({ name, ...concern })));
  if (!all.length) return h("p.callout.done", { "data-key": "calm" }, h("b", {}, "Nothing needs attention"));
  all.sort((a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone));
  const rows = all
    .slice(0, MOST_CONCERNS)
    .map(({ name, tone, label, detail, state }) =>
      h(
        "a.concern",
        { href: links.queue(name, { state }), "data-key": `${label} ${name}` },
        badge(tone, label),
        h("b", {}, typed(name)),
        h("span.faint", {}, detail),
      ),
    );
  const rest =
    all.length > MOST_CONCERNS &&
    h("div.more", {}, `${number(all.length - MOST_CONCERNS)} more are marked below.`);
  return card("Needs attention", [rows, rest]);
}

function welcome() {
  const server = location.href.split("#")[0].replace(/\/$/, "");
  const login = session.me?.name ? "-u NAME " : "";
  return h(
    "section.welcome.card",
    {},
    h("h1", { tabindex: -1 }, "No queues yet"),
    h("p", {}, "A queue is created by its first job. Send one:"),
    h(
      "pre",
      { tabindex: 0 },
      `curl ${login}${server}/api/queues/emails/send \\\n  -H 'Content-Type: application/json' -d '{"body":"hello"}'`,
    ),
    h("p", {}, "Then let any program work through it:"),
    h("pre", { tabindex: 0 }, `millpond work emails --url ${server} -- cat`),
    sendButton(),
  );
}
