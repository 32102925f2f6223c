// Lengths and points of time, as users write them and as the server does.

/** A length of time: a number of milliseconds, or a text such as `"250ms"` or `"1h 30m"`. */
export type Duration = number | string;

const UNITS: Record<string, number> = { ms: 1, s: 1e3, m: 6e4, h: 36e5, d: 864e5, w: 6048e5 };
const PART = /(\d+(?:\.\d+)?) *(ms|[smhdw]) */gy;
/** The server refuses a longer delay, since that is probably a time since 1970. */
const LONGEST = 1e12;

/** Returns a duration in milliseconds. `name` is the argument to blame if it is not one. */
export function milliseconds(name: string, duration: Duration): number {
  const length = typeof duration === "string" ? parseDuration(duration) : duration;
  if (typeof length === "number" && length >= 0 && length < LONGEST) return length;
  throw new TypeError(
    `\`${name}\` is ${typeof duration === "string" ? `"${duration}"` : String(duration)}, which is not a duration ` +
      'from 0 to 31 years; give a number of milliseconds, or a text with ms, s, m, h, d or w, such as "1h 30m"',
  );
}

/** Returns a duration in seconds, which is what the server takes a number for. */
export function seconds(name: string, duration: Duration): number {
  return milliseconds(name, duration) / 1000;
}

/** Returns the milliseconds of a text such as "1h 30m", or undefined for any other, such as "none". */
export function parseDuration(text: string): number | undefined {
  let total = 0;
  const rest = text.trim().replace(PART, (_, count: string, unit: string) => {
    total += Number(count) * (UNITS[unit] ?? NaN);
    return "";
  });
  return rest === "" && text.trim() !== "" ? total : undefined;
}

export function formatTime(name: string, time: Date): string {
  const text = typeof time?.toISOString === "function" && (time.toJSON() as string | null);
  if (!text) throw new TypeError(`\`${name}\` is ${String(time)}; give a valid Date`);
  return text;
}

/** Waits for so many milliseconds, or rejects as soon as `signal` aborts. */
export function sleep(length: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = () => {
      clearTimeout(timer);
      reject(signal?.reason as Error);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", abort);
      resolve();
    }, length);
    signal?.addEventListener("abort", abort, { once: true });
  });
}
