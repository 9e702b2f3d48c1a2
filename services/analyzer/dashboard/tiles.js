// The main figures, of one deployment or of all the parts of a pipeline.

import { h } from "./dom.js";
import { byteRate, count, duration, isKnown, millicores, plural, rate } from "./format.js";
import { isAtLimit, tightestWorker } from "./health.js";
import { linePath, linearScale, runsOf } from "./plot.js";

const SPARKLINE = { width: 100, height: 22, points: 60 };

/** @typedef {Exclude<keyof Api.Figures, "late">} Field */
/** @typedef {import("./standing.js").Part} Part */

/**
 * @param {Api.PipelineStatus} pipeline
 * @param {Api.HistoryPoint[]} past
 */
export function deploymentTiles({ figures = {}, metrics, paused }, past) {
  // A sum would let an idle worker's limit hide that another has none to spare.
  const workers = metrics?.workers ?? [];
  const worker = tightestWorker(workers);
  const limit = worker?.limitMillicores === 0 ? "no limit" : `limit ${cpu(worker?.limitMillicores)}`;
  /** @param {Api.HistoryPoint} point */
  const withWorkersUse = (point) => ({
    ...point.figures,
    usedMillicores: point.workers.find(({ node }) => node === worker?.node)?.usedMillicores,
  });
  const labels = { latency: "p95 latency", cpu: workers.length > 1 ? "CPU, nearest its limit" : "CPU used" };
  const notes = {
    latency: `objective ${duration(figures.objectiveSeconds)}`,
    load: "events offered",
    cpu: `${limit} on ${worker?.node}`,
    backlog: metrics?.shedPerSecond ? `shedding ${rate(metrics.shedPerSecond)}` : "events waiting",
  };
  const isStarved = !paused && figures.late && worker && isAtLimit(worker);
  return tiles(
    // A paused pipeline is not held to its objective.
    { ...figures, usedMillicores: worker?.usedMillicores, ...(paused && { objectiveSeconds: undefined }) },
    labels,
    notes,
    past.map(withWorkersUse),
    isStarved,
  );
}

/** @param {Part[]} parts */
export function totalTiles(parts) {
  /** @type {(among: Part[], field: Field) => number | undefined} */
  const sum = (among, field) => {
    const values = among.map(({ status }) => status?.figures?.[field]).filter(isKnown);
    return values.length > 0 ? values.reduce((a, b) => a + b) : undefined;
  };
  /** @param {Part} part */
  const p95Of = (part) => part.status?.figures?.p95Seconds ?? -1;
  const [slowest] = parts.filter(({ status }) => !status?.paused).toSorted((a, b) => p95Of(b) - p95Of(a));
  // The fleet-wide part's load is what the instances have already counted.
  const measured = parts.filter(({ site, status }) => site && status?.figures);
  const figures = {
    ...slowest?.status?.figures,
    offeredPerSecond: sum(measured, "offeredPerSecond"),
    usedMillicores: sum(parts, "usedMillicores"),
    wanBytesPerSecond: sum(parts, "wanBytesPerSecond"),
    backlogEvents: sum(parts, "backlogEvents"),
  };
  const notes = {
    latency: slowest?.site ? `at ${slowest.site}` : "in the fleet-wide part",
    load: `at ${plural(measured.length, "measured site")}`,
    // No limit is given, since what one site spares is of no use to another.
    cpu: "by all its workers",
    backlog: "events waiting",
  };
  return tiles(figures, { latency: "Highest p95", cpu: "CPU used" }, notes);
}

/**
 * @param {Api.Figures} figures
 * @param {Record<"latency" | "cpu", string>} labels
 * @param {Record<"latency" | "load" | "cpu" | "backlog", string>} notes
 * @param {Api.Figures[]} [past]
 */
function tiles(figures, labels, notes, past, isStarved = false) {
  const { p95Seconds, objectiveSeconds } = figures;
  const isOver = isKnown(p95Seconds) && isKnown(objectiveSeconds) && p95Seconds > objectiveSeconds;

  /**
   * @param {string} label
   * @param {Field} field
   * @param {(value: number | undefined) => string} format
   * @param {string} note
   */
  const tile = (label, field, format, note, isAlarming = false) =>
    h(
      "div",
      { class: isAlarming ? "tile is-alarming" : "tile" },
      h("dt", {}, label),
      h("dd", { class: "figure" }, format(figures[field])),
      h("dd", { class: "muted" }, isKnown(figures[field]) ? note : "not measured"),
      past && h("dd", { class: "trend" }, sparkline(past, field)),
    );
  return h(
    "dl",
    { class: "tiles" },
    tile(labels.latency, "p95Seconds", duration, notes.latency, isOver),
    tile("Load", "offeredPerSecond", rate, notes.load),
    tile(labels.cpu, "usedMillicores", cpu, notes.cpu, isStarved),
    tile("WAN traffic", "wanBytesPerSecond", byteRate, "between sites"),
    tile("Backlog", "backlogEvents", count, notes.backlog),
  );
}

/** @param {number | undefined} amount In millicores, which are hard to read from five digits on. */
function cpu(amount) {
  return isKnown(amount) && amount >= 10_000 ? `${count(amount / 1000)} cores` : millicores(amount);
}

/**
 * @param {Api.Figures[]} past
 * @param {Field} field
 */
function sparkline(past, field) {
  const { width, height, points } = SPARKLINE;
  const values = past.slice(-points).map((figures) => figures[field]);
  const x = linearScale([0, Math.max(1, values.length - 1)], [0, width]);
  const y = linearScale([0, Math.max(0, ...values.filter(isKnown)) || 1], [height - 1, 2]);
  const runs = runsOf(values.map((value, index) => (isKnown(value) ? [x(index), y(value)] : undefined)));
  return h(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path", { d: linePath(runs) }),
  );
}
