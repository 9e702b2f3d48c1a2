// Scales, ticks, paths and axes.

import { h } from "./dom.js";

/** @typedef {[x: number, y: number]} Point */
/** @typedef {[from: number, to: number]} Extent */
/** @typedef {(value: number) => number} Scale */
/** @typedef {{left: number, right: number, top: number, bottom: number}} Box */

const TIME_STEPS_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600];
const CALENDAR_STEPS_HOURS = [3, 6, 12, 24, 2 * 24, 4 * 24, 7 * 24, 14 * 24];

/** @type {(domain: Extent, range: Extent) => Scale} */
export const linearScale =
  ([low, high], [start, end]) =>
  (value) =>
    start + ((value - low) / (high - low || 1)) * (end - start);

/**
 * Values below the domain, such as zero, lie at its edge.
 * @type {(domain: Extent, range: Extent) => Scale}
 */
export const logScale = ([low, high], range) => {
  const scale = linearScale([Math.log(low), Math.log(high)], range);
  return (value) => scale(Math.log(Math.max(low, value)));
};

/**
 * Round values from zero to `most` or just beyond, in no more than `steps` steps.
 * @param {number} most
 * @param {number} steps
 */
export function linearTicks(most, steps) {
  const least = (most || 1) / steps;
  const magnitude = 10 ** Math.floor(Math.log10(least));
  const step = magnitude * ([1, 2, 2.5, 5].find((factor) => factor * magnitude >= least) ?? 10);
  return Array.from({ length: Math.ceil((most || 1) / step) + 1 }, (_, index) => index * step);
}

/**
 * Round values that enclose a positive extent: 1, 2 and 5 in each decade, or fewer if it is wide.
 * @param {Extent} extent
 */
export function logTicks([low, high]) {
  const decades = Math.log10(high / low);
  const factors = decades <= 1.5 ? [1, 2, 5] : decades <= 3 ? [1, 3] : [1];
  const candidates = [];
  for (let power = Math.floor(Math.log10(low)) - 1; power <= Math.ceil(Math.log10(high)) + 1; power++) {
    candidates.push(...factors.map((factor) => factor * 10 ** power));
  }
  return candidates.slice(
    candidates.findLastIndex((value) => value <= low),
    candidates.findIndex((value) => value >= high) + 1,
  );
}

/**
 * @param {Extent} extent In milliseconds.
 * @param {number} most
 */
export function timeTicks([start, end], most) {
  const least = (end - start) / Math.max(1, most) / 1000;
  const step = 1000 * (TIME_STEPS_SECONDS.find((seconds) => seconds >= least) ?? 0);
  if (!step) return calendarTicks([start, end], least / 3600);
  const ticks = [];
  for (let time = Math.ceil(start / step) * step; time <= end; time += step) ticks.push(time);
  return ticks;
}

/**
 * Counts hours on the local clock from a midnight, so that a day's tick is at its start even after the clocks change.
 * @param {Extent} extent In milliseconds.
 * @param {number} leastHours
 */
function calendarTicks([start, end], leastHours) {
  const step = CALENDAR_STEPS_HOURS.find((hours) => hours >= leastHours) ?? 24 * Math.ceil(leastHours / 24);
  const ticks = [];
  for (let hours = 0; ; hours -= step) {
    const time = new Date(end).setHours(hours + (step < 24 ? 24 : 0), 0, 0, 0);
    if (!(time >= start)) return ticks;
    if (time <= end) ticks.unshift(time);
  }
}

/**
 * Splits points where one is missing, so that no line crosses what was not measured.
 * @param {(Point | undefined)[]} points
 */
export function runsOf(points) {
  /** @type {Point[][]} */
  const runs = [[]];
  for (const point of points) {
    if (point) runs[runs.length - 1].push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length > 0);
}

/**
 * A run of one point has no length, and shows as a dot through its round cap.
 * @param {Point[][]} runs
 */
export function linePath(runs) {
  return runs.map((run) => `M${run.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}h0`).join("");
}

/**
 * @param {Point[][]} runs
 * @param {number} baseline
 */
export function areaPath(runs, baseline) {
  return runs.map((run) => `${linePath([run])}V${baseline}H${run[0][0].toFixed(1)}Z`).join("");
}

/**
 * Holds each value since the point before, as a point stands for the interval that it ends.
 * @param {Point[]} run
 * @returns {Point[]}
 */
export function stepped(run) {
  return run.flatMap((point, index) => (index === 0 ? [point] : [[run[index - 1][0], point[1]], point]));
}

/**
 * @param {Box} box
 * @param {Scale} y
 * @param {number[]} ticks
 * @param {(value: number) => string} format
 */
export function yAxis(box, y, ticks, format) {
  return h(
    "g",
    { class: "axis", "aria-hidden": "true" },
    ticks.map((tick) => [
      h("line", { x1: box.left, x2: box.right, y1: crisp(y(tick)), y2: crisp(y(tick)) }),
      h("text", { x: box.left - 6, y: y(tick) + 3.5, "text-anchor": "end" }, format(tick)),
    ]),
  );
}

/**
 * @param {Box} box
 * @param {Scale} x
 * @param {number[]} ticks
 * @param {(value: number) => string} format
 */
export function xAxis(box, x, ticks, format) {
  return h(
    "g",
    { class: "axis", "aria-hidden": "true" },
    ticks.map((tick) => {
      const anchor = x(tick) > box.right - 20 ? "end" : "middle";
      return [
        h("line", { x1: crisp(x(tick)), x2: crisp(x(tick)), y1: box.bottom, y2: box.bottom + 4 }),
        h("text", { x: x(tick), y: box.bottom + 16, "text-anchor": anchor }, format(tick)),
      ];
    }),
  );
}

/** @param {number} position */
function crisp(position) {
  return Math.round(position) + 0.5;
}
