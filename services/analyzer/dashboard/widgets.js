// Small pieces that several views share.

import { addressed } from "./commands.js";
import { h } from "./dom.js";

/** @typedef {import("./dom.js").Content} Content */
/** @typedef {"good" | "warn" | "bad" | "info" | "move" | "quiet"} Tone */
/** @typedef {{label: string, tone: Tone}} Verdict */

const ICONS = {
  move: "M2.5 5.5h10M10 3l2.5 2.5L10 8M13.5 10.5h-10M6 8l-2.5 2.5L6 13",
  limit: "M3 12a5.8 5.8 0 1 1 10 0M8 9.5l2.5-3.5",
  alert: "M8 2.5l6 10.5H2zM8 6.5v3M8 11.3v.1",
  note: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 7.5V11M8 5.2v.1",
  shed: "M8 2.5v7M5 7l3 3 3-3M3.5 13h9",
  idle: "M5 8h6",
  close: "M4 4l8 8M12 4l-8 8",
  chevron: "M4.5 6.5L8 10l3.5-3.5",
};

/** @param {keyof typeof ICONS} name */
export function icon(name) {
  return h("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));
}

/**
 * The server's words, with what stands between backticks set as code.
 * @param {string} text
 * @returns {Content}
 */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? code(part) : part));
}

/** @param {string} text */
export function code(text) {
  return h("code", { class: text.startsWith("weir ") ? "command" : undefined }, addressed(text));
}

/** @param {Verdict | undefined} verdict */
export function badge(verdict) {
  return verdict && h("span", { class: `badge ${verdict.tone}` }, verdict.label);
}

/** @param {Tone} tone */
export function dot(tone) {
  return h("span", { class: `dot ${tone}`, "aria-hidden": "true" });
}

/**
 * @param {string} title
 * @param {Content} [subtitle]
 * @param {Content} [aside]
 */
export function cardHeader(title, subtitle, aside) {
  return h("header", { class: "card-header" }, h("h2", {}, title), h("p", { class: "subtitle" }, subtitle), aside);
}

/** @param {Content[]} message */
export function empty(...message) {
  return h("p", { class: "empty" }, h("span", {}, message));
}

/**
 * What stands in for a feed that has nothing to show.
 * @param {{value: unknown, error?: Error} | undefined} feed
 * @param {Content} whenEmpty
 */
export function placeholder(feed, whenEmpty) {
  if (feed?.value !== undefined) return empty(whenEmpty);
  return empty(feed?.error ? prose(`This could not be loaded: ${feed.error.message}.`) : "Loading…");
}

/** @param {{swatch: string, label: Content}[]} items `swatch` holds a shape's class and a colour's. */
export function legend(items) {
  return h(
    "ul",
    { class: "legend" },
    items.map(({ swatch, label }) => h("li", { key: swatch }, h("span", { class: `swatch ${swatch}` }), label)),
  );
}

/**
 * @param {number} share From 0 to 1.
 */
export function cssPercent(share) {
  return `${(100 * Math.min(1, Math.max(0, share))).toFixed(2)}%`;
}
