// The page for one queue: its counts, charts, errors, jobs and settings.

import { deleteButton, pauseButton, purgeButton, redriveButton, sendButton } from "../actions.js";
import { get, getSparingly, may, path } from "../api.js";
import { preview } from "../body.js";
import { charts } from "../chart.js";
import { select, valuesOf } from "../dialogs.js";
import { h } from "../dom.js";
import { number, plural } from "../format.js";
import { ago, badge, button, card, facts, heading, link, links, nothing, table, typed } from "../parts.js";
import { editSettings, shownSettings } from "../settings.js";
import { concernsOf, readVitals } from "../vitals.js";

const PAGE = 25;
const MOST_GROUPS = 20;
const SEARCHES = ["id", "key", "error"];
/**
 * How often the lists are fetched again while the counts do not change. A cancel and a send together change
 * the list but not the counts.
 */
const STILL_MS = 20_000;

/**
 * The row of each error. An error keeps its row while the page is open, so that no Redrive button moves under
 * the pointer.
 * @type {Map<string, number>}
 */
const places = new Map();
addEventListener("hashchange", () => places.clear());

/**
 * @param {URLSearchParams} query
 * @param {string} name
 * @returns {Promise<View>}
 */
export async function queuePage(query, name) {
  const route = path`queues/${name}`;
  /** @type {[Queue, { queues: Vitals[] }]} */
  const [queue, { queues }] = await Promise.all([get(route), readVitals()]);
  const vitals = queues.find((each) => each.name === name);
  const search = SEARCHES.find((by) => query.get(by));
  const state = query.get("state") ?? "";
  const filter = new URLSearchParams(
    [...query].filter(([key]) => [...SEARCHES, "state", "after"].includes(key)),
  );
  const still = Math.floor(Date.now() / STILL_MS);
  const showsErrors =
    queue.counts.dead > 0 && (search ?? "error") === "error" && ["", "dead"].includes(state);
  const [page, groups] = await Promise.all([
    getSparingly(
      `${route}/messages?limit=${PAGE}&${filter}`,
      JSON.stringify([queue.counts, vitals?.sent, vitals?.nacked, still]),
    ),
    showsErrors && getSparingly(`${route}/errors`, `${queue.counts.dead} ${still}`),
  ]);
  const buttons = [
    sendButton(name),
    may("manage") && button("Settings", () => editSettings(queue)),
    pauseButton(route, queue.paused),
    purgeButton(queue, state || "dead", Boolean(search)),
    deleteButton("queue", name, "with its settings and all its jobs, for good."),
  ];
  const badges = vitals && concernsOf(vitals).map(({ tone, label }) => badge(tone, label));
  const settings = Object.entries(shownSettings(queue)).filter(([, value]) => value && value !== "{}");
  const list = card("Jobs", jobs(queue, query, page), finder(queue, state, search, query));
  const content = [
    heading(link("#/", "Queues"), name, badges, buttons),
    h(
      "div.tiles",
      {},
      Object.entries(inOrder(queue.counts)).map(([each, total]) =>
        h(
          `a.tile.${each}`,
          {
            href: links.queue(name, { state: each }),
            "data-key": each,
            "aria-current": each === state && "true",
          },
          h("span.key", {}, each),
          h("b", {}, number(total)),
        ),
      ),
    ),
    groups && errors(name, groups.errors, query.get("error") ?? ""),
    filter.size ? [list, charts(name)] : [charts(name), list],
    card(
      "Settings",
      h("div.columns", {}, facts(settings.map(([setting, value]) => [setting, typed(value)]))),
    ),
  ];
  return { title: name, content };
}

/** @param {Counts} counts */
function inOrder({ ready, leased, scheduled, dead }) {
  return { ready, leased, scheduled, dead };
}

/**
 * Returns the card that groups dead jobs by error, showing the errors that contain `sought`.
 * @param {string} queue
 * @param {{ error: string, count: number }[]} all the queue's errors, commonest first
 * @param {string} sought
 */
