// What is being looked at lives in the URL's hash, so that it can be shared and gone back to.

/** @typedef {{pipeline: string, decision: string}} Route */

/** @returns {Route} */
export function currentRoute() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const decision = fields.get("decision") ?? "";
  return { pipeline: fields.get("pipeline") ?? "", decision: /^\d{1,19}$/.test(decision) ? decision : "" };
}

/**
 * @param {string} pipeline
 * @param {string} [decision]
 */
export function linkTo(pipeline, decision = "") {
  return `#${new URLSearchParams(Object.entries({ pipeline, decision }).filter(([, value]) => value))}`;
}
