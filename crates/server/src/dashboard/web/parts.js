// The elements that pages share: links, buttons, cards, tables and lists.

import { path } from "./api.js";
import { h, redraw } from "./dom.js";
import { moment, number, relative } from "./format.js";

export const links = {
  /** @type {(queue: string, query?: Record<string, string>) => string} */
  queue: (queue, query) => path`#/queues/${queue}` + (query ? `?${new URLSearchParams(query)}` : ""),
  /** @type {(queue: string, id: string) => string} */
  job: (queue, id) => path`#/queues/${queue}/jobs/${id}`,
  /** @type {(topic: string) => string} */
  topic: (topic) => path`#/topics/${topic}`,
  /** @type {(name: string) => string} */
  schedule: (name) => path`#/schedules/${name}`,
};

/**
 * Shows user-supplied text exactly as typed, isolated so that right-to-left characters in it cannot reorder
 * the text around it.
 * @param {string} text
 */
export function typed(text) {
  return h("bdi", {}, text);
}

/**
 * @param {string} href
 * @param {string} text
 */
export function link(href, text) {
  return h("a", { href }, typed(text));
}

/**
 * @param {string} tone a state, or bad, warn or calm
 * @param {string} text
 */
export function badge(tone, text = tone) {
  return h(`span.badge.${tone}`, {}, text);
}

/**
 * @param {string} label
 * @param {(click: MouseEvent) => unknown} onclick
 * @param {string} kind primary, danger or small
 */
export function button(label, onclick, kind = "") {
  return h(`button.${kind}`, { type: "button", "data-key": label, onclick }, label);
}

/**
 * @param {Child} trail
 * @param {string} title
 * @param {Child} badges
 * @param {Child} buttons
 */
export function heading(trail, title, badges = null, buttons = null) {
  const name = h("div.title", {}, h("h1", { tabindex: -1 }, typed(title)), badges);
  return h(
    "div.heading",
    {},
    h("div", {}, trail && h("p.trail", {}, trail), name),
    h("div.buttons", {}, buttons),
  );
}

/**
 * @param {string} title
 * @param {Child} content
 * @param {Child} tools
 */
export function card(title, content, tools = null) {
  return h(
    "section.card",
    { "data-key": title, "aria-label": title },
    h("div.top", {}, h("h2", {}, title), tools),
    content,
  );
}

/**
 * @param {[string, string][]} columns each label and its classes: `number`, or `wide` to hide on a phone
 * @param {[string, ...Child[]][]} rows each row's key, followed by its cells
 */
export function table(columns, rows) {
  const head = columns.map(([label, kind]) => h(`th.${kind}`, { scope: "col" }, label));
  const body = rows.map(([key, ...cells]) =>
    h(
      "tr",
      { "data-key": key },
      cells.map((cell, at) => h(`td.${columns[at][1]}`, {}, cell)),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/**
 * Returns a list of names and values.
 * @param {[string, Child][]} pairs any pair without a value is left out
 */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === "");
  return h(
    "dl",
    {},
    given.map(([name, value]) =>
      h("div", { "data-key": name }, h("dt", {}, typed(name)), h("dd", {}, value)),
    ),
  );
}

/** @param {number} value */
export function count(value) {
  return value ? number(value) : h("span.faint", {}, "0");
}

/** @param {string} time */
export function ago(time) {
  return h("time", { datetime: time, title: moment(time) }, relative(time));
}

/** @param {string | null | undefined} time */
export function when(time) {
  return time ? [moment(time), h("span.faint", {}, ` · ${relative(time)}`)] : null;
}

/**
 * Returns the placeholder text for an empty list or page.
 * @param {Child[]} content
 */
export function nothing(...content) {
  return h("p.nothing", {}, content);
}

/**
 * Sets or removes a parameter in the URL without adding to the browser's history, and redraws the page.
 * @param {URLSearchParams} query
 * @param {string} name
 * @param {string} value
 */
export function setQuery(query, name, value) {
  if (value) query.set(name, value);
  else query.delete(name);
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${query.size ? `?${query}` : ""}`);
  redraw();
}

const ROWS = 50;

/**
 * Returns a table of named items, with a filter. It shows few rows at first, since a thousand are slow to
 * draw.
 * @template {{ name: string }} T
 * @param {string} title
 * @param {URLSearchParams} query
 * @param {T[]} all
 * @param {[string, string][]} columns
 * @param {(item: T) => Child[]} cells
 */
export function namedList(title, query, all, columns, cells) {
  const wanted = query.get("filter") ?? "";
  const most = Number(query.get("rows")) || ROWS;
  const found = all.filter(({ name }) => name.toLowerCase().includes(wanted.toLowerCase()));
  /** @type {(event: { target: HTMLInputElement }) => void} */
  const oninput = ({ target }) => setQuery(query, "filter", target.value);
  const filter = h("input", {
    type: "search",
    value: wanted,
    placeholder: "Filter by name",
    "aria-label": "Filter by name",
    oninput,
  });
  const more = () => setQuery(query, "rows", String(most * 5));
  const content = [
    found.length
      ? table(
          columns,
          found.slice(0, most).map((item) => [item.name, ...cells(item)]),
        )
      : nothing("No name has that in it."),
    found.length > most &&
      h("div.more", {}, `${number(most)} of ${number(found.length)}`, button("Show more", more, "small")),
  ];
  return card(title, content, filter);
}
