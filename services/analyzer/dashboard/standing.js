// How a deployment stands, in one word: its place in a rollout and its health, taken together.

import { count, duration, isKnown, moment, plural, useOfLimit } from "./format.js";
import { isAtLimit, isAway, pipelineHealth, tightestWorker } from "./health.js";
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
  ...["Failed", "Degraded", "Stuck", "Offline", "Shedding", "Late", "Rejecting", "Waiting"],
  ...["Updating", "Moving", "Starting", "Queued", "Held", "Paused", "Not measured", "On time"],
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
  if (inRollout?.tone === "bad") {
    const rejections = status?.rejections;
    if (!rejections) return inRollout;
    const reasons = [
      ...besidesRejections([inRollout.reason], rejections),
      rejectionText(rejections, status.deployment.pipeline.name),
    ];
    return { ...inRollout, reason: reasons.filter(Boolean).join("; ") };
  }
  // In a halted rollout, one that waits for a node is reported as held. Its site runs nothing all the same.
  if (!status && place?.state === "INSTANCE_STATE_HELD") {
    return { label: "Waiting", tone: "warn", reason: place.reason || "the rollout halted before it was created" };
  }
  if (!status) return inRollout ?? { label: "Starting", tone: "info", reason: "" };
  const running = runningStanding(status, nodes);
  if (needsAttention({ standing: running })) return running;
  return inRollout ?? { ...running, reason: status.paused ? "" : (place?.reason ?? "") };
}

/**
 * @param {Api.PipelineStatus} status
 * @param {Map<string, Api.NodeStatus>} nodes
 * @returns {Standing}
 */
function runningStanding(status, nodes) {
  const { deployment, problems, finding, figures, rejections, paused } = status;
  const isOffline = Object.values(deployment.operators).some(({ node }) => isAway(nodes.get(node)));
  const slowness = deployment.shedding ? "it drops events to keep up" : figures?.late ? lateness(status) : "";
  const trouble = besidesRejections(problems, rejections).join("; ") || (paused ? "" : finding?.message || slowness);
  const rejecting = rejections && rejectionText(rejections, deployment.pipeline.name);
  const reason = (rejections?.severe && !isOffline ? [rejecting, trouble] : [trouble, rejecting])
    .filter(Boolean)
    .join("; ");
  if (isOffline && problems.length > 0) return { label: "Offline", tone: "bad", reason };
  return { ...pipelineHealth(status), reason };
}

/**
 * A brief status has no workers, so it tells only how late it is.
 * @param {Api.PipelineStatus} status
 */
export function lateness({ figures = {}, metrics }) {
  const { p95Seconds, objectiveSeconds, backlogEvents } = figures;
  const symptom =
    isKnown(p95Seconds) && isKnown(objectiveSeconds) && p95Seconds > objectiveSeconds
      ? `p95 is ${duration(p95Seconds)}, against an objective of ${duration(objectiveSeconds)}`
      : `it falls behind its input${backlogEvents ? `, with a backlog of ${count(backlogEvents)}` : ""}`;
  const worker = tightestWorker(metrics?.workers ?? []);
  if (!worker || !isAtLimit(worker)) return symptom;
  const use = useOfLimit(worker.usedMillicores, worker.limitMillicores);
  return `${symptom}; its worker on ${worker.node} is at its CPU limit, using ${use}`;
}

/**
 * @param {Api.Rejections} rejections
 * @param {string} name Of the deployment. An instance's records may be rejected in the fleet-wide part.
 */
export function rejectionText({ operator, count, reason, lastTime }, name) {
  const when = lastTime ? `, most recently at ${moment(lastTime)}` : "";
  const what = `\`${operator}\` has rejected ${plural(Number(count), "record")}${when}`;
  // The reason comes last, since a backtick in it would throw off the code that follows.
  return `${what}. \`weir dead-letters ${splitName(name).pipeline}\` lists those that are kept. The commonest reason: ${reason}`;
}

/**
 * Leaves out the analyzer's own sentence about these rejections, for `rejectionText` to take its place.
 * @param {string[]} sentences
 * @param {Api.Rejections | undefined} rejections
 */
export function besidesRejections(sentences, rejections) {
  if (!rejections) return sentences;
  const marks = [`\`${rejections.operator}\``, "reject", rejections.reason];
  return sentences.filter((sentence) => !marks.every((mark) => sentence.includes(mark)));
}
