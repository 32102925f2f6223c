// The dashboard's entry point. It draws the page for the URL, and refreshes it while the tab is visible.

import { Refusal, forgetAnswers, get, may, session, signOut } from "./api.js";
import { messageOf } from "./dialogs.js";
import { find, h, update } from "./dom.js";
import { jobPage } from "./pages/job.js";
import { overviewPage } from "./pages/overview.js";
import { queuePage } from "./pages/queue.js";
import { schedulePage, schedulesPage } from "./pages/schedules.js";
import { signInPage } from "./pages/sign-in.js";
import { topicMessagePage, topicPage, topicsPage } from "./pages/topics.js";
import { button, heading, link, nothing, typed } from "./parts.js";

const REFRESH_MS = 2000;
/** A slow page is refreshed only after this many times as long as it took to load. */
const REST_FACTOR = 10;
const LONGEST_REST_MS = 30_000;
/** The error codes that mean an outage, during which the page keeps showing its last data. */
const OUTAGES = ["unreachable", "unavailable", "overloaded", "storage"];

/** @type {[RegExp, (query: URLSearchParams, ...names: string[]) => Promise<View>][]} */
const PAGES = [
  [/^\/?$/, overviewPage],
  [/^\/queues\/([^/]+)$/, queuePage],
  [/^\/queues\/([^/]+)\/jobs\/([^/]+)$/, jobPage],
  [/^\/topics$/, topicsPage],
  [/^\/topics\/([^/]+)$/, topicPage],
  [/^\/topics\/([^/]+)\/(\d+)$/, topicMessagePage],
  [/^\/schedules$/, schedulesPage],
  [/^\/schedules\/([^/]+)$/, schedulePage],
  [/^\/sign-in$/, signInPage],
];

const main = find("main");
/** The number of the latest call of `draw`. An earlier call that finishes late shows nothing. */
let latestDraw = 0;
let timer = 0;
let drawnAt = 0;
/** Whether the page for the current URL has yet to be shown. */
let isNew = true;
/** The `data-key` of the element that had the focus when the URL changed. */
let focusedKey = "";

/**
 * @param {string} title
 * @param {string} text
 */
function notice(title, text) {
  return {
    title,
    content: [
      heading(null, title),
      h("section.card", {}, nothing(text, " ", link("#/", "Back to the queues"))),
    ],
  };
}

/**
 * @param {string} route
 * @param {URLSearchParams} query
 */
async function load(route, query) {
  session.me ??= await get("me");
  if (!session.me?.rights.length) return signInPage();
  if (!may("read") && route !== "/sign-in") {
    return {
      title: "Nothing to show",
      content: [
        heading(null, "Nothing to show"),
        nothing("This role may only send. Sign in as another user."),
      ],
    };
  }
  for (const [pattern, page] of PAGES) {
    const names = pattern.exec(route)?.slice(1);
    if (names) return page(query, ...names.map(decodeURIComponent));
  }
  return notice("Not found", "There is no such page.");
}

async function draw() {
  clearTimeout(timer);
  const thisDraw = ++latestDraw;
  const began = performance.now();
  const [route, ...query] = location.hash.slice(1).split("?");
  let view, outage;
  try {
    view = await load(route, new URLSearchParams(query.join("?")));
  } catch (error) {
    const code = error instanceof Refusal ? error.code : "";
    if (code === "unauthorized" && signOut()) return;
    // A reload or a restart may have changed what this user may do.
    if (["unauthorized", "forbidden"].includes(code)) session.me = await get("me").catch(() => session.me);
    if (OUTAGES.includes(code)) outage = messageOf(error);
    else if (code === "unauthorized") view = await signInPage();
    else view = notice(code === "not_found" ? "Not found" : "This cannot be shown", `${messageOf(error)}.`);
  }
  if (thisDraw !== latestDraw) return;
  update(find("header"), header(route));
  const since = drawnAt && !isNew ? ` This is how it was at ${new Date(drawnAt).toLocaleTimeString()}.` : "";
  update(find("#offline"), outage && h("p", {}, `${outage.replace(/\.?$/, ".")}${since} Trying again…`));
  main.classList.toggle("stale", Boolean(outage));
  if (view) show(view);
  else if (isNew) main.replaceChildren();
  const rest = Math.min((performance.now() - began) * REST_FACTOR, LONGEST_REST_MS);
  timer = setTimeout(() => document.hidden || draw(), Math.max(REFRESH_MS, rest));
}

/** @param {View} view */
function show({ title, content }) {
  const wasFirst = drawnAt === 0;
  const isOtherPage = document.title !== `${title} · millpond`;
  main.inert = false;
  // Start from an empty page, so that no field keeps what was typed at the previous URL.
  if (isNew) main.replaceChildren();
  update(main, content);
  document.title = `${title} · millpond`;
  if (isNew && !wasFirst) {
    const same = focusedKey && !isOtherPage && main.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`);
    /** @type {HTMLElement} */ (same || find("h1")).focus({ preventScroll: true });
    if (isOtherPage) scrollTo(0, 0);
  }
  main.removeAttribute("aria-busy");
  isNew = false;
  drawnAt = Date.now();
}

/** @param {string} route */
function header(route) {
  const { me } = session;
  const section = /^\/(topics|schedules)/.exec(route)?.[1] ?? "";
  const tab = (/** @type {string} */ to, /** @type {string} */ label) =>
    h("a", { href: `#/${to}`, "aria-current": to === section && "page" }, label);
  const who = me?.name
    ? [h("span.faint", {}, typed(me.name), ` · ${me.role}`), button("Sign out", signOut, "small")]
    : me?.has_users && me.rights.length > 0 && link("#/sign-in", "Sign in");
  return [
    h(
      "a.brand",
      { href: "#/", title: me?.version },
      h("img", { src: "dashboard/icon.svg", alt: "" }),
      "millpond",
    ),
    may("read") && h("nav", {}, tab("", "Queues"), tab("topics", "Topics"), tab("schedules", "Schedules")),
    h("div.account", {}, h("a.wide", { href: "api/docs/" }, "API"), who),
  ];
}

addEventListener("hashchange", () => {
  isNew = true;
  focusedKey = document.activeElement?.getAttribute("data-key") ?? "";
  // Disable the old page, since its buttons act on what the previous URL named.
  main.inert = true;
  main.setAttribute("aria-busy", "true");
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  forgetAnswers();
  draw();
});
addEventListener("redraw", draw);
document.addEventListener("visibilitychange", () => document.hidden || draw());
addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (
    event.key === "/" &&
    search instanceof HTMLElement &&
    !document.activeElement?.matches("input, textarea, dialog *")
  ) {
    event.preventDefault();
    search.focus();
  }
});
draw();
