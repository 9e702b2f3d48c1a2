// How pipelines, nodes and decisions stand, each in a word and a colour.

/** @typedef {import("./widgets.js").Verdict} Verdict */

const AT_LIMIT_SHARE = 0.9;

/** @type {Verdict} */
export const PAUSED = { label: "Paused", tone: "info" };

/**
 * @param {Api.PipelineStatus} pipeline
 * @returns {Verdict}
 */
export function pipelineHealth({ state, problems, finding, figures, deployment, rejections, paused }) {
  const isDegraded = state === "PIPELINE_STATE_DEGRADED" || problems.length > 0 || rejections?.severe;
  if (isDegraded) return { label: "Degraded", tone: "bad" };
  if (paused) return PAUSED;
  if (finding) return { label: "Stuck", tone: "bad" };
  if (deployment.shedding) return { label: "Shedding", tone: "warn" };
  if (figures?.late) return { label: "Late", tone: "warn" };
  if (rejections) return { label: "Rejecting", tone: "warn" };
  if (state === "PIPELINE_STATE_MIGRATING") return { label: "Moving", tone: "move" };
  if (state === "PIPELINE_STATE_STARTING") return { label: "Starting", tone: "info" };
  if (figures?.late === undefined) return { label: "Not measured", tone: "quiet" };
  return { label: "On time", tone: "good" };
}

/**
 * The worker that uses the largest share of its limit. Of those without one, the busiest.
 * @param {Api.WorkerMetrics[]} workers
 * @returns {Api.WorkerMetrics | undefined}
 */
export function tightestWorker(workers) {
  return workers.toSorted((a, b) => shareOfLimit(b) - shareOfLimit(a) || b.usedMillicores - a.usedMillicores)[0];
}

/** @param {Api.WorkerMetrics} worker */
export function isAtLimit(worker) {
  return shareOfLimit(worker) >= AT_LIMIT_SHARE;
}

/** @param {Api.WorkerMetrics} worker */
function shareOfLimit({ usedMillicores, limitMillicores }) {
  return limitMillicores > 0 ? usedMillicores / limitMillicores : 0;
}

/** @type {Record<string, Verdict>} */
const NODE_STATES = {
  NODE_STATE_READY: { label: "ready", tone: "good" },
  NODE_STATE_DRAINED: { label: "drained", tone: "warn" },
  NODE_STATE_DISCONNECTED: { label: "disconnected", tone: "bad" },
  NODE_STATE_LOST: { label: "lost", tone: "bad" },
  NODE_STATE_REMOVED: { label: "removed", tone: "quiet" },
};

/**
 * @param {Api.NodeStatus} node
 * @returns {Verdict}
 */
export function nodeHealth({ state }) {
  return NODE_STATES[state] ?? { label: "unknown", tone: "quiet" };
}

/** @param {Api.NodeStatus | undefined} node */
export function isAway(node) {
  return node !== undefined && node.state !== "NODE_STATE_READY" && node.state !== "NODE_STATE_DRAINED";
}

/**
 * Such as "40 ready, 2 lost".
 * @param {Api.NodeStatus[]} nodes
 */
export function tallyNodes(nodes) {
  const byState = Map.groupBy(nodes, ({ state }) => state);
  const groups = [...byState.values()].sort((a, b) => b.length - a.length);
  return groups.map((group) => `${group.length} ${nodeHealth(group[0]).label}`).join(", ");
}

/** @type {Record<string, Verdict | undefined>} */
export const OUTCOMES = {
  OUTCOME_NO_ACTION: { label: "No action", tone: "quiet" },
  OUTCOME_ADVISED: { label: "Advised", tone: "info" },
  OUTCOME_IN_PROGRESS: { label: "In progress", tone: "move" },
  OUTCOME_DONE: { label: "Done", tone: "quiet" },
  OUTCOME_FAILED: { label: "Failed", tone: "bad" },
};

/** @type {Record<string, Verdict | undefined>} */
export const EFFECTS = {
  EFFECT_KIND_PENDING: { label: "Measuring…", tone: "info" },
  EFFECT_KIND_HELPED: { label: "Helped", tone: "good" },
  EFFECT_KIND_NEUTRAL: { label: "No clear change", tone: "quiet" },
  EFFECT_KIND_WORSE: { label: "Made it worse", tone: "bad" },
  EFFECT_KIND_UNCLEAR: { label: "Effect unclear", tone: "quiet" },
};

/** @type {Record<string, string | undefined>} */
export const TRIGGERS = {
  TRIGGER_LATE: "while late",
  TRIGGER_ON_TIME: "while on time",
  TRIGGER_UNKNOWN: "while not measured",
  TRIGGER_MANUAL: "on request",
  TRIGGER_DRAIN: "for a drain",
  TRIGGER_APPLY: "for an apply",
  TRIGGER_NODE_LOST: "for a lost node",
  TRIGGER_APPROVAL: "on approval",
  TRIGGER_REGRESSION: "to undo a move",
};

/**
 * Whether it moved an operator, or is moving one, rather than advising or failing to.
 * @param {Api.Decision} decision
 */
export function hasMoved({ outcome, migrations }) {
  return outcome !== "OUTCOME_ADVISED" && migrations.some(({ error }) => !error);
}
