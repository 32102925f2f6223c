// The form for a queue's settings. The server parses the values, and reports any that is invalid.

import { call, get, path } from "./api.js";
import { agrees, ask, field } from "./dialogs.js";
import { h } from "./dom.js";

/** @typedef {{ show: (value: any) => string, read: (text: string) => unknown }} Spelling */

/** @type {Spelling} */
const PLAIN = { show: (value) => String(value ?? "none"), read: (text) => text || "none" };
/** @type {Spelling} */
const NAME = { show: (value) => value ?? "", read: (text) => text || null };
/** @type {Spelling} */
const RATE = {
  show: (value) => (value?.limit ? `${value.limit}/${value.per}` : "none"),
  read: (text) => (text.includes("/") ? pair(text, "/", "limit", "per") : text || "none"),
};
/** @type {Spelling} */
const RANGE = {
  show: ({ min, max }) => `${min} to ${max}`,
  read: (text) => pair(text, " to ", "min", "max"),
};
/** @type {Spelling} */
const LABELS = { show: (value) => JSON.stringify(value), read: (text) => JSON.parse(text || "{}") };

/**
 * Each setting's name, its hint in the form, and how its value is shown and read.
 * @type {[string, string, Spelling][]}
 */
const SETTINGS = [
  ["lease", "time to finish an attempt, as 30s", PLAIN],
  ["timeout", "longest attempt, however extended", PLAIN],
  ["delay", "wait of a new job", PLAIN],
  ["ttl", "jobs that wait longer expire", PLAIN],
  ["max_attempts", "-1 is unlimited", PLAIN],
  ["backoff", "wait before a retry, as 1s to 1h", RANGE],
  ["concurrency", "most jobs leased at once", PLAIN],
  ["key_concurrency", "the same for each key", PLAIN],
  ["key_share", "jobs that a key gets in each turn", PLAIN],
  ["rate", "most deliveries, as 100/1m", RATE],
  ["key_rate", "the same for each key", RATE],
  ["keep_finished", "how long done jobs stay", PLAIN],
  ["keep_results", "how long jobs with a result stay", PLAIN],
  ["keep_last", "how many of the latest done jobs stay", PLAIN],
  ["keep_dead", "how long dead jobs stay", PLAIN],
  ["dead_letter_queue", "where jobs go when out of attempts", NAME],
  ["max_messages", "beyond it, sends are refused", PLAIN],
  ["dedupe_window", "how long an id is remembered", PLAIN],
  ["schema", "that bodies must match", NAME],
  ["labels", "a JSON object of texts", LABELS],
];

/** The settings that remove jobs when they are lowered. */
const RETENTIONS = ["keep_finished", "keep_results", "keep_dead"];

/**
 * @param {string} text
 * @param {string} separator
 * @param {string} first
 * @param {string} second
 */
function pair(text, separator, first, second) {
  const [one, other = one] = text.split(separator).map((part) => part.trim());
  return { [first]: one, [second]: other };
}

/** @param {Queue} queue */
export function shownSettings({ settings }) {
  return Object.fromEntries(SETTINGS.map(([name, , { show }]) => [name, show(settings[name])]));
}

/** @param {Queue} queue */
export function editSettings(queue) {
  const before = shownSettings(queue);
  const fields = SETTINGS.map(([name, hint]) =>
    field(name, h("input", { name, value: before[name], autocomplete: "off" }), hint),
  );
  ask({ title: "Settings", content: h("div.fields", {}, fields), verb: "Save" }, async (values) => {
    // Send only the edited settings, so that another user's change to the others is kept.
    const changed = SETTINGS.filter(([name]) => values[name].trim() !== before[name]);
    const risky = changed
      .map(([name]) => name)
      .filter(
        (name) => RETENTIONS.includes(name) && before[name] !== "0s" && values[name].trim() !== "forever",
      );
    const content = risky.map((name) =>
      h("p", {}, `With ${name} ${values[name]}, jobs older than that are removed for good.`),
    );
    if (
      risky.length &&
      !(await agrees({ title: "Remove older jobs?", content, verb: "Save and remove", destroys: true }))
    )
      throw new Error("Nothing has been saved.");
    const change = changed.map(([name, , { read }]) => [name, read(values[name].trim())]);
    const route = path`queues/${queue.name}`;
    // The PUT alone would bring back a queue that was deleted meanwhile.
    await get(route);
    await call("PUT", route, Object.fromEntries(change));
    return "Saved the settings.";
  });
}
