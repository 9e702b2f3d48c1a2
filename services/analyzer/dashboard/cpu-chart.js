// Each worker's CPU limit against its use, one strip a worker.

import { h } from "./dom.js";
import { isKnown, millicores, plural, shorten, useOfLimit } from "./format.js";
import { areaPath, linePath, linearScale, linearTicks, stepped, yAxis } from "./plot.js";
import { store } from "./store.js";
import { Cursor, TimeChart } from "./time-chart.js";
import { cardHeader, legend, placeholder } from "./widgets.js";

const LEAST_HEIGHT = 208;
const STRIP = { height: 58, title: 20 };
const AXES_HEIGHT = 26;
const MOST_UNFOLDED = 4;

const cursor = new Cursor();
let showsAll = false;

/** @type {(point: Api.HistoryPoint, node: string) => Api.WorkerPoint | undefined} */
const workerOn = (point, node) => point.workers.find((worker) => worker.node === node);

/** @type {import("./views.js").View} */
export function cpuView({ width, redraw }) {
  const { charted: feed, chartPeriod } = store.selection;
  const header = cardHeader("CPU", "limit against use, for each worker");
  const nodes = nodesOf(feed?.value?.points ?? []);
  if (!feed?.value || nodes.length === 0) return [header, placeholder(feed, "No worker has been measured yet.")];

  const shown = showsAll ? nodes : nodes.slice(0, MOST_UNFOLDED);
  const height = Math.max(LEAST_HEIGHT, shown.length * STRIP.height + AXES_HEIGHT);
  const chart = new TimeChart(feed.value, chartPeriod, width, height);
  // The first strip's title shares the top margin with the marks for moves.
  const top = chart.box.top - STRIP.title + 12;
  const stripHeight = (chart.box.bottom - top) / shown.length;
  const series = shown.map((node, index) => strip(chart, node, top + index * stripHeight, stripHeight));

  /** @param {Api.HistoryPoint} point */
  const readout = ({ workers }) =>
    workers
      .filter(({ node }) => shown.includes(node))
      .map(({ node, usedMillicores, limitMillicores }) => ({
        swatch: "block used",
        label: node,
        value: useOfLimit(usedMillicores, limitMillicores),
      }));
  const toggle = () => {
    showsAll = !showsAll;
    redraw();
  };
  return [
    header,
    chart.draw({ label: "CPU limit and use over time", series, readout, cursor, redraw }),
    legend([
      { swatch: "block used", label: "used" },
      { swatch: "stroke limit", label: "limit, with loans (1000m is a core)" },
    ]),
    nodes.length > MOST_UNFOLDED &&
      h(
        "button",
        { class: "link", onclick: toggle },
        showsAll ? "Show fewer" : `Show all ${plural(nodes.length, "worker")}`,
      ),
  ];
}

/**
 * The nodes that have a worker now, and then those that had one, each by name.
 * @param {Api.HistoryPoint[]} points
 */
function nodesOf(points) {
  const current = Object.values(store.selection.pipeline?.deployment.operators ?? {}).map(({ node }) => node);
  const all = [...new Set(points.flatMap(({ workers }) => workers.map(({ node }) => node)))].sort();
  return [...all.filter((node) => current.includes(node)), ...all.filter((node) => !current.includes(node))];
}

/**
 * @param {TimeChart} chart
 * @param {string} node
 * @param {number} top
 * @param {number} height
 */
function strip(chart, node, top, height) {
  const workers = chart.points.map((point) => workerOn(point, node));
  const values = workers.flatMap((worker) => [worker?.limitMillicores, worker?.usedMillicores]).filter(isKnown);
  const most = /** @type {number} */ (linearTicks(Math.round(Math.max(10, ...values)), 5).at(-1));
  const box = { ...chart.box, top: top + STRIP.title, bottom: top + height };
  const y = linearScale([0, most], [box.bottom, box.top]);
  const limit = chart.runs((point) => workerOn(point, node)?.limitMillicores, y).map(stepped);
  const used = chart.runs((point) => workerOn(point, node)?.usedMillicores, y).map(stepped);
  const { latest } = store.selection;
  const now = latest && workerOn(latest, node);
  const reading = now ? useOfLimit(now.usedMillicores, now.limitMillicores) : "not measured now";
  return h(
    "g",
    { key: node, class: "worker", "data-node": node },
    yAxis(box, y, [0, most], (value) => (value ? millicores(value) : "0")),
    h("path", { class: "area limit", d: areaPath(limit, box.bottom) }),
    h("path", { class: "area used", d: areaPath(used, box.bottom) }),
    h("path", { key: "used", class: "line used", d: linePath(used) }),
    h("path", { key: "limit", class: "line limit", d: linePath(limit) }),
    h("text", { class: "strip-name", x: box.left, y: box.top - 5 }, shorten(node, 24)),
    h("text", { class: "annotation", x: box.right, y: box.top - 5, "text-anchor": "end" }, reading),
  );
}
