// All that the page knows, and the polling that keeps it current.

import { call } from "./api.js";
import { Feed } from "./feed.js";
import { overview } from "./overview.js";
import { followSavings } from "./savings-feed.js";
import { STATUS_MS, Selection } from "./selection.js";
import { redrawAll } from "./views.js";

const SETTLED_DECISION_MS = 5000;

/** @param {string} id */
function followDecision(id) {
  /** @param {AbortSignal} signal */
  const fetchDecision = async (signal) => {
    const detail = await call("GetDecision", { id }, signal);
    store.selection.timeline.revise(detail.decision);
    return detail;
  };
  // A settled decision may still gain spans, or be approved or undone.
  return new Feed(fetchDecision, (detail) => (detail && !isPending(detail.decision) ? SETTLED_DECISION_MS : STATUS_MS));
}

/** @param {Api.Decision} decision */
function isPending({ outcome, effect }) {
  return outcome === "OUTCOME_IN_PROGRESS" || effect?.kind === "EFFECT_KIND_PENDING";
}

export const store = {
  selection: new Selection("", false),
  /** @type {{id: string, feed: Feed<Api.DecisionDetail>} | undefined} */
  opened: undefined,
  /** @type {ReturnType<typeof followSavings> | undefined} Set while the savings view is shown. */
  savings: undefined,
};

/** The feed whose failure makes the page out of date, if there is one. */
export function failingFeed() {
  if (overview.error?.isRefusal) return overview;
  return [store.selection.status, overview].find(({ error }) => error);
}

/** @param {import("./route.js").Route} route */
export function show({ pipeline, isFleetWide, decision, period, chartPeriod }) {
  const { selection, savings } = store;
  if (pipeline !== selection.name || isFleetWide !== selection.wantsFleetWide || period !== savings?.period) {
    selection.stop();
    savings?.feed.stop();
    store.selection = new Selection(pipeline, isFleetWide);
    store.savings = period && followSavings(pipeline, period);
    // The savings view shows nothing that a selection polls for.
    if (period) store.selection.stop();
  }
  store.selection.setChartPeriod(chartPeriod);
  if (decision !== (store.opened?.id ?? "")) {
    store.opened?.feed.stop();
    store.opened = decision ? { id: decision, feed: followDecision(decision) } : undefined;
  }
  redrawAll();
}
