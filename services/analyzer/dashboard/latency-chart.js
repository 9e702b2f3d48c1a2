// p95 for each priority over time, against its objective.

import { h } from "./dom.js";
import { duration, enumName, isKnown } from "./format.js";
import { linePath, logScale, logTicks, stepped, yAxis } from "./plot.js";
import { store } from "./store.js";
import { Cursor, TimeChart } from "./time-chart.js";
import { cardHeader, legend, placeholder } from "./widgets.js";

const HEIGHT = 208;
const PRIORITIES = ["high", "medium", "low"];
const LEAST_SECONDS = 1e-5;
const HEADROOM = 1.15;

const cursor = new Cursor();

/** @param {Api.PriorityPoint} point */
const priorityOf = ({ priority }) => enumName(priority, "PRIORITY_").replace("unspecified", "medium");

/** @type {(point: Api.HistoryPoint, priority: string) => Api.PriorityPoint | undefined} */
const measured = (point, priority) => point.priorities.find((other) => priorityOf(other) === priority);

/** @type {import("./views.js").View} */
export function latencyView({ width, redraw }) {
  const { charted: feed, chartPeriod, latest } = store.selection;
  const header = cardHeader("Latency", "p95 by priority against its objective, log scale");
  const all = feed?.value?.points.flatMap((point) => point.priorities) ?? [];
  const whenEmpty = store.selection.pipeline?.paused ? "The pipeline is paused." : "No event has reached a sink yet.";
  if (!feed?.value || all.length === 0) return [header, placeholder(feed, whenEmpty)];

  const chart = new TimeChart(feed.value, chartPeriod, width, HEIGHT);
  const seconds = all.flatMap((point) => [point.p95Seconds, point.objectiveSeconds]).filter(isKnown);
  const bounded = seconds.map((value) => Math.max(LEAST_SECONDS, value));
  const ticks = logTicks([Math.min(...bounded) / HEADROOM, Math.max(...bounded) * HEADROOM]);
  const y = logScale([ticks[0], ticks[ticks.length - 1]], [chart.box.bottom, chart.box.top]);
  const priorities = PRIORITIES.filter((priority) => all.some((point) => priorityOf(point) === priority));

  const series = [
    lateBands(chart),
    yAxis(chart.box, y, ticks, duration),
    objectives(chart, y, priorities),
    priorities.map((priority) =>
      h("path", {
        key: priority,
        class: `line ${priority}`,
        "data-priority": priority,
        d: linePath(chart.runs((point) => measured(point, priority)?.p95Seconds, y)),
      }),
    ),
  ];
  return [
    header,
    chart.draw({ label: "p95 latency over time", series, readout, cursor, redraw }),
    legend([
      ...priorities.map((priority) => ({
        swatch: `stroke ${priority}`,
        label: [priority, h("strong", {}, duration(latest && measured(latest, priority)?.p95Seconds))],
      })),
      ...(chart.points.some((point) => point.figures?.late) ? [{ swatch: "block late", label: "late" }] : []),
      { swatch: "diamond", label: "move" },
    ]),
  ];
}

/** @param {Api.HistoryPoint} point */
function readout({ priorities }) {
  return priorities.map((point) => ({
    swatch: `stroke ${priorityOf(point)}`,
    label: `${priorityOf(point)} at ${point.sink}`,
    value: `${duration(point.p95Seconds)} of ${duration(point.objectiveSeconds)}`,
  }));
}

/** @param {TimeChart} chart */
function lateBands({ points, times, intervalMs, x, box }) {
  const bands = times.map((time, index) => {
    if (!points[index].figures?.late) return "";
    const start = Math.max(box.left, x(Math.max(times[index - 1] ?? 0, time - 1.5 * intervalMs)));
    return `M${start} ${box.top}H${x(time)}V${box.bottom}H${start}Z`;
  });
  return h("path", { class: "late-band", d: bands.join("") });
}

/**
 * One dashed line for each objective. Priorities that have always had the same one share a line.
 * @param {TimeChart} chart
 * @param {import("./plot.js").Scale} y
 * @param {string[]} priorities
 */
function objectives(chart, y, priorities) {
  const lines = priorities.map((priority) => {
    const known = chart.points.map((point) => measured(point, priority)?.objectiveSeconds);
    // An objective holds on through intervals in which no event arrived.
    let seconds = /** @type {number} */ (known.find(isKnown));
    /** @type {import("./plot.js").Point[]} */
    const steps = [[chart.box.left, y(seconds)]];
    known.forEach((value, index) => steps.push([chart.x(chart.times[index]), y((seconds = value ?? seconds))]));
    return { priority, seconds, path: linePath([stepped(steps)]) };
  });
  return [...Map.groupBy(lines, ({ path }) => path)].map(([path, sharing]) => {
    const whose = sharing.length === priorities.length ? "" : `${sharing.map(({ priority }) => priority).join(", ")} `;
    const [{ priority, seconds }] = sharing;
    return h(
      "g",
      { class: `objective ${whose && sharing.length === 1 ? priority : ""}` },
      h("path", { d: path }),
      h(
        "text",
        { x: chart.box.right, y: y(seconds) - 4, "text-anchor": "end" },
        `${whose}objective ${duration(seconds)}`,
      ),
    );
  });
}
