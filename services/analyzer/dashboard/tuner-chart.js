// The latency that the tuner expects under each CPU limit, and how sure it is.

import { h } from "./dom.js";
import { duration, enumName, isKnown, millicores, plural } from "./format.js";
import { linePath, linearScale, linearTicks, xAxis, yAxis } from "./plot.js";
import { store } from "./store.js";
import { cardHeader, empty, legend, placeholder, prose } from "./widgets.js";

/** @typedef {import("./plot.js").Box} Box */
/** @typedef {import("./plot.js").Point} Point */

const TITLE = "What the tuner has learned";
const HEIGHT = 190;
const PIXELS_PER_LABEL = 64;
const LEARNING_STRATEGIES = ["safe-bo", "queueing"];

/** @type {number | undefined} The limit under the pointer. */
let pointedLimit;

/** @param {number} milliseconds */
const latency = (milliseconds) => duration(milliseconds / 1000);

/** @type {import("./views.js").View} */
export function tunerView({ width, redraw }) {
  const feed = store.selection.explanation;
  const model = feed?.value?.tuner;
  if (!model) {
    const why = feed?.value?.warnings.find((warning) => warning.includes("tuner"));
    return [
      cardHeader(TITLE),
      placeholder(feed, prose(why ? `No curve: ${why}` : "The tuner has no model of it yet.")),
    ];
  }
  const strategy = enumName(model.strategy, "STRATEGY_");
  const curve = model.curve.filter((point) => [point.p95Ms, point.lowP95Ms, point.highP95Ms].every(isKnown));
  if (curve.length === 0) {
    const why = LEARNING_STRATEGIES.includes(strategy)
      ? "There is no curve while the pipeline has no measured load."
      : `The \`${strategy}\` strategy learns no curve. Only \`safe-bo\` and \`queueing\` do.`;
    return [cardHeader(TITLE, strategy), empty(prose(why))];
  }
  return [
    cardHeader(TITLE, `p95 by CPU limit on ${model.node} · ${strategy}`),
    plot({ ...model, curve }, width, redraw),
    legend([
      { swatch: "stroke mean", label: "expected" },
      { swatch: "block band", label: "uncertainty, ±2σ" },
      { swatch: "point sample", label: plural(model.samples.length, "measured interval") },
    ]),
  ];
}

/**
 * @param {Api.TunerModel} model
 * @param {number} width
 * @param {() => void} redraw
 */
function plot(model, width, redraw) {
  const { curve, samples, sloP95Ms, demandMillicores, limitMillicores } = model;
  const box = { left: 48, right: width - 6, top: 20, bottom: HEIGHT - 22 };
  const last = curve[curve.length - 1];
  const widest = Math.max(last.limitMillicores, limitMillicores * 1.05, demandMillicores * 1.05);
  // The mean has no bound near the demand, so the objective sets the scale, unless it is out of reach.
  const yTicks = linearTicks(1.4 * Math.max(sloP95Ms, last.p95Ms), 4);
  const tallest = yTicks[yTicks.length - 1];
  const xTicks = linearTicks(widest, (box.right - box.left) / PIXELS_PER_LABEL).filter((tick) => tick <= widest);
  const x = linearScale([0, widest], [box.left, box.right]);
  const y = linearScale([0, tallest], [box.bottom, box.top]);

  /** @type {(field: "p95Ms" | "lowP95Ms" | "highP95Ms") => Point[]} */
  const trace = (field) => curve.map((point) => [x(point.limitMillicores), y(Math.min(point[field], 100 * tallest))]);
  const pointed = pointedLimit === undefined ? undefined : nearest(curve, pointedLimit);
  /** @param {number | undefined} limit */
  const pointAt = (limit) => {
    pointedLimit = limit;
    redraw();
  };
  /** @param {PointerEvent & {currentTarget: Element}} event */
  const onpointermove = ({ clientX, currentTarget }) =>
    pointAt(linearScale([box.left, box.right], [0, widest])(clientX - currentTarget.getBoundingClientRect().left));

  const chosen = nearest(curve, limitMillicores);
  const description =
    `The load needs ${millicores(demandMillicores)}. Near the chosen limit of ${millicores(limitMillicores)}, ` +
    `the tuner expects a p95 of ${latency(chosen.p95Ms)}, against an objective of ${latency(sloP95Ms)}.`;
  const area = { x: box.left, y: box.top, width: box.right - box.left, height: box.bottom - box.top };
  return h(
    "div",
    { class: "plot", onpointermove, onpointerleave: () => pointAt(undefined) },
    h(
      "svg",
      { width, height: HEIGHT, role: "img", "aria-label": description },
      h("clipPath", { id: "tuner-area" }, h("rect", area)),
      h("rect", { class: "starved", ...area, width: x(demandMillicores) - box.left }),
      yAxis(box, y, yTicks, latency),
      xAxis(box, x, xTicks, millicores),
      h(
        "g",
        { "clip-path": "url(#tuner-area)" },
        h("path", { class: "area band", d: `${linePath([[...trace("highP95Ms"), ...trace("lowP95Ms").reverse()]])}Z` }),
        h("path", { class: "line mean", d: linePath([trace("p95Ms")]) }),
      ),
      h(
        "g",
        { class: "samples" },
        samples.map((sample) => sampleMark(box, [x(sample.limitMillicores), y(sample.p95Ms)])),
      ),
      h(
        "g",
        { class: "objective" },
        h("path", { d: `M${box.left} ${y(sloP95Ms)}H${box.right}` }),
        h("text", { x: box.right, y: y(sloP95Ms) - 4, "text-anchor": "end" }, `objective ${latency(sloP95Ms)}`),
      ),
      limitRules(box, x, model),
      pointed && h("path", { class: "cursor", d: `M${x(pointed.limitMillicores)} ${box.top}V${box.bottom}` }),
    ),
    pointed && readout(pointed, x(pointed.limitMillicores), width),
  );
}

