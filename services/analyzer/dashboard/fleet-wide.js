// GetStatus gives a fleet-wide part in full only together with all its instances, which is too much to poll.
// So it is put together from its brief status and the revision that it runs. It has no operator metrics.

import { entry } from "./api.js";
import { appliedRevision } from "./standing.js";

/**
 * @param {Api.PipelineStatus} brief
 * @param {Api.Revision[]} revisions
 * @param {Api.History | undefined} history
 * @returns {Api.PipelineStatus}
 */
export function fleetWideStatus(brief, revisions, history) {
  const { deployment } = brief;
  const revision = revisions.find(({ number }) => Number(number) === appliedRevision(deployment)) ?? revisions.at(-1);
  const { mode = "", team = "", operators = [], streams = [] } = revision?.pipeline ?? {};
  /** @param {string} operator */
  const isOwn = (operator) => entry(deployment.operators, operator) !== undefined;
  const pipeline = {
    ...deployment.pipeline,
    mode,
    team,
    operators: Object.keys(deployment.operators).map(
      (name) => operators.find((written) => written.name === name) ?? { name, kind: "", pin: "" },
    ),
    streams: streams.filter(({ from, to }) => isOwn(from) && isOwn(to)),
  };
  return {
    ...brief,
    deployment: { ...deployment, pipeline },
    metrics: { shedPerSecond: 0, operators: [], workers: history?.points.at(-1)?.workers ?? [] },
  };
}
