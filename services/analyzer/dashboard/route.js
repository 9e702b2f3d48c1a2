// What is being looked at lives in the URL's hash, so that it can be shared and gone back to.

/**
 * A pipeline with `for_each` and its fleet-wide part have the same name, so `isFleetWide` tells them apart.
 * @typedef {{pipeline: string, isFleetWide: boolean, decision: string}} Route
 */

const FLEET_WIDE = "fleet-wide";

/** @returns {Route} */
export function currentRoute() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const decision = fields.get("decision") ?? "";
  return {
    pipeline: fields.get("pipeline") ?? "",
    isFleetWide: fields.get("part") === FLEET_WIDE,
    decision: /^\d{1,19}$/.test(decision) ? decision : "",
  };
}

/** @param {Partial<Route>} route */
export function addressOf({ pipeline = "", isFleetWide = false, decision = "" }) {
  const fields = Object.entries({ pipeline, part: isFleetWide ? FLEET_WIDE : "", decision });
  return `#${new URLSearchParams(fields.filter(([, value]) => value))}`.replaceAll("%40", "@");
}

/** @param {string} pipeline */
export function linkTo(pipeline) {
  return addressOf({ pipeline });
}

/**
 * For one of the parts of a pipeline with `for_each`.
 * @param {string} name
 */
export function linkToPart(name) {
  return addressOf({ pipeline: name, isFleetWide: !splitName(name).site });
}

/**
 * Opens a decision beside what is being looked at.
 * @param {string} decision Empty to close the one that is open.
 */
export function linkToDecision(decision) {
  return addressOf({ ...currentRoute(), decision });
}

/**
 * An instance is called PIPELINE@SITE. Any other name has no site.
 * @param {string} name
 */
export function splitName(name) {
  const [pipeline, site = ""] = name.split("@");
  return { pipeline, site };
}
