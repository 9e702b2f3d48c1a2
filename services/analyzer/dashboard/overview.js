// The whole fleet in brief, with instances folded under their pipelines.

import { call } from "./api.js";
import { Feed } from "./feed.js";
import { PAUSED } from "./health.js";
import { splitName } from "./route.js";
import { mostUrgentFirst, needsAttention, partOf } from "./standing.js";

// The answer grows with each node and deployment, so a large fleet is asked for it less often.
const PAUSE_MS = { least: 1000, most: 15_000, perItem: 8 };

/** @typedef {import("./standing.js").Part} Part */
/**
 * A pipeline as it was applied. One with `for_each` is "stamped" into instances; any other is its own only part.
 * @typedef {object} Applied
 * @property {string} name
 * @property {boolean} isStamped
 * @property {Part[]} parts
 * @property {Part[]} instances The parts that have a site.
 * @property {import("./widgets.js").Verdict} standing
 */
/**
 * @typedef {object} Overview
 * @property {Map<string, Api.NodeStatus>} nodes
 * @property {Map<string, Api.PipelineStatus>} statuses
 * @property {Applied[]} pipelines Those in trouble first.
 * @property {string[]} warnings
 */

export const overview = new Feed(
  async (signal) => fold(await call("GetStatus", { brief: true }, signal)),
  (known) => {
    const items = known ? known.nodes.size + known.statuses.size : 0;
    return Math.min(PAUSE_MS.most, Math.max(PAUSE_MS.least, PAUSE_MS.perItem * items));
  },
);

/**
 * @param {Api.Status} status
 * @returns {Overview}
 */
function fold(status) {
  const nodes = new Map(status.nodes.map((node) => [node.name, node]));
  const statuses = new Map(status.pipelines.map((own) => [own.deployment.pipeline.name, own]));
  const rolledOut = new Set(status.rollouts.map(({ name }) => name));
  const settled = [...statuses]
    .filter(([name]) => !rolledOut.has(splitName(name).pipeline))
    .map(([name, own]) => {
      const part = partOf(name, undefined, own, nodes);
      return { name, isStamped: false, parts: [part], instances: [], standing: part.standing };
    });
  /** @param {Applied} pipeline */
  const urgency = (pipeline) => (pipeline.standing.tone === "bad" ? 0 : needsAttention(pipeline) ? 1 : 2);
  const pipelines = [...settled, ...status.rollouts.map((rollout) => appliedOf(rollout, { nodes, statuses }))];
  pipelines.sort((a, b) => urgency(a) - urgency(b) || a.name.localeCompare(b.name));
  return { nodes, statuses, pipelines, warnings: status.warnings };
}

/**
 * @param {Api.Rollout} rollout
 * @param {Pick<Overview, "nodes" | "statuses">} known
 * @returns {Applied}
 */
export function appliedOf(rollout, { nodes, statuses }) {
  const { name, hasForEach } = rollout;
  const parts = rollout.instances.map((place) => partOf(place.name, place, statuses.get(place.name), nodes));
  const standing = hasForEach || parts.length === 0 ? standingOfAll(rollout, parts) : parts[0].standing;
  return { name, isStamped: hasForEach, parts, instances: parts.filter(({ site }) => site), standing };
}

/**
 * @param {Api.Rollout} rollout
 * @param {Part[]} parts
 * @returns {import("./widgets.js").Verdict}
 */
function standingOfAll({ state }, parts) {
  if (state === "ROLLOUT_STATE_HALTED") return { label: "Halted", tone: "bad" };
  const troubled = mostUrgentFirst(parts.filter(needsAttention));
  if (troubled.length > 0) {
    const label = `${troubled.length} ${troubled.length === 1 ? "needs" : "need"} attention`;
    return { label, tone: troubled[0].standing.tone };
  }
  const deployed = parts.filter(({ status }) => status);
  if (deployed.length > 0 && deployed.every(({ status }) => status?.paused)) return PAUSED;
  if (state === "ROLLOUT_STATE_PROGRESSING") return { label: "Rolling out", tone: "info" };
  if (!parts.some(({ site }) => site)) return { label: "No sites", tone: "quiet" };
  const isMeasured = parts.some(({ standing }) => standing.tone === "good");
  return isMeasured ? { label: "On time", tone: "good" } : { label: "Not measured", tone: "quiet" };
}
