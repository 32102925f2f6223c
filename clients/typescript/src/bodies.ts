// A message's body, as users give it and as the server's JSON has it.

import { parse, stringify } from "./json.js";

/** A body in the server's JSON. It has `body` if it is text, and otherwise `body_base64`. */
export interface WireBody {
  body?: string;
  body_base64?: string;
  content_type?: string | null;
}

export const JSON_TYPE = "application/json";

/** Keeps text and bytes as they are, and writes any other value as JSON. */
export function toWireBody(body: unknown): WireBody {
  if (typeof body === "string") return { body };
  if (body instanceof ArrayBuffer) return toWireBody(new Uint8Array(body));
  if (ArrayBuffer.isView(body)) {
    return { body_base64: toBase64(new Uint8Array(body.buffer, body.byteOffset, body.byteLength)) };
  }
  return { body: stringify("body", body), content_type: JSON_TYPE };
}

export function toBase64(bytes: Uint8Array): string {
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

/** The ways to read a body. */
export interface Body {
  bytes(): Uint8Array;
  /** Throws if the body is not UTF-8. */
  text(): string;
  /** Parses the body. The type is yours to state, and is not checked. */
  json<T = unknown>(): T;
}

export function readBody(wire: WireBody): Body {
  const { body, body_base64 = "" } = wire;
  return {
    bytes: () =>
      body === undefined
        ? Uint8Array.from(atob(body_base64), (it) => it.charCodeAt(0))
        : new TextEncoder().encode(body),
    text: () => textOf(wire),
    json: <T>() => jsonOf(wire) as T,
  };
}

export function jsonOf(wire: WireBody): unknown {
  return parse(textOf(wire).replace(/^\uFEFF/, ""));
}

function textOf({ body }: WireBody): string {
  if (body === undefined) throw new TypeError("the body is not UTF-8 text; read its `bytes()`");
  return body;
}
