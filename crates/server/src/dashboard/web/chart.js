// The live charts of throughput and backlog. They are SVG, so that they follow the style sheet's colours.

import { h, update } from "./dom.js";
import { length, short } from "./format.js";
import { card } from "./parts.js";
import { HISTORY_MS, historyOf } from "./vitals.js";

/**
 * @typedef {import("./vitals.js").Sample} Sample
 * @typedef {[Exclude<keyof Sample, "time">, string, string]} Series a curve's field, label and colour
 */

const SHORTEST_SPAN_MS = 30_000;
const SIZE = 100;

/** @param {string} name the name of a queue, or `ALL` */
export function charts(name) {
  const samples = historyOf(name);
  return h(
    "div.pair",
    {},
    chart("Jobs a second", samples, [
      ["sent", "sent", "scheduled"],
      ["acked", "done", "done"],
      ["nacked", "failed", "dead"],
    ]),
    chart("Backlog", samples, [
      ["ready", "ready", "ready"],
      ["leased", "leased", "leased"],
    ]),
  );
}

/**
 * @param {string} title
 * @param {Sample[]} history
 * @param {Series[]} series
 */
function chart(title, history, series) {
  const samples = history.filter((sample) => sample[series[0][0]] !== undefined);
  const end = samples.at(-1)?.time ?? 0;
  const span = Math.min(HISTORY_MS, Math.max(SHORTEST_SPAN_MS, end - (samples[0]?.time ?? 0)));
  const top = roundUp(
    Math.max(1, ...samples.flatMap((sample) => series.map(([field]) => sample[field] ?? 0))),
  );
  const x = (/** @type {Sample} */ sample) => SIZE - ((end - sample.time) / span) * SIZE;
  const lines = series.map(([field, , colour]) => {
    const points = samples.map(
      (sample) => `${x(sample).toFixed(2)},${(SIZE - ((sample[field] ?? 0) / top) * SIZE).toFixed(2)}`,
    );
    return (
      points.length > 0 && [
        h(`path.area.${colour}`, { d: `M${x(samples[0])},${SIZE}L${points.join("L")}V${SIZE}` }),
        // The first point is repeated, so that a single sample is drawn as a dot.
        h(`path.curve.${colour}`, { d: `M${points[0]}L${points.join("L")}` }),
      ]
    );
  });
  const legend = (/** @type {Sample | undefined} */ sample) =>
    series.map(([field, label, colour]) =>
      h(`span.key.${colour}`, {}, `${label} `, h("b", {}, sample ? short(sample[field] ?? 0) : "–")),
    );
  /** @type {(event: PointerEvent) => void} */
  const point = ({ currentTarget, clientX, type }) => {
    const plot = /** @type {Element} */ (currentTarget);
    const { left, width } = plot.getBoundingClientRect();
    const under =
      type === "pointermove"
        ? samples.find((sample) => x(sample) >= ((clientX - left) / width) * SIZE)
        : null;
    update(
      /** @type {Element} */ (plot.closest("section")?.querySelector(".legend")),
      legend(under ?? samples.at(-1)),
    );
  };
  const plot = h(
    "svg",
    {
      viewBox: `0 0 ${SIZE} ${SIZE}`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
      onpointermove: point,
      onpointerleave: point,
    },
    h("path.grid", { d: [0, SIZE / 2, SIZE].map((y) => `M0,${y}H${SIZE}`).join("") }),
    lines.reverse(),
  );
  const labels = (/** @type {string[]} */ ...texts) => texts.map((text) => h("span", {}, text));
  const content = h(
    "div.chart",
    {},
    h("div.scale", {}, labels(short(top), short(top / 2), "0")),
    plot,
    h("div.times", {}, labels(`${length(span / 1000)} ago`, "now")),
  );
  return card(title, content, h("div.legend", {}, legend(samples.at(-1))));
}

/** @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
