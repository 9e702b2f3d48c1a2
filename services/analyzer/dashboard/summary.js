// The selected pipeline at a glance: its state, what is wrong with it, and its main figures.

import { h } from "./dom.js";
import { byteRate, count, duration, enumName, isKnown, millicores, plural, rate } from "./format.js";
import { pipelineHealth } from "./health.js";
import { linePath, linearScale, runsOf } from "./plot.js";
import { store } from "./store.js";
import { badge, icon, prose } from "./widgets.js";

const SPARKLINE = { width: 100, height: 22, points: 60 };
const MOST_NOTICES_UNFOLDED = 3;

/** @typedef {{tone: "bad" | "warn", label: string, text: string}} Notice */

export function summaryView() {
  const { name, status, pipeline } = store.selection;
  if (!status.value) return undefined;
  /** @type {Notice[]} */
  const fleetNotices = status.value.warnings.map((text) => ({ tone: "warn", label: "Fleet", text }));
  if (!pipeline) return [absence(name), noticeList(fleetNotices)];

  const { pipeline: definition, revision } = pipeline.deployment;
  const mode = definition.mode === "MODE_ADVISE" ? "advises only" : "automatic";
  return [
    h(
      "div",
      { class: "title" },
      h("h2", {}, name),
      badge(pipelineHealth(pipeline)),
      h(
        "span",
        { class: "muted" },
        `${plural(definition.operators.length, "operator")} · revision ${revision} · ${mode}`,
      ),
    ),
    noticeList([...noticesOf(pipeline), ...fleetNotices]),
    tiles(pipeline),
  ];
}

/** @param {string} name */
function absence(name) {
  if (!name && store.pipelines.value?.length !== 0) return undefined;
  const [title, hint] = name
    ? [`No pipeline is called \`${name}\``, "It may have been deleted. Any decisions about it are still listed."]
    : ["No pipelines yet", "Start one with `weir apply FILE`, and it appears here."];
  return h("div", { class: "absence card" }, h("h2", {}, prose(title)), h("p", { class: "muted" }, prose(hint)));
}

/**
 * @param {Api.PipelineStatus} pipeline
 * @returns {Notice[]}
 */
function noticesOf({ finding, problems, warnings, metrics }) {
  /** @type {(tone: Notice["tone"], label: string) => (text: string) => Notice} */
  const notice = (tone, label) => (text) => ({ tone, label, text });
  const rejections = (metrics?.operators ?? []).flatMap(({ name, levels }) => {
    const rejected = Number(levels?.totals?.rejected ?? 0);
    const reason = levels?.totals?.lastRejection;
    return rejected > 0 ? [`\`${name}\` has rejected ${plural(rejected, "record")}. The last: ${reason}`] : [];
  });
  return [
    ...(finding ? [notice("bad", `Finding: ${enumName(finding.kind, "FINDING_KIND_")}`)(finding.message)] : []),
    ...problems.map(notice("bad", "Problem")),
    ...[...warnings, ...rejections].map(notice("warn", "Warning")),
  ];
}

/** @param {Notice[]} notices */
function noticeList(notices) {
  if (notices.length === 0) return undefined;
  const rows = notices.map(({ tone, label, text }) =>
    h(
      "p",
      { class: `notice ${tone}` },
      icon(tone === "bad" ? "alert" : "note"),
      h("span", {}, h("strong", {}, label), " ", prose(text)),
    ),
  );
  const folded = rows.slice(MOST_NOTICES_UNFOLDED);
  return h(
    "div",
    { class: "notices" },
    rows.slice(0, MOST_NOTICES_UNFOLDED),
    folded.length > 0 && h("details", {}, h("summary", {}, `${folded.length} more`), folded),
  );
}

/** @param {Api.PipelineStatus} pipeline */
function tiles({ figures = {}, metrics }) {
  const { p95Seconds, objectiveSeconds, limitMillicores } = figures;
  const isOver = isKnown(p95Seconds) && isKnown(objectiveSeconds) && p95Seconds > objectiveSeconds;
  const shedding = metrics?.shedPerSecond ? `shedding ${rate(metrics.shedPerSecond)}` : "events waiting";

  /**
   * @param {string} label
   * @param {Exclude<keyof Api.Figures, "late">} field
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
      h("dd", { class: "trend" }, sparkline(field)),
    );
  return h(
    "dl",
    { class: "tiles" },
    tile("p95 latency", "p95Seconds", duration, `objective ${duration(objectiveSeconds)}`, isOver),
    tile("Load", "offeredPerSecond", rate, "events offered"),
    tile("CPU used", "usedMillicores", millicores, `limit ${millicores(limitMillicores)}`),
    tile("WAN traffic", "wanBytesPerSecond", byteRate, "between sites"),
    tile("Backlog", "backlogEvents", count, shedding),
  );
}

/** @param {Exclude<keyof Api.Figures, "late">} field */
function sparkline(field) {
  const { width, height, points } = SPARKLINE;
  const values = (store.selection.history?.value?.points ?? []).slice(-points).map(({ figures }) => figures?.[field]);
  const x = linearScale([0, Math.max(1, values.length - 1)], [0, width]);
  const y = linearScale([0, Math.max(0, ...values.filter(isKnown)) || 1], [height - 1, 2]);
  const runs = runsOf(values.map((value, index) => (isKnown(value) ? [x(index), y(value)] : undefined)));
  return h(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path", { d: linePath(runs) }),
  );
}
