// What is being looked at lives in the URL's hash, so that it can be shared and gone back to.

/** @typedef {{name: string, label: string, seconds: number}} Period */
/**
 * A pipeline with `for_each` and its fleet-wide part have the same name, so `isFleetWide` tells them apart.
 * Only the savings view has a `period`. Without a `chartPeriod`, the charts show the last 240 intervals.
 * @typedef {{pipeline: string, isFleetWide: boolean, decision: string, period?: Period, chartPeriod?: Period}} Route
 */

const FLEET_WIDE = "fleet-wide";
const SAVINGS = "savings";

/** @type {Period[]} */
export const PERIODS = [
  { name: "1h", label: "1 hour", seconds: 3600 },
  { name: "24h", label: "24 hours", seconds: 86_400 },
  { name: "7d", label: "7 days", seconds: 7 * 86_400 },
  { name: "30d", label: "30 days", seconds: 30 * 86_400 },
];
const USUAL_PERIOD = PERIODS[1];
export const CHART_PERIODS = PERIODS.slice(1);

/** @returns {Route} */
export function currentRoute() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const pipeline = fields.get("pipeline") ?? "";
  if (fields.get("view") === SAVINGS) {
    const period = PERIODS.find(({ name }) => name === fields.get("since")) ?? USUAL_PERIOD;
    return { pipeline, isFleetWide: false, decision: "", period };
  }
  const decision = fields.get("decision") ?? "";
  return {
    pipeline,
    isFleetWide: fields.get("part") === FLEET_WIDE,
    decision: /^\d{1,19}$/.test(decision) ? decision : "",
    chartPeriod: CHART_PERIODS.find(({ name }) => name === fields.get("charts")),
  };
}

/** @param {Partial<Route>} route Unless it has the key `chartPeriod`, the charts keep their period. */
export function addressOf(route) {
  const { chartPeriod } = "chartPeriod" in route ? route : currentRoute();
  const { pipeline = "", isFleetWide = false, decision = "", period } = route;
  const charts = chartPeriod && !period ? chartPeriod.name : "";
  const view = period ? SAVINGS : "";
  const since = period && period !== USUAL_PERIOD ? period.name : "";
  const fields = Object.entries({ view, pipeline, part: isFleetWide ? FLEET_WIDE : "", decision, since, charts });
  return `#${new URLSearchParams(fields.filter(([, value]) => value))}`.replaceAll("%40", "@");
}

/** @param {string} pipeline */
export function linkTo(pipeline) {
  return addressOf({ pipeline });
}

/**
 * @param {string} pipeline Empty for all.
 * @param {Period} [period]
 */
export function linkToSavings(pipeline, period = USUAL_PERIOD) {
  return addressOf({ pipeline, period });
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

/** @param {Period | undefined} chartPeriod */
export function linkToCharts(chartPeriod) {
  return addressOf({ ...currentRoute(), chartPeriod });
}

/**
 * An instance is called PIPELINE@SITE. Any other name has no site.
 * @param {string} name
 */
export function splitName(name) {
  const [pipeline, site = ""] = name.split("@");
  return { pipeline, site };
}
