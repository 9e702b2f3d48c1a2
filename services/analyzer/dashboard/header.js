// The state of the whole fleet, and of this page's connection to it.

import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { nodeHealth, tallyNodes } from "./health.js";
import { overview } from "./overview.js";
import { needsAttention } from "./standing.js";
import { failingFeed } from "./store.js";
import { dot, icon, prose } from "./widgets.js";

export function fleetView() {
  if (failingFeed()) return reading("connection", "bad", "Offline");
  if (!overview.value) return reading("connection", "quiet", "Connecting…");
  const { pipelines, nodes } = overview.value;
  const instances = pipelines.flatMap((pipeline) => pipeline.instances);
  return [
    troubleReading("pipeline", pipelines),
    instances.length > 0 && troubleReading("instance", instances),
    nodesReading([...nodes.values()]),
    reading("connection", "info", "Live"),
  ];
}

export function connectionView() {
  const { error, updated } = failingFeed() ?? {};
  if (!error) return undefined;
  const headline = error.isUnreachable ? "The analyzer cannot be reached" : "The analyzer gave no status";
  return h(
    "p",
    { class: "banner" },
    icon("alert"),
    h(
      "span",
      {},
      h("strong", {}, headline),
      prose(`: ${error.message}. `),
      updated && `What you see is from ${moment(updated)}. `,
      "This page keeps trying.",
    ),
  );
}

/**
 * @param {string} noun
 * @param {{standing: import("./widgets.js").Verdict}[]} subjects
 */
function troubleReading(noun, subjects) {
  const troubled = subjects.filter(needsAttention).length;
  const all = plural(subjects.length, noun);
  if (troubled > 0) return reading(noun, "warn", `${troubled} of ${all} in trouble`);
  return reading(noun, subjects.length > 0 ? "good" : "quiet", all);
}

/** @param {Api.NodeStatus[]} nodes */
function nodesReading(nodes) {
  const tones = nodes.map((node) => nodeHealth(node).tone);
  const ready = tones.filter((tone) => tone === "good").length;
  const all = plural(nodes.length, "node");
  if (nodes.length === 0) return reading("nodes", "quiet", all);
  if (ready === nodes.length) return reading("nodes", "good", `${all} ready`);
  const worst = tones.find((tone) => tone === "bad") ?? tones.find((tone) => tone === "warn");
  return reading("nodes", worst ?? (ready > 0 ? "good" : "quiet"), `${all}: ${tallyNodes(nodes)}`);
}

/**
 * @param {string} key
 * @param {import("./widgets.js").Tone} tone
 * @param {string} text
 */
function reading(key, tone, text) {
  return h("span", { key, class: "reading" }, dot(tone), text);
}
