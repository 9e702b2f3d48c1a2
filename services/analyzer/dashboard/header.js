// The state of the whole fleet, and of this page's connection to it.

import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { isInTrouble, nodeHealth, tallyNodes } from "./health.js";
import { store } from "./store.js";
import { dot, icon, prose } from "./widgets.js";

export function fleetView() {
  const { value: status, error } = store.selection.status;
  const pipelines = store.pipelines.value;
  if (error) return reading("connection", "bad", "Offline");
  if (!status) return reading("connection", "quiet", "Connecting…");
  return [pipelines && pipelinesReading(pipelines), nodesReading(status.nodes), reading("connection", "info", "Live")];
}

export function connectionView() {
  const { error, updated } = store.selection.status;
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

/** @param {Api.PipelineStatus[]} pipelines */
function pipelinesReading(pipelines) {
  const troubled = pipelines.filter(isInTrouble).length;
  const all = plural(pipelines.length, "pipeline");
  if (troubled > 0) return reading("pipelines", "warn", `${troubled} of ${all} in trouble`);
  return reading("pipelines", pipelines.length > 0 ? "good" : "quiet", all);
}

/** @param {Api.NodeStatus[]} nodes */
function nodesReading(nodes) {
  const tones = nodes.map((node) => nodeHealth(node).tone);
  const ready = tones.filter((tone) => tone === "good").length;
  const all = plural(nodes.length, "node");
  if (nodes.length === 0) return reading("nodes", "quiet", all);
  if (ready === nodes.length) return reading("nodes", "good", `${all} ready`);
  return reading("nodes", tones.includes("bad") ? "bad" : "warn", `${all}: ${tallyNodes(nodes)}`);
}

/**
 * @param {string} key
 * @param {import("./widgets.js").Tone} tone
 * @param {string} text
 */
function reading(key, tone, text) {
  return h("span", { key, class: "reading" }, dot(tone), text);
}
