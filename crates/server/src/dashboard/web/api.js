// Calls the native API. The login is kept in this tab's session storage and not in a cookie, so no other site
// can use it.

const LOGIN = "millpond login";
const GET_TIMEOUT_MS = 10_000;
/** `getSparingly` repeats a request only after this many times as long as the request took. */
const REST_FACTOR = 60;
const LONGEST_REST_MS = 60_000;

export class Refusal extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @type {{ me: Me | null }} */
export const session = { me: null };

/** @param {Right} right */
export function may(right) {
  return session.me?.rights.includes(right) ?? false;
}

/**
 * Builds a URL path from a template literal, and percent-encodes its values.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/**
 * @param {string} method
 * @param {string} route
 * @param {unknown} [request]
 * @param {string | null} [login]
 * @returns {Promise<any>}
 */
export async function call(method, route, request, login = sessionStorage.getItem(LOGIN)) {
  let reply, answer;
  try {
    reply = await fetch(`api/${route}`, {
      method,
      // Otherwise the browser would ask for a password in a window of its own.
      credentials: "omit",
      cache: "no-store",
      headers: { "Content-Type": "application/json", ...(login && { Authorization: login }) },
      body: request === undefined ? null : JSON.stringify(request),
      signal: method === "GET" ? AbortSignal.timeout(GET_TIMEOUT_MS) : null,
    });
    answer = await reply.json();
  } catch {
    const doubt = method === "GET" ? "" : " This may or may not have been done.";
    throw new Refusal("unreachable", `The server does not answer.${doubt}`);
  } finally {
    if (method !== "GET") remembered.clear();
  }
  if (!reply.ok)
    throw new Refusal(answer.error?.code ?? "unreachable", answer.error?.message ?? reply.statusText);
  return answer;
}

/** @param {string} route */
export function get(route) {
  return call("GET", route);
}

/**
 * Fetches every page of a list, and joins the arrays in their `field`.
 * @param {string} route
 * @param {string} field
 */
export async function getAll(route, field) {
  const all = await get(`${route}?limit=10000`);
  while (all.next) {
    const page = await get(route + path`?limit=10000&after=${all.next}`);
    all[field] = all[field].concat(page[field]);
    all.next = page.next;
  }
  return all;
}

/** @type {Map<string, { stamp: string, restsUntil: number, answer: any }>} */
const remembered = new Map();

/**
 * Fetches a route that can make the server scan a whole queue, and caches the answer. It fetches again only
 * if `stamp` has changed, and seldom enough to cost the server little.
 * @param {string} route
 * @param {string} stamp
 */
export async function getSparingly(route, stamp) {
  const old = remembered.get(route);
  const began = performance.now();
  if (old && (old.stamp === stamp || began < old.restsUntil)) return old.answer;
  const answer = await get(route);
  const rest = Math.min((performance.now() - began) * REST_FACTOR, LONGEST_REST_MS);
  remembered.set(route, { stamp, restsUntil: began + rest, answer });
  return answer;
}

export function forgetAnswers() {
  remembered.clear();
}

/**
 * @param {string} name the user's name, or empty with an access token
 * @param {string} secret
 */
export async function signIn(name, secret) {
  const login = `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`${name}:${secret}`)))}`;
  session.me = await call("GET", "me", undefined, login);
  sessionStorage.setItem(LOGIN, login);
}

/**
 * Forgets the login, and reloads the page so that none of that user's data remains. Returns false, and does
 * nothing, if there was no login.
 */
export function signOut() {
  if (sessionStorage.getItem(LOGIN) === null) return false;
  sessionStorage.removeItem(LOGIN);
  location.reload();
  return true;
}
