// How a deployment stands, in one word: its place in a rollout and its health, taken together.

import { duration, isKnown } from "./format.js";
import { isAway, pipelineHealth } from "./health.js";
import { splitName } from "./route.js";

/** @typedef {import("./widgets.js").Verdict & {reason: string}} Standing */
/**
 * An instance, a fleet-wide part, or a pipeline without `for_each`. One that waits may have no `status` yet.
 * @typedef {object} Part
 * @property {string} name
 * @property {string} site Empty unless it is an instance.
 * @property {number} revision The one that it runs, or 0.
 * @property {Standing} standing
 * @property {Api.PipelineStatus} [status]
 */

const MOST_URGENT_FIRST = [
  ...["Failed", "Degraded", "Stuck", "Offline", "Shedding", "Late", "Waiting"],
  ...["Updating", "Moving", "Starting", "Queued", "Held", "Not measured", "On time"],
];

/** @type {Record<string, import("./widgets.js").Verdict | undefined>} */
export const INSTANCE_STATES = {
  INSTANCE_STATE_CURRENT: { label: "Current", tone: "good" },
  INSTANCE_STATE_UPDATING: { label: "Updating", tone: "info" },
  INSTANCE_STATE_FAILED: { label: "Failed", tone: "bad" },
  INSTANCE_STATE_WAITING: { label: "Waiting", tone: "warn" },
  INSTANCE_STATE_QUEUED: { label: "Queued", tone: "quiet" },
  INSTANCE_STATE_HELD: { label: "Held", tone: "quiet" },
};

/**
 * @param {string} name
 * @param {Api.InstanceStatus | undefined} place
 * @param {Api.PipelineStatus | undefined} status
 * @param {Map<string, Api.NodeStatus>} nodes
 * @returns {Part}
 */
export function partOf(name, place, status, nodes) {
  const revision = Number(place?.revision ?? 0) || (status ? appliedRevision(status.deployment) : 0);
  return { name, site: splitName(name).site, revision, standing: standingOf(place, status, nodes), status };
}

/** @param {Api.Deployment} deployment */
export function appliedRevision({ appliedRevision, revision }) {
  return Number(appliedRevision) || Number(revision);
}

/** @param {{standing: import("./widgets.js").Verdict}} subject */
export function needsAttention({ standing }) {
  return standing.tone === "bad" || standing.tone === "warn";
}

/** @param {Part[]} parts By name, which stays the order among equals. */
export function mostUrgentFirst(parts) {
  /** @param {Part} part */
  const rank = (part) => MOST_URGENT_FIRST.indexOf(part.standing.label);
  return parts.toSorted((a, b) => rank(a) - rank(b));
}

/**
 * A failed update comes first, then trouble in what runs, and then the rest of the rollout's news.
 * @param {Api.InstanceStatus | undefined} place
 * @param {Api.PipelineStatus | undefined} status
 * @param {Map<string, Api.NodeStatus>} nodes
 * @returns {Standing}
 */
function standingOf(place, status, nodes) {
  const verdict = place?.state === "INSTANCE_STATE_CURRENT" ? undefined : INSTANCE_STATES[place?.state ?? ""];
  const inRollout = verdict && { ...verdict, reason: place?.reason ?? "" };
  if (inRollout?.tone === "bad") return inRollout;
  // In a halted rollout, one that waits for a node is reported as held. Its site runs nothing all the same.
  if (!status && place?.state === "INSTANCE_STATE_HELD") {
    return { label: "Waiting", tone: "warn", reason: place.reason || "the rollout halted before it was created" };
  }
  if (!status) return inRollout ?? { label: "Starting", tone: "info", reason: "" };
  const running = runningStanding(status, nodes);
  return needsAttention({ standing: running }) ? running : (inRollout ?? running);
}

/**
 * @param {Api.PipelineStatus} status
 * @param {Map<string, Api.NodeStatus>} nodes
 * @returns {Standing}
 */
function runningStanding(status, nodes) {
  const { deployment, problems, finding, figures } = status;
  const isOffline = Object.values(deployment.operators).some(({ node }) => isAway(nodes.get(node)));
  if (isOffline && problems.length > 0) return { label: "Offline", tone: "bad", reason: problems.join("; ") };
  const reason =
    problems.join("; ") ||
    finding?.message ||
    (deployment.shedding ? "it drops events to keep up" : figures?.late ? lateness(figures) : "");
  return { ...pipelineHealth(status), reason };
}

/** @param {Api.Figures} figures */
function lateness({ p95Seconds, objectiveSeconds }) {
  return isKnown(p95Seconds) && isKnown(objectiveSeconds) && p95Seconds > objectiveSeconds
    ? `p95 is ${duration(p95Seconds)}, against an objective of ${duration(objectiveSeconds)}`
    : "it falls behind its input";
}
