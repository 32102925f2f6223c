// The pages for the list of topics, for one topic, and for one of a topic's messages.

import { deleteButton, seekButton } from "../actions.js";
import { get, getAll, path } from "../api.js";
import { contentCards, preview } from "../body.js";
import { h } from "../dom.js";
import { number, plural } from "../format.js";
import {
  ago,
  badge,
  button,
  card,
  count,
  facts,
  heading,
  link,
  links,
  namedList,
  nothing,
  setQuery,
  table,
  typed,
  when,
} from "../parts.js";

const TAIL = 25;
const MOST_GROUPS_NAMED = 4;

/**
 * @param {URLSearchParams} query
 * @returns {Promise<View>}
 */
export async function topicsPage(query) {
  /** @type {{ topics: Topic[] }} */
  const { topics } = await getAll("topics", "topics");
  const columns = /** @type {[string, string][]} */ ([
    ["Topic", "grow"],
    ["Lag by group", "share"],
    ["Messages", "number"],
    ["Kept for", "number.wide"],
  ]);
  const list = namedList(
    "All topics",
    query,
    topics,
    columns,
    ({ name, groups, start_offset, end_offset, retain_for, fault }) => {
      const worst = [...groups]
        .sort((a, b) => troubleBadges(b).length - troubleBadges(a).length || b.lag - a.lag)
        .slice(0, MOST_GROUPS_NAMED);
      const lags = worst.map((group) =>
        h(
          "div",
          {},
          typed(group.name),
          " ",
          badge(group.lag ? "warn" : "done", number(group.lag)),
          troubleBadges(group),
        ),
      );
      const rest =
        groups.length > worst.length &&
        h("span.faint", {}, `and ${number(groups.length - worst.length)} more`);
      return [
        [link(links.topic(name), name), fault && [" ", badge("bad", "failed")]],
        groups.length ? h("div.lags", {}, lags, rest) : h("span.faint", {}, "no groups"),
        count(end_offset - start_offset),
        retain_for,
      ];
    },
  );
  const none = h(
    "section.card",
    {},
    nothing(
      "No topics yet. One is created by its first message: ",
      h("code", {}, "millpond publish orders hello"),
    ),
  );
  return { title: "Topics", content: [heading(null, "Topics"), topics.length ? list : none] };
}

/**
 * @param {URLSearchParams} query
 * @param {string} name
 * @returns {Promise<View>}
 */
export async function topicPage(query, name) {
  /** @type {Topic} */
  const topic = await get(path`topics/${name}`);
  const { start_offset: start, end_offset: end } = topic;
  const groups = topic.groups.map(
    (group) =>
      /** @type {[string, ...Child[]]} */ ([
        group.name,
        [typed(group.name), retries(group)],
        h("progress", {
          max: end - start || 1,
          value: (end - start || 1) - group.lag,
          "aria-label": "Read so far",
        }),
        String(group.cursor),
        badge(group.lag ? "warn" : "done", number(group.lag)),
        count(group.skipped),
        seekButton(name, group),
      ]),
  );
  const columns = /** @type {[string, string][]} */ ([
    ["Group", "grow"],
    ["Read", "wide.share"],
    ["Cursor", "number.wide"],
    ["Lag", "number"],
    ["Skipped", "number"],
    ["", "number"],
  ]);
  const about = facts([
    ["Messages", end > start ? `${number(end - start)}, at the offsets ${start} to ${end - 1}` : "none"],
    ["Kept for", topic.retain_for],
    ["Unread messages", topic.drop_unread ? "go at that age too" : "stay past that age"],
    [
      "Size limit",
      typeof topic.retain_bytes === "number"
        ? plural(topic.retain_bytes, "byte")
        : (topic.retain_bytes ?? "none"),
    ],
  ]);
  const content = [
    heading(
      link("#/topics", "Topics"),
      name,
      topic.fault && badge("bad", "failed"),
      deleteButton("topic", name, "with its messages and groups, for good."),
    ),
    topic.fault && h("p.callout.bad", {}, h("b", {}, "This topic takes no messages"), topic.fault),
    topic.groups.map((group) => troubles(name, group)),
    card(
      "Groups",
      groups.length
        ? table(columns, groups)
        : nothing("No group reads this topic. A group's first poll creates it."),
    ),
    await tail(topic, query),
    card("Retention", about),
  ];
  return { title: name, content };
}

