// The sign-in page.

import { signIn } from "../api.js";
import { field, messageOf, valuesOf } from "../dialogs.js";
import { h, redraw } from "../dom.js";

let fault = "";

/** @param {SubmitEvent} event */
async function onsubmit(event) {
  event.preventDefault();
  const { name, secret } = valuesOf(event);
  try {
    await signIn(name.trim(), secret);
    fault = "";
    if (location.hash === "#/sign-in") location.hash = "#/";
  } catch (error) {
    fault = messageOf(error);
  }
  redraw();
}

/** @returns {Promise<View>} */
export async function signInPage() {
  const content = h(
    "form.sign-in.card",
    { onsubmit },
    h("h1", { tabindex: -1 }, "Sign in"),
    field(
      "Name",
      h("input", { name: "name", autocomplete: "username", autocapitalize: "none", autofocus: true }),
    ),
    field(
      "Password or token",
      h("input", { name: "secret", type: "password", autocomplete: "current-password", required: true }),
    ),
    h("p.fault", { role: "alert" }, fault),
    h("button.primary", {}, "Sign in"),
  );
  return { title: "Sign in", content };
}
