// All that the page knows, and the polling that keeps it current.

import { ApiError, allPages, call } from "./api.js";
import { DecisionLog } from "./decision-log.js";
import { Feed } from "./feed.js";
import { redrawAll } from "./views.js";

const STATUS_MS = 1000;
const SETTLED_DECISION_MS = 5000;
// Listing costs the analyzer more with each pipeline, so a long list is fetched less often.
const LIST_MS_PER_PIPELINE = 30;

/** @typedef {{nodes: Api.NodeStatus[], warnings: string[], pipeline?: Api.PipelineStatus}} Status */

/** @type {Api.DecisionFilter} */
let timelineFilter = "DECISION_FILTER_ACTIONS";

/** The feeds of one pipeline. Without a name, those of the fleet alone. */
class Selection {
  /** @type {Feed<Api.History> | undefined} */
  history;
  /** @type {Feed<Api.PipelineExplanation> | undefined} */
  explanation;

  /** @param {string} name */
  constructor(name) {
    this.name = name;
    this.status = new Feed(
      (signal) => this.#fetchStatus(signal),
      () => STATUS_MS,
    );
    this.moves = new DecisionLog(name, "DECISION_FILTER_MOVES");
    this.timeline = this.#logFor(timelineFilter);
  }

  get pipeline() {
    return this.status.value?.pipeline;
  }

  get filter() {
    return timelineFilter;
  }

  /** @param {Api.DecisionFilter} filter */
  setFilter(filter) {
    if (filter === timelineFilter) return;
    if (this.timeline !== this.moves) this.timeline.feed.stop();
    timelineFilter = filter;
    this.timeline = this.#logFor(filter);
    redrawAll();
  }

  stop() {
    for (const feed of [this.status, this.moves.feed, this.timeline.feed]) feed.stop();
    this.#stopMeasurements();
  }

  /** @param {Api.DecisionFilter} filter */
  #logFor(filter) {
    return filter === "DECISION_FILTER_MOVES" ? this.moves : new DecisionLog(this.name, filter);
  }

  /**
   * @param {AbortSignal} signal
   * @returns {Promise<Status>}
   */
  async #fetchStatus(signal) {
    const status = await statusOf(this.name, signal);
    if (status.pipeline && !signal.aborted) this.#startMeasurements();
    else this.#stopMeasurements();
    return status;
  }

  #startMeasurements() {
    const request = { pipeline: this.name };
    const intervalMs = () => Math.max(STATUS_MS, 1000 * (this.history?.value?.intervalSeconds ?? 0));
    this.history ??= new Feed((signal) => call("GetHistory", request, signal), intervalMs);
    this.explanation ??= new Feed((signal) => call("ExplainPipeline", request, signal), intervalMs);
  }

  #stopMeasurements() {
    this.history?.stop();
    this.explanation?.stop();
    this.history = this.explanation = undefined;
  }
}

/**
 * @param {string} name
 * @param {AbortSignal} signal
 * @returns {Promise<Status>}
 */
async function statusOf(name, signal) {
  try {
    const { pipelines, ...fleet } = await call("GetStatus", { pipeline: name }, signal);
    return { ...fleet, pipeline: pipelines.find(({ deployment }) => deployment.pipeline.name === name) };
  } catch (error) {
    if (!(error instanceof ApiError && error.isNotFound)) throw error;
    return { nodes: (await allPages("ListNodes", signal)).flatMap((page) => page.nodes), warnings: [] };
  }
}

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
  pipelines: new Feed(
    async (signal) => (await allPages("ListPipelines", signal)).flatMap((page) => page.pipelines),
    (pipelines) => Math.max(STATUS_MS, LIST_MS_PER_PIPELINE * (pipelines?.length ?? 0)),
  ),
  selection: new Selection(""),
  /** @type {{id: string, feed: Feed<Api.DecisionDetail>} | undefined} */
  opened: undefined,
};

/** @param {import("./route.js").Route} route */
export function show({ pipeline, decision }) {
  if (pipeline !== store.selection.name) {
    store.selection.stop();
    store.selection = new Selection(pipeline);
  }
  if (decision !== (store.opened?.id ?? "")) {
    store.opened?.feed.stop();
    store.opened = decision ? { id: decision, feed: followDecision(decision) } : undefined;
  }
  redrawAll();
}
