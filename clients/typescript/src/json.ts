// Reads and writes JSON without changing a value on the way, as `JSON.parse` and `JSON.stringify` would.

/** What a value is after its way through JSON: a `Date` is then a string, and methods are gone. */
export type Jsonified<T> = unknown extends T
  ? T
  : T extends ExactNumber
    ? T
    : T extends { toJSON(): infer Json }
      ? Json
      : T extends bigint
        ? number | bigint
        : T extends undefined | void
          ? null
          : T extends readonly unknown[]
            ? { [Index in keyof T]: Jsonified<T[Index]> }
            : T extends object
              ? { [Key in keyof T as T[Key] extends Method<T[Key]> ? never : Key]: JsonifiedField<T[Key]> }
              : T;
type Method<T> = unknown extends T ? never : (...args: never) => unknown;
type JsonifiedField<T> = unknown extends T ? T : T extends undefined ? undefined : Jsonified<T>;

/**
 * A number that has arrived with more digits than a `number` holds, such as 0.12345678901234567890. It is passed on
 * exactly. Arithmetic uses the nearest `number`. A whole number of that size arrives as a `bigint` instead.
 */
export class ExactNumber {
  constructor(readonly text: string) {
    if (!/^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/.test(text))
      throw new TypeError(`"${text}" is not a number`);
  }

  valueOf(): number {
    return Number(this.text);
  }

  toString(): string {
    return this.text;
  }

  /** Gives `JSON.stringify` the digits as a string, since it would round a number. */
  toJSON(): string {
    return this.text;
  }
}

/** Every number of up to 15 digits, with no exponent, is exactly what JavaScript writes back. */
const MAY_ROUND = /[\d.]{16}|\d[eE][+-]?\d/;
const ESCAPE_QUOTE_OR_NUMBER = /\\.|"|-?\d[\d.eE+-]*/g;
/** Turning digits into a `bigint` and back takes more than linear time. */
const LONGEST_BIGINT = 1000;
const MOST_LEVELS = 128;

/** Parses JSON. A number that JavaScript would round becomes a `bigint` or an {@link ExactNumber}. */
export function parse(text: string): unknown {
  const value: unknown = JSON.parse(text);
  if (!MAY_ROUND.test(text)) return value;
  // Each such number goes through the parser as a string, under a mark that no sender can know.
  const mark = crypto.randomUUID();
  let isInString = false;
  const marked = text.replace(ESCAPE_QUOTE_OR_NUMBER, (token) => {
    if (token === '"') isInString = !isInString;
    return isInString || token === '"' || isExact(token) ? token : `"${mark}${token}"`;
  });
  if (marked.length === text.length) return value;
  return JSON.parse(marked, (_, part: unknown) => {
    if (typeof part !== "string" || !part.startsWith(mark)) return part;
    const digits = part.slice(mark.length);
    return isWhole(digits) && digits.length <= LONGEST_BIGINT ? BigInt(digits) : new ExactNumber(digits);
  });
}

function isWhole(token: string): boolean {
  return /^-?\d+$/.test(token);
}

function isExact(token: string): boolean {
  const number = Number(token);
  if (isWhole(token)) return Number.isSafeInteger(number);
  return isWritable(number) && normalized(token) === normalized(String(number));
}

/** JavaScript writes the numbers from 2^53 to 10^21 with all their digits, of which the last are made up. */
function isWritable(number: number): boolean {
  const size = Math.abs(number);
  return size <= Number.MAX_SAFE_INTEGER || (size >= 1e21 && size < Infinity);
}

/** Returns the same text for all the ways to write one number, apart from its sign. */
function normalized(token: string): string {
  const [, whole = "", fraction = "", exponent = "0"] = /(\d+)(?:\.(\d+))?(?:e(.*))?/i.exec(token) ?? [];
  const digits = whole + fraction;
  const first = digits.search(/[1-9]/);
  if (first < 0) return "0";
  const last = [...digits].findLastIndex((digit) => digit !== "0");
  return `${digits.slice(first, last + 1)}e${whole.length - first + Number(exponent)}`;
}

/** Which objects can be written: only plain ones, or also a `Date` or an instance of your class. */
export type Objects = "plain" | "any";

class Unwritable extends Error {
  path = "";
}

/** Returns a value's JSON, or throws a `TypeError` that calls it `what`, if something in it would be lost. */
export function stringify(what: string, value: unknown, objects: Objects = "any"): string {
  try {
    return write(value ?? null, objects, 0);
  } catch (error) {
    if (!(error instanceof Unwritable)) throw error;
    throw new TypeError(`${what}${error.path.slice(0, 60)} ${error.message}`);
  }
}

function write(value: unknown, objects: Objects, level: number): string {
  switch (typeof value) {
    case "string":
      if (value.isWellFormed()) return JSON.stringify(value);
      throw new Unwritable(
        "has a lone surrogate, as `slice` can leave of an emoji; use its `toWellFormed()`",
      );
    case "number":
      if (isWritable(value)) return String(value);
      if (!Number.isFinite(value)) throw new Unwritable(`is ${value}, which JSON does not have; use null`);
      throw new Unwritable(
        `is ${value}, which is too large to be exact as a number; use a bigint or a string`,
      );
    case "bigint":
    case "boolean":
      return String(value);
    case "object":
      return value === null ? "null" : writeObject(value, objects, level);
    default:
      throw new Unwritable(
        `is ${value === undefined ? "undefined" : `a ${typeof value}`}, which JSON does not have`,
      );
  }
}

function writeObject(value: object, objects: Objects, level: number): string {
  if (level >= MOST_LEVELS) throw new Unwritable(`contains itself, or has over ${MOST_LEVELS} levels`);
  if (value instanceof ExactNumber) return value.text;
  const isArray = Array.isArray(value);
  // This test also holds for the objects of another realm, as under Jest.
  const isPlain = isArray || Object.getPrototypeOf(Object.getPrototypeOf(value) ?? value) === null;
  if (!isPlain && objects === "plain") {
    throw new Unwritable(
      `is of the class ${value.constructor?.name}, and would not arrive as one; pass plain JSON, or give the task a validator ` +
        "as `args` that makes one again",
    );
  }
  if ("toJSON" in value && typeof value.toJSON === "function") {
    return write((value.toJSON as () => unknown)(), objects, level + 1);
  }
  // A Map, a Blob, an Error and the like keep their content where JSON does not look.
  if (!isPlain && Object.prototype.toString.call(value) !== "[object Object]") {
    throw new Unwritable(
      `is of the class ${value.constructor?.name}, which JSON does not have; use an array or a plain object`,
    );
  }
  let text = "";
  for (const key of isArray ? value.keys() : Object.keys(value)) {
    const part = (value as Record<string | number, unknown>)[key];
    if (!isArray && (part === undefined || (objects === "any" && typeof part === "function"))) continue;
    try {
      const name = isArray ? "" : `${write(key, objects, level)}:`;
      text += `${text && ","}${name}${write(objects === "any" ? (part ?? null) : part, objects, level + 1)}`;
    } catch (error) {
      if (error instanceof Unwritable) error.path = `${isArray ? `[${key}]` : `.${key}`}${error.path}`;
      throw error;
    }
  }
  return isArray ? `[${text}]` : `{${text}}`;
}

/** Returns whether a text has more than `most` bytes in UTF-8, where each of its units takes up to three. */
export function isLongerThan(most: number, text: string): boolean {
  return text.length * 3 > most && new TextEncoder().encode(text).length > most;
}
