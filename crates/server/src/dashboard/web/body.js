// Shows a message's body. JSON is indented, binary data is shown as hex, and a large body is truncated.

import { h } from "./dom.js";
import { number, plural } from "./format.js";
import { button, card, facts, nothing, typed } from "./parts.js";

const MOST_CHARACTERS = 20_000;
const MOST_HEX_BYTES = 2048;
const PREVIEW_CHARACTERS = 160;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/gs;

/**
 * Returns a one-line preview of a body, for a table.
 * @param {Content} message
 */
export function preview({ body, body_base64 = "" }) {
  if (body === undefined)
    return h(
      "span.faint",
      {},
      `binary, ${plural(Math.floor((body_base64.replace(/=+$/, "").length * 3) / 4), "byte")}`,
    );
  return body ? h("code.line", {}, body.slice(0, PREVIEW_CHARACTERS)) : h("span.faint", {}, "empty");
}

/** @type {WeakMap<Content, { bytes: Uint8Array<ArrayBuffer>, shown: Child, kind: string, isCut: boolean }>} */
const readings = new WeakMap();

/**
 * @param {Content} message
 * @param {string} fileName
 */
export function contentCards(message, fileName) {
  const reading = readings.get(message) ?? read(message);
  readings.set(message, reading);
  const { bytes, shown, kind, isCut } = reading;
  const about = `${message.content_type ?? kind} · ${plural(bytes.length, "byte")}`;
  const tools = h(
    "div.buttons",
    {},
    h("span.faint", {}, about),
    button("Download", () => download(bytes, fileName), "small"),
  );
  const cut =
    isCut && h("div.more", {}, `This is the start of it. Download has all ${number(bytes.length)} bytes.`);
  const headers = Object.entries(message.headers ?? {});
  return [
    card(
      "Body",
      bytes.length ? [h(`pre.${kind}`, { tabindex: 0 }, shown), cut] : nothing("It is empty."),
      tools,
    ),
    headers.length > 0 && card("Headers", facts(headers.map(([name, value]) => [name, typed(value)]))),
  ];
}

/** @param {Content} message */
function read({ body, body_base64 = "" }) {
  if (body === undefined) {
    const text = atob(body_base64);
    const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    return {
      bytes,
      shown: hex(bytes.subarray(0, MOST_HEX_BYTES)),
      kind: "binary",
      isCut: bytes.length > MOST_HEX_BYTES,
    };
  }
  const json = indent(body);
  const bytes = new TextEncoder().encode(body);
  const text = json ?? body;
  return {
    bytes,
    shown: text.slice(0, MOST_CHARACTERS),
    kind: json ? "JSON" : "text",
    isCut: text.length > MOST_CHARACTERS,
  };
}

/**
 * Returns JSON text indented, or null if it is not JSON or is a string, number or boolean. It works token by
 * token, since parsing and serializing would round large numbers and reorder keys.
 * @param {string} text
 */
function indent(text) {
  let out = "";
  let depth = 0;
  const newline = () => `\n${"  ".repeat(depth)}`;
  try {
    if (typeof JSON.parse(text) !== "object") return null;
    for (const [token] of text.matchAll(JSON_TOKEN)) {
      const opens = token === "{" || token === "[";
      const closes = token === "}" || token === "]";
      depth += Number(opens) - Number(closes);
      out +=
        (closes ? newline() : "") + token + (opens || token === "," ? newline() : token === ":" ? " " : "");
      if (out.length > MOST_CHARACTERS) break;
    }
  } catch {
    return null;
  }
  return out;
}

/** @param {Uint8Array} bytes */
function hex(bytes) {
  const lines = [];
  for (let at = 0; at < bytes.length; at += 16) {
    const row = [...bytes.subarray(at, at + 16)];
    const digits = row.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
    const letters = row.map((byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".")).join("");
    lines.push(`${at.toString(16).padStart(6, "0")}  ${digits.padEnd(47)}  ${letters}`);
  }
  return lines.join("\n");
}

/**
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @param {string} name
 */
function download(bytes, name) {
  // Never use the message's own content type, or an HTML body could run as a page of this site.
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download: `${name.replace(/[^\w-]+/g, "_")}.body` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
