// The buttons that change something on the server. Each is shown only if the user has the right to use it.

import { call, may, path } from "./api.js";
import { act, ask, field, select } from "./dialogs.js";
import { h } from "./dom.js";
import { number, plural } from "./format.js";
import { button, links, typed } from "./parts.js";

/**
 * Returns a button that acts without asking for confirmation. It ignores the second click of a double click,
 * since by then the button may do the opposite, or belong to the next row.
 * @param {string} label
 * @param {() => Promise<string>} action
 * @param {string} kind
 */
function actButton(label, action, kind) {
  return button(label, (click) => click.detail > 1 || act(action), kind);
}

/** @param {string} [queue] the queue to send to; without it, the form asks for one */
export function sendButton(queue) {
  const content = () => [
    queue === undefined && field("Queue", h("input", { name: "queue", value: "emails", required: true })),
    field(
      "Body",
      h("textarea", { name: "body", rows: 5 }, '{"hello":"world"}'),
      "Workers take it for a real job.",
    ),
    h(
      "div.fields",
      {},
      field("Key", h("input", { name: "key" })),
      field("Priority", h("input", { name: "priority", type: "number", min: 0, placeholder: 0 })),
      field("Delay", h("input", { name: "delay", placeholder: "such as 5m" })),
      field("Content type", h("input", { name: "content_type" })),
    ),
  ];
  const open = () =>
    ask(
      { title: "Send a test job", content: content(), verb: "Send" },
      async ({ queue: chosen, body, priority, ...rest }, go) => {
        const to = queue ?? chosen;
        const given = Object.entries(rest).filter(([, value]) => value);
        const { messages } = await call("POST", path`queues/${to}/send`, {
          body,
          priority: Number(priority),
          ...Object.fromEntries(given),
        });
        go(links.job(to, messages[0].id));
        return "Sent the job.";
      },
    );
  return may("send") && button("Send a test job", open, queue === undefined ? "primary" : "");
}

/**
 * @param {string} route the API route of a queue or a schedule
 * @param {boolean} isPaused
 */
export function pauseButton(route, isPaused) {
  const [label, done] = isPaused ? ["Resume", "Resumed."] : ["Pause", "Paused."];
  const toggle = () => call("POST", `${route}/${label.toLowerCase()}`, {}).then(() => done);
  const made = may("manage") && actButton(label, toggle, isPaused ? "pause.primary" : "pause");
  // Pause and Resume share one key, so that the button keeps the focus when its label changes.
  if (made) made.dataset.key = "pause";
  return made;
}

/**
 * @param {string} queue
 * @param {string} label
 * @param {{ error: string, exact: true } | { ids: string[] } | { all: true }} which
 * @param {string} kind
 */
export function redriveButton(queue, label, which, kind) {
  const redrive = async () => {
    const { count } = await call("POST", path`queues/${queue}/redrive`, which);
    return `Redrove ${plural(count, "job")}${"error" in which ? `: ${which.error.slice(0, 80)}` : "."}`;
  };
  return may("manage") && actButton(label, redrive, kind);
}

/**
 * @param {string} queue
 * @param {string} id
 */
export function cancelButton(queue, id) {
  const content = () =>
    h("p", {}, "Job ", h("b", {}, typed(id)), " will not run again. This cannot be undone.");
  const open = () =>
    ask(
      { title: "Cancel this job?", content: content(), verb: "Cancel the job", destroys: true },
      async () => {
        const { count } = await call("POST", path`queues/${queue}/cancel`, { ids: [id] });
        return count ? "Canceled the job." : "It had finished already.";
      },
    );
  return may("manage") && button("Cancel…", open, "danger");
}

/**
 * @param {Queue} queue
 * @param {string} shown the state that is chosen at first
 * @param {boolean} isSearching
 */
export function purgeButton({ name, counts }, shown, isSearching) {
  const states = Object.entries(counts).map(
    ([state, count]) => /** @type {[string, string]} */ ([state, `${state} (${number(count)})`]),
  );
  const content = () => [
    h("p", {}, "This removes jobs from ", h("b", {}, typed(name)), " for good."),
    isSearching && h("p.alarm", {}, "Your search does not apply: every job in the chosen state goes."),
    field(
      "Which jobs",
      select(
        { name: "state" },
        [...states, ["done", "done"], ["canceled", "canceled"], ["all", "all of them"]],
        shown,
      ),
    ),
  ];
  const open = () =>
    ask({ title: "Purge jobs?", content: content(), verb: "Purge", destroys: true }, async ({ state }) => {
      const { count } = await call(
        "POST",
        path`queues/${name}/purge`,
        state === "all" ? { all: true } : { state },
      );
      return `Purged ${plural(count, "job")}.`;
    });
  return may("purge") && button("Purge…", open, "danger");
}

/**
 * @param {"queue" | "topic" | "schedule"} kind
 * @param {string} name
 * @param {string} loss the end of the warning, which says what is deleted with it
 */
export function deleteButton(kind, name, loss) {
  const content = () => h("p", {}, "This removes ", h("b", {}, typed(name)), ` ${loss}`);
  const open = () =>
    ask(
      { title: `Delete this ${kind}?`, content: content(), verb: "Delete", destroys: true },
      async (_, go) => {
        await call("DELETE", path`${kind}s/${name}`);
        go(kind === "queue" ? "#/" : `#/${kind}s`);
        return `Deleted the ${kind}.`;
      },
    );
  return may("manage") && button("Delete…", open, "danger");
}

/**
 * @param {string} topic
 * @param {Group} group
 */
export function seekButton(topic, { name, cursor }) {
  const content = () => [
    h(
      "p",
      {},
      h("b", {}, typed(name)),
      ` is at offset ${cursor}. Going back has it read messages again, and going forward skips them.`,
    ),
    field(
      "To",
      h("input", { name: "to", required: true, autofocus: true }),
      "start, end, an offset, or a time such as 2026-12-25T03:00:00Z",
    ),
  ];
  const open = () =>
    ask({ title: "Move this group?", content: content(), verb: "Seek", destroys: true }, async ({ to }) => {
      const group = await call("POST", path`topics/${topic}/groups/${name}/seek`, {
        to: /^\d+$/.test(to.trim()) ? Number(to) : to.trim(),
      });
      return `The group is at offset ${group.cursor}.`;
    });
  return may("manage") && button("Seek…", open, "small");
}
