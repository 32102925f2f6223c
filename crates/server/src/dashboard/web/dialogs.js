// Dialogs, form fields, and the toasts that report how an action went.

import { find, h, redraw, update } from "./dom.js";

const TOAST_MS = 6000;
let toastTimer = 0;

/**
 * @param {string} text
 * @param {string} tone
 */
function toast(text, tone = "") {
  update(find("#toast"), h(`p.${tone}`, {}, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => update(find("#toast"), null), tone ? 3 * TOAST_MS : TOAST_MS);
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Runs an action, shows its result or error in a toast, and redraws the page.
 * @param {() => Promise<string>} action returns the text for the toast
 */
export async function act(action) {
  try {
    toast(await action());
  } catch (error) {
    toast(messageOf(error), "bad");
  }
  redraw();
}

/** @typedef {{ title: string, content: Child, verb: string, destroys?: boolean }} Question */

/**
 * Opens a dialog that runs `action` when it is confirmed. If the action fails, the dialog stays open and
 * shows the error.
 * @param {Question} question
 * @param {(values: Record<string, string>, go: (hash: string) => void) => Promise<string>} action returns
 *   the text for the toast, and may call `go` to open another page
 */
export function ask({ title, content, verb, destroys }, action) {
  const fault = h("p.fault", { role: "alert" });
  const confirm = h(`button.${destroys ? "danger.solid" : "primary"}`, {}, verb);
  // Enter alone must not destroy anything.
  const back = h("button", { type: "button", autofocus: destroys, onclick: () => dialog.close() }, "Back");
  /** @type {(event: SubmitEvent) => Promise<void>} */
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.toggleAttribute("disabled", true);
    // A request that has been sent cannot be taken back, so the button must not say "Back".
    update(back, "Close");
    try {
      const done = await action(valuesOf(event), (hash) => dialog.open && location.assign(hash));
      if (done) toast(done);
      dialog.close();
    } catch (error) {
      if (!dialog.open) toast(messageOf(error), "bad");
      update(fault, messageOf(error));
      update(back, "Back");
      confirm.toggleAttribute("disabled", false);
    }
    redraw();
  };
  const form = h(
    "form",
    { onsubmit },
    h("h2", {}, title),
    content,
    fault,
    h("div.buttons", {}, back, confirm),
  );
  const dialog = /** @type {HTMLDialogElement} */ (
    h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form)
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Asks a question in a dialog, and resolves to whether the user confirmed.
 * @param {Question} question
 * @returns {Promise<boolean>}
 */
export function agrees(question) {
  return new Promise((answer) => {
    const yes = async () => (answer(true), "");
    ask(question, yes).addEventListener("close", () => answer(false));
  });
}

/**
 * @param {SubmitEvent} event
 * @returns {Record<string, string>}
 */
export function valuesOf(event) {
  return Object.fromEntries(
    [...new FormData(/** @type {HTMLFormElement} */ (event.target))].map(([name, value]) => [
      name,
      String(value),
    ]),
  );
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {string} [hint]
 */
export function field(label, control, hint) {
  control.setAttribute("aria-label", label);
  return h("label", {}, h("span", {}, label), control, hint && h("small", {}, hint));
}

/**
 * @param {Record<string, unknown>} attributes
 * @param {[string, string][]} options each value, and its label
 * @param {string} [chosen]
 */
export function select(attributes, options, chosen) {
  return h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );
}
