// Where the time of an event goes, stage by stage.

import { h } from "./dom.js";
import { duration, percent } from "./format.js";
import { store } from "./store.js";
import { cardHeader, cssPercent, empty, legend, placeholder, prose } from "./widgets.js";

/** @type {{field: keyof Api.Delays, name: string}[]} In the order in which an event meets them. */
const CAUSES = [
  { field: "linkSeconds", name: "links" },
  { field: "queueSeconds", name: "queues" },
  { field: "throttlingSeconds", name: "throttling" },
  { field: "processingSeconds", name: "processing" },
];

/** @param {Api.Delays | undefined} delays */
const sum = (delays) => CAUSES.reduce((total, { field }) => total + (delays?.[field] ?? 0), 0);

export function breakdownView() {
  const feed = store.selection.explanation;
  const latency = feed?.value?.latency;
  const header = cardHeader(
    "Where latency goes",
    latency?.sink && prose(`mean time on the way to \`${latency.sink}\``),
  );
  if (store.selection.pipeline?.paused) return [header, empty("The pipeline is paused.")];
  if (!latency || latency.stages.length === 0) {
    return [header, placeholder(feed, prose(latency?.summary || "The pipeline is not measured at the moment."))];
  }

  const total = sum(latency.total);
  let elapsed = 0;
  const rows = latency.stages.map((stage) => {
    const start = elapsed;
    elapsed += sum(stage.delays);
    return stageRow(stage, start, total || 1);
  });
  return [
    header,
    h("p", { class: "verdict" }, prose(latency.summary)),
    h("ol", { class: "stages" }, rows),
    legend(
      CAUSES.map(({ field, name }) => ({
        swatch: `block ${name}`,
        label: [name, h("strong", {}, percent((latency.total?.[field] ?? 0) / (total || 1)))],
      })),
    ),
  ];
}

/**
 * Each bar starts where the one before it ends.
 * @param {Api.Stage} stage
 * @param {number} start
 * @param {number} total
 */
function stageRow({ operator, node, fromNode, delays }, start, total) {
  const parts = CAUSES.map(({ field, name }) => ({ name, seconds: delays?.[field] ?? 0 })).filter(
    ({ seconds }) => seconds > 0,
  );
  const detail = parts.map(({ name, seconds }) => `${name} ${duration(seconds)}`).join(", ");
  const place = fromNode && fromNode !== node ? `${fromNode} → ${node}` : node;
  const style = { "margin-left": cssPercent(start / total), width: cssPercent(sum(delays) / total) };
  return h(
    "li",
    { key: operator, title: `${operator} (${place}): ${detail || "no delay"}` },
    h("span", { class: "stage-name" }, h("strong", {}, operator), " ", h("span", { class: "muted" }, node)),
    h(
      "span",
      { class: "track", role: "img", "aria-label": detail || "no delay" },
      h(
        "span",
        { class: "stack", style },
        parts.map(({ name, seconds }) =>
          h("span", { class: name, style: { width: cssPercent(seconds / sum(delays)) } }),
        ),
      ),
    ),
    h("span", { class: "amount" }, duration(sum(delays))),
  );
}