/**
 * @param {Api.CurvePoint[]} curve
 * @param {number} limit
 */
function nearest(curve, limit) {
  /** @param {Api.CurvePoint} point */
  const distance = (point) => Math.abs(point.limitMillicores - limit);
  return curve.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}

/**
 * A sample beyond the chart becomes an arrowhead at its edge.
 * @param {Box} box
 * @param {Point} position
 */
function sampleMark(box, [x, y]) {
  if (y < box.top) return h("path", { d: `M${Math.min(x, box.right)} ${box.top}l3.5 6h-7z` });
  if (x > box.right) return h("path", { d: `M${box.right} ${y}l-6 3.5v-7z` });
  return h("circle", { cx: x, cy: y, r: 2.5 });
}

/**
 * Rules at the demand and at the chosen limit, whose labels keep clear of each other.
 * @param {Box} box
 * @param {import("./plot.js").Scale} x
 * @param {Api.TunerModel} model
 */
function limitRules(box, x, { demandMillicores, limitMillicores }) {
  const labelWidth = 84;
  const [left, right] = [
    { name: "demand", value: demandMillicores },
    { name: "chosen", value: limitMillicores },
  ].sort((a, b) => a.value - b.value);
  const centred = (x(left.value) + x(right.value) - labelWidth) / 2;
  const leftX = Math.max(labelWidth / 2, Math.min(x(left.value), centred, box.right - 1.5 * labelWidth));
  const rightX = Math.min(box.right - labelWidth / 2, Math.max(x(right.value), leftX + labelWidth));
  return [left, right].map(({ name, value }, index) =>
    h(
      "g",
      { key: name, class: `rule ${name}` },
      h("path", { d: `M${x(value)} ${box.top - 4}V${box.bottom}` }),
      h("text", { x: index ? rightX : leftX, y: box.top - 8, "text-anchor": "middle" }, `${name} ${millicores(value)}`),
    ),
  );
}

/**
 * @param {Api.CurvePoint} point
 * @param {number} x
 * @param {number} width
 */
function readout({ limitMillicores, p95Ms, lowP95Ms, highP95Ms }, x, width) {
  return h(
    "div",
    { class: "readout", style: x > width / 2 ? { right: `${width - x + 10}px` } : { left: `${x + 10}px` } },
    h("p", { class: "muted" }, `With a limit of ${millicores(limitMillicores)}`),
    h("p", {}, h("span", {}, "expected"), h("strong", {}, latency(p95Ms))),
    h("p", {}, h("span", {}, "range"), h("strong", {}, `${latency(lowP95Ms)} to ${latency(highP95Ms)}`)),
  );
}
