// Adds to a deployment's graph the far ends of its streams to or from another deployment.
// An instance gets the fleet-wide operators that it feeds. The fleet-wide part gets one lane for all instances.

import { entry } from "./api.js";
import { plural } from "./format.js";
import { linkTo, linkToPart } from "./route.js";

/** The name of the lane that stands for all instances. No node can have it. */
export const ALL_INSTANCES = "@instances";

/**
 * @param {Api.PipelineStatus} status
 * @returns {Api.PipelineStatus}
 */
export function withFarEnds(status) {
  const { deployment, figures } = status;
  const { pipeline } = deployment;
  if (!pipeline.part) return status;
  const { of, site, crossings } = pipeline.part;
  const [partner] = Object.values(deployment.partners);

  /** @type {Map<string, Api.Ownership>} */
  const owners = new Map();
  /** @type {Api.Stream[]} */
  const streams = [];
  for (const stream of crossings) {
    const far = site ? stream.to : stream.from;
    const node = site ? entry(partner?.operators, far)?.node : ALL_INSTANCES;
    if (node === undefined) continue;
    owners.set(far, { node, held: false });
    const perSecond = !site && crossings.length === 1 ? figures?.offeredPerSecond : undefined;
    streams.push({ ...stream, crossing: { receiver: `${of}/${stream.to}`, perSecond } });
  }
  const operators = [...owners.keys()].map((name) => ({
    name,
    pin: "",
    ...(site ? { kind: "fleet-wide", farLink: linkToPart(of) } : { kind: "in each instance", farLink: linkTo(of) }),
  }));
  return {
    ...status,
    deployment: {
      ...deployment,
      operators: { ...deployment.operators, ...Object.fromEntries(owners) },
      pipeline: {
        ...pipeline,
        operators: [...pipeline.operators, ...operators],
        streams: [...pipeline.streams, ...streams],
      },
    },
  };
}

/**
 * @param {number} sites
 * @returns {Api.NodeStatus}
 */
export function allInstancesLane(sites) {
  return { name: ALL_INSTANCES, state: "", labels: {}, agent: { site: plural(sites, "site"), capacityMillicores: 0 } };
}
