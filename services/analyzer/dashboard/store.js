// All that the page knows, and the polling that keeps it current.

import { ApiError, call } from "./api.js";
import { Feed } from "./feed.js";
import { overview } from "./overview.js";
import { followSavings } from "./savings-feed.js";
import { STATUS_MS, Selection } from "./selection.js";
import { redrawAll } from "./views.js";

const SETTLED_DECISION_MS = 5000;
// Inputs can be large, and are dropped only when they are old.
const INPUTS_MS = 3_600_000;
const INPUTS_RETRY_MS = 10_000;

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

/**
 * `weir replay` needs a decision's inputs. Some never had any, and a limited role may not read them.
 * @param {string} id
 * @param {AbortSignal} signal
 * @returns {Promise<boolean>}
 */
async function hasInputs(id, signal) {
  const { grants } = await call("GetIdentity", {}, signal);
  if (!grants.some(({ teams, sites }) => teams.length + Object.keys(sites).length === 0)) return false;
  try {
    const { decision, inputs } = await call("GetDecision", { id, withInputs: true }, signal);
    return decision.approves === "0" ? inputs !== undefined : await hasInputs(decision.approves, signal);
  } catch (error) {
    if (error instanceof ApiError && error.isNotFound) return false;
    throw error;
  }
}

/** @param {string} id */
function open(id) {
  const isReplayable = new Feed(
    (signal) => hasInputs(id, signal),
    () => INPUTS_MS,
    INPUTS_RETRY_MS,
  );
  return { id, feed: followDecision(id), isReplayable };
}

/** @param {Api.Decision} decision */
function isPending({ outcome, effect }) {
  return outcome === "OUTCOME_IN_PROGRESS" || effect?.kind === "EFFECT_KIND_PENDING";
}

export const store = {
  selection: new Selection("", false),
  /** @type {ReturnType<typeof open> | undefined} */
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
    store.opened?.isReplayable.stop();
    store.opened = decision ? open(decision) : undefined;
  }
  redrawAll();
}
