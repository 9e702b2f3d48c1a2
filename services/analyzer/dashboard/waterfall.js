// A trace's spans as a tree of bars on one time axis.

import { h } from "./dom.js";
import { duration, plural } from "./format.js";
import { cssPercent, legend } from "./widgets.js";

const SERVICE_COLOURS = 6;
const DEEPEST_INDENT = 6;
// Listed so that each has the same colour in every trace.
const KNOWN_SERVICES = ["weir-analyzer", "weir-agent", "weir-planner", "weir-tuner", "weir-monitor"];
// Every agent makes these at every phase of a move, and they bury the rest.
const ROUTINE_SPANS = ["agent.converge", "agent.set_limit"];
const MOST_UNFOLDED = 24;

let showsRoutine = false;

/**
 * @param {Api.Span[]} spans At least one, by start time.
 * @param {() => void} redraw
 */
export function waterfall(spans, redraw) {
  const origin = spans[0].startTime;
  const rows = inTreeOrder(spans).map((row) => ({ ...row, start: secondsBetween(origin, row.span.startTime) }));
  const total = Math.max(...rows.map(({ span, start }) => start + span.durationSeconds)) || 1;
  const present = new Set(spans.map(({ service }) => service));
  const palette = [...new Set([...KNOWN_SERVICES, ...present])];
  const services = palette.filter((service) => present.has(service));
  /** @param {string} service */
  const colourOf = (service) => `service-${palette.indexOf(service) % SERVICE_COLOURS}`;

  const notable = rows.filter(({ span }) => span.failed || !ROUTINE_SPANS.includes(span.name));
  const foldable = rows.length > MOST_UNFOLDED ? rows.length - notable.length : 0;
  const toggle = () => {
    showsRoutine = !showsRoutine;
    redraw();
  };
  return h(
    "div",
    { class: "waterfall" },
    legend(services.map((service) => ({ swatch: `block ${colourOf(service)}`, label: service }))),
    h(
      "p",
      { class: "ruler", "aria-hidden": "true" },
      h(
        "span",
        {},
        ["0", duration(total / 2), duration(total)].map((label) => h("span", {}, label)),
      ),
    ),
    (foldable > 0 && !showsRoutine ? notable : rows).map(({ span, depth, start }) => {
      const style = { left: cssPercent(start / total), width: cssPercent(span.durationSeconds / total) };
      return h(
        "details",
        { key: span.spanId, class: span.failed ? "span has-failed" : "span", "data-service": span.service },
        h(
          "summary",
          { title: span.name, style: { "--depth": String(Math.min(depth, DEEPEST_INDENT)) } },
          h("span", { class: "span-name" }, span.name.replace(/^weir\.v1\./, ""), qualifier(span)),
          h("span", { class: "track" }, h("span", { class: `bar ${colourOf(span.service)}`, style })),
          h("span", { class: "amount" }, duration(span.durationSeconds)),
        ),
        attributes(span, start),
      );
    }),
    foldable > 0 &&
      h(
        "button",
        { class: "link", onclick: toggle },
        `${showsRoutine ? "Hide" : "Show"} ${plural(foldable, "routine span")}`,
      ),
  );
}

/**
 * Tells apart the spans of one name.
 * @param {Api.Span} span
 */
function qualifier({ failed, attributes }) {
  const text = failed ? "failed" : (attributes.operator ?? attributes.node);
  return text && h("span", { class: "muted" }, ` ${text}`);
}

/**
 * @param {Api.Span} span
 * @param {number} start
 */
function attributes(span, start) {
  const facts = [
    ["span", span.name],
    ["service", span.service],
    ["starts after", duration(start)],
    ...Object.entries(span.attributes).sort(([a], [b]) => a.localeCompare(b)),
    ["span id", span.spanId],
  ];
  return h(
    "dl",
    {},
    facts.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/**
 * Each span before its children. One whose parent is absent is a root.
 * @param {Api.Span[]} spans
 */
function inTreeOrder(spans) {
  const ids = new Set(spans.map(({ spanId }) => spanId));
  const children = Map.groupBy(spans, ({ parentSpanId }) => parentSpanId);
  /** @type {Map<Api.Span, number>} */
  const depths = new Map();
  /** @type {(span: Api.Span, depth: number) => void} */
  const visit = (span, depth) => {
    if (depths.has(span)) return;
    depths.set(span, depth);
    for (const child of children.get(span.spanId) ?? []) visit(child, depth + 1);
  };
  const roots = spans.filter(({ parentSpanId }) => !ids.has(parentSpanId));
  // Agents name their spans' parents, so there may be a cycle that no root leads to.
  for (const span of [...roots, ...spans]) visit(span, 0);
  return [...depths].map(([span, depth]) => ({ span, depth }));
}

/**
 * A `Date` stops at milliseconds, and many spans are shorter.
 * @param {string} earlier
 * @param {string} later
 */
function secondsBetween(earlier, later) {
  const [from, to] = [earlier, later].map((time) => ({
    whole: Date.parse(time.replace(/\.\d+/, "")) / 1000,
    fraction: Number(/\.\d+/.exec(time)?.[0] ?? 0),
  }));
  return to.whole - from.whole + (to.fraction - from.fraction);
}
