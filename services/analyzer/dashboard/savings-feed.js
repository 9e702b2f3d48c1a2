// What pipelines have taken in a period, kept current.

import { call } from "./api.js";
import { Feed } from "./feed.js";
import { splitName } from "./route.js";

// Each answer sums up the whole period from the store, so it is asked for seldom, even after a failure.
const PAUSE_MS = { usual: 60_000, untilMeasured: 3000, afterFailure: 10_000 };

/**
 * @param {string} pipeline Empty for all.
 * @param {import("./route.js").Period} period
 */
export function followSavings(pipeline, period) {
  /** @type {Feed<Api.SavingsReport>} */
  const feed = new Feed(
    (signal) => call("GetSavings", { pipeline, sinceSeconds: period.seconds }, signal),
    (report) => (feed.error || report?.total.seconds ? PAUSE_MS.usual : PAUSE_MS.untilMeasured),
    PAUSE_MS.afterFailure,
  );
  return { pipeline, period, feed };
}

/**
 * Sums up the parts of each pipeline with `for_each`, so that a row has the figures of the view that it leads to.
 * @param {Api.Savings[]} all
 * @returns {Api.Savings[]}
 */
export function foldInstances(all) {
  return [...Map.groupBy(all, (own) => splitName(own.pipeline).pipeline)].map(([pipeline, parts]) => ({
    pipeline,
    seconds: sum(parts, "seconds"),
    cpuUsedCoreSeconds: sum(parts, "cpuUsedCoreSeconds"),
    actual: sumUsage(parts.map((own) => own.actual)),
    baseline: sumUsage(parts.map((own) => own.baseline)),
    advised: parts.some((own) => own.advised) ? sumUsage(parts.map((own) => own.advised ?? own.actual)) : undefined,
  }));
}

/**
 * @param {Api.Usage[]} all
 * @returns {Api.Usage}
 */
function sumUsage(all) {
  return {
    cpuReservedCoreSeconds: sum(all, "cpuReservedCoreSeconds"),
    wanBytes: sum(all, "wanBytes"),
    usd: sum(all, "usd"),
    onTimeSeconds: sum(all, "onTimeSeconds"),
  };
}

/**
 * @template {string} Field
 * @param {Record<Field, number>[]} all
 * @param {Field} field
 */
function sum(all, field) {
  return all.reduce((total, own) => total + own[field], 0);
}