/** @param {Group} group */
function troubleBadges({ stuck, overdue, skipped }) {
  const words = [stuck && "stuck", overdue && "overdue", skipped && `${number(skipped)} skipped`];
  return words.filter((word) => typeof word === "string").map((word) => [" ", badge("bad", word)]);
}

/**
 * @param {string} topic
 * @param {Group} group
 */
function troubles(topic, { name, stuck, overdue }) {
  return [
    stuck &&
      h(
        "p.callout.bad",
        {},
        h(
          "b",
          {},
          typed(name),
          " is stuck on offset ",
          link(`${links.topic(topic)}/${stuck.offset}`, String(stuck.offset)),
          ` after ${plural(stuck.attempt, "attempt")}`,
        ),
        typed(stuck.error),
      ),
    overdue > 0 &&
      h(
        "p.callout.warn",
        {},
        h("b", {}, typed(name), ` keeps ${plural(overdue, "message")} past the topic's age limit`),
        "They take disk space until it catches up, or is moved or deleted.",
      ),
  ];
}

/** @param {Group} group */
function retries({ max_attempts, backoff, dead_letter_queue }) {
  const attempts = max_attempts < 0 ? "any number of attempts" : plural(max_attempts, "attempt");
  return h(
    "div.faint",
    {},
    `${attempts}, ${backoff.min} to ${backoff.max} apart · dead letters in `,
    link(links.queue(dead_letter_queue), dead_letter_queue),
  );
}

/**
 * Returns the card with a topic's newest messages, or those below the offset in the URL's `before`.
 * @param {Topic} topic
 * @param {URLSearchParams} query
 */
async function tail({ name, start_offset: start, end_offset: end }, query) {
  const isLive = !query.has("before");
  const before = Math.min(end, isLive ? end : Number(query.get("before")) || 0);
  const from = Math.max(start, before - TAIL);
  /** @type {{ messages: TopicMessage[] }} */
  const { messages } =
    before > from
      ? await get(path`topics/${name}/messages?from=${from}&limit=${before - from}`)
      : { messages: [] };
  const rows = messages.map(
    (message) =>
      /** @type {[string, ...Child[]]} */ ([
        String(message.offset),
        link(`${links.topic(name)}/${message.offset}`, String(message.offset)),
        preview(message),
        ago(message.created_at),
      ]),
  );
  const showBefore = (/** @type {number | ""} */ at) => () => setQuery(query, "before", String(at));
  const tools = h(
    "div.buttons",
    {},
    isLive && badge("done", "live"),
    button(isLive ? "Hold" : "Follow", showBefore(isLive ? end : ""), "small"),
    from > start && button("Older", showBefore(from), "small"),
  );
  const columns = /** @type {[string, string][]} */ ([
    ["Offset", ""],
    ["Body", "grow.clip"],
    ["Published", "number"],
  ]);
  return card("Tail", rows.length ? table(columns, rows.reverse()) : nothing("No messages."), tools);
}

/**
 * @param {URLSearchParams} _query
 * @param {string} topic
 * @param {string} offset
 * @returns {Promise<View>}
 */
export async function topicMessagePage(_query, topic, offset) {
  /** @type {{ messages: TopicMessage[] }} */
  const { messages } = await get(path`topics/${topic}/messages?from=${offset}&limit=1`);
  const message = messages.find((each) => String(each.offset) === offset);
  const content = message
    ? [
        contentCards(message, `${topic}-${offset}`),
        card("Details", facts([["Published", when(message.created_at)]])),
      ]
    : h("section.card", {}, nothing("The topic does not keep a message at this offset."));
  const trail = [link("#/topics", "Topics"), " / ", link(links.topic(topic), topic)];
  return { title: `${topic} at ${offset}`, content: [heading(trail, `Offset ${offset}`), content] };
}
