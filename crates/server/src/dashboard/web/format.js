// Formats numbers, durations and times for display.

const WHOLE = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat(undefined, { notation: "compact", maximumSignificantDigits: 3 });
/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
/** @type {Map<string, Intl.DateTimeFormat | null>} */
const clocks = new Map();

export const viewersZone = new Intl.DateTimeFormat().resolvedOptions().timeZone;

/** @param {number} value */
export function number(value) {
  return WHOLE.format(value);
}

/** @param {number} value */
export function short(value) {
  return SHORT.format(value);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function plural(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Formats a duration in its two largest units, such as "3h 5m".
 * @param {number} seconds
 */
export function length(seconds) {
  const at = UNITS.findIndex(([, size]) => seconds >= size);
  if (at < 0) return "<1s";
  const [unit, size] = UNITS[at];
  const next = UNITS[at + 1];
  const rest = next ? Math.floor((seconds % size) / next[1]) : 0;
  return `${Math.floor(seconds / size)}${unit}${rest ? ` ${rest}${next[0]}` : ""}`;
}

/** @param {string} time */
export function relative(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  return Math.abs(seconds) < 1 ? "now" : seconds > 0 ? `in ${length(seconds)}` : `${length(-seconds)} ago`;
}

/**
 * @param {string} time
 * @param {string} timeZone
 */
export function moment(time, timeZone = viewersZone) {
  if (!clocks.has(timeZone)) clocks.set(timeZone, clockOf(timeZone));
  return clocks.get(timeZone)?.format(Date.parse(time)) ?? time;
}

/**
 * Returns a date and time formatter for a time zone, or null if the browser does not know the zone.
 * @param {string} timeZone
 */
function clockOf(timeZone) {
  const digits = "2-digit";
  try {
    return new Intl.DateTimeFormat(undefined, {
      timeZone,
      weekday: "short",
      year: "numeric",
      month: "short",
      day: "numeric",
      hour: digits,
      minute: digits,
      second: digits,
      hourCycle: "h23",
    });
  } catch {
    return null;
  }
}