function errors(queue, all, sought) {
  const groups = all.filter(({ error }) => error.includes(sought));
  if (!groups.length) return null;
  const shown = groups.slice(0, MOST_GROUPS);
  for (const { error } of shown) if (!places.has(error)) places.set(error, places.size);
  const rows = shown
    .sort((a, b) => Number(places.get(a.error)) - Number(places.get(b.error)))
    .map(
      ({ error, count }) =>
        /** @type {[string, ...Child[]]} */ ([
          error,
          h(
            "a.error",
            { href: links.queue(queue, { state: "dead", error }) },
            typed(error || "no error given"),
          ),
          number(count),
          redriveButton(queue, "Redrive", { error, exact: true }, "small"),
        ]),
    );
  const rest =
    groups.length > MOST_GROUPS &&
    h(
      "div.more",
      {},
      `${plural(groups.length - MOST_GROUPS, "rarer error")} not shown. Find jobs by error below.`,
    );
  const columns = /** @type {[string, string][]} */ ([
    ["Error", "grow"],
    ["Jobs", "number"],
    ["", "number"],
  ]);
  return card(
    "Why jobs died",
    [table(columns, rows), rest],
    !sought && redriveButton(queue, "Redrive all", { all: true }, "small"),
  );
}

/**
 * Returns the form that searches a queue's jobs.
 * @param {Queue} queue
 * @param {string} state
 * @param {string | undefined} search
 * @param {URLSearchParams} query
 */
function finder({ name }, state, search, query) {
  /** @type {(event: SubmitEvent) => void} */
  const onsubmit = (event) => {
    event.preventDefault();
    const { state, by, text } = valuesOf(event);
    location.hash = links.queue(name, { ...(state && { state }), ...(text && { [by]: text }) });
  };
  const states = ["ready", "leased", "scheduled", "dead", "done", "canceled"];
  return h(
    "form.finder",
    { role: "search", onsubmit },
    select(
      { name: "state", "aria-label": "State" },
      [["", "any state"], ...states.map((each) => /** @type {[string, string]} */ ([each, each]))],
      state,
    ),
    select(
      { name: "by", "aria-label": "Find by" },
      SEARCHES.map((by) => [by, `by ${by}`]),
      search,
    ),
    h("input", {
      type: "search",
      name: "text",
      value: search && query.get(search),
      "aria-label": "Text to find",
      "data-key": "text",
    }),
    h("button", {}, "Find"),
  );
}

/**
 * @param {Queue} queue
 * @param {URLSearchParams} query
 * @param {{ messages: Job[], next: string | null }} page
 */
function jobs({ name, settings }, query, { messages, next }) {
  const { after, ...filter } = Object.fromEntries(query);
  const keepsNone =
    settings.keep_finished === "0s" && (filter.id || ["done", "canceled"].includes(filter.state));
  const rows = messages.map(
    (job) =>
      /** @type {[string, ...Child[]]} */ ([
        job.id,
        [h("a.id", { href: links.job(name, job.id) }, typed(job.id)), h("div.under", {}, preview(job))],
        badge(job.state),
        job.last_error && h("span.line.alarm", {}, typed((job.cause ?? job.last_error).slice(0, 200))),
        `${job.attempt}${job.max_attempts > 0 ? ` of ${job.max_attempts}` : ""}`,
        ago(job.created_at),
      ]),
  );
  const columns = /** @type {[string, string][]} */ ([
    ["Job", "grow.clip"],
    ["State", ""],
    ["Last error", "wide.clip.share"],
    ["Attempts", "number.wide"],
    ["Sent", "number.wide"],
  ]);
  return [
    rows.length
      ? table(columns, rows)
      : nothing(
          "No such jobs.",
          keepsNone && " Finished jobs are removed at once, since keep_finished is 0.",
        ),
    (after || next) &&
      h(
        "div.more",
        {},
        after && h("a", { href: links.queue(name, filter) }, "First page"),
        next &&
          h("a", { href: links.queue(name, { ...filter, after: next }), "data-key": "next" }, "Next page"),
      ),
  ];
}
