// What is known of the pipeline, instance or fleet-wide part that is being looked at.

import { ApiError, call } from "./api.js";
import { DecisionLog } from "./decision-log.js";
import { Feed } from "./feed.js";
import { fleetWideStatus } from "./fleet-wide.js";
import { hasMoved } from "./health.js";
import { appliedOf, overview } from "./overview.js";
import { splitName } from "./route.js";
import { appliedRevision, partOf } from "./standing.js";
import { redrawAll } from "./views.js";

export const STATUS_MS = 1000;
// A new revision is fetched at once, so this is only for a change in the state of one.
const REVISIONS_MS = 10_000;
const ROLLOUT_MS_PER_INSTANCE = 5;
// A long period is read from the store, and gains a point only every five minutes or every hour.
const PAST_PAUSE_MS = { most: 300_000, least: 60_000, untilMeasured: 10_000, afterFailure: 10_000 };
const PAST_POLLS_PER_STEP = 5;

/**
 * A pipeline with `for_each` has only its rollout and `revisions` here. How its parts run is in the overview.
 * @typedef {object} Detail
 * @property {Api.PipelineStatus} [pipeline]
 * @property {Api.NodeStatus[]} [nearby]
 * @property {Api.Rollout} [rollout]
 * @property {Api.Revision[]} [revisions]
 */

/** @type {Api.DecisionFilter | undefined} */
let chosenFilter;

export class Selection {
  /** @type {Feed<Api.History> | undefined} The last 240 intervals, whatever the charts show. */
  history;
  /** @type {import("./route.js").Period | undefined} */
  chartPeriod;
  /** @type {Feed<Api.History> | undefined} That of `chartPeriod`. */
  #past;
  /** @type {Feed<Api.PipelineExplanation> | undefined} */
  explanation;
  /** @type {Feed<Api.Revision[]> | undefined} Those of a pipeline without `for_each`. */
  revisions;

  /**
   * @param {string} name Empty for none.
   * @param {boolean} wantsFleetWide
   */
  constructor(name, wantsFleetWide) {
    this.name = name;
    this.wantsFleetWide = wantsFleetWide;
    /** @type {Feed<Detail>} */
    this.status = new Feed(
      (signal) => this.#fetchStatus(signal),
      (detail) => Math.max(STATUS_MS, ROLLOUT_MS_PER_INSTANCE * (detail?.rollout?.instances.length ?? 0)),
    );
    this.moves = new DecisionLog(name, "DECISION_FILTER_MOVES");
    this.filter = filterFor(overview.value?.pipelines.some((own) => own.isStamped && own.name === name));
    this.timeline = this.#logFor(this.filter);
  }

  /** Whether the name is that of a pipeline with `for_each`. */
  get isStamped() {
    return this.status.value?.revisions !== undefined;
  }

  /** The pipeline with `for_each`, unless only its fleet-wide part is wanted. */
  get stamped() {
    const { rollout, revisions } = this.status.value ?? {};
    if (!rollout || !revisions || !overview.value || this.isFleetWide) return undefined;
    return { ...appliedOf(rollout, overview.value), rollout, revisions };
  }

  get isFleetWide() {
    return this.wantsFleetWide && this.isStamped && this.place !== undefined;
  }

  /** Where it stands in its pipeline's rollout. */
  get place() {
    return this.status.value?.rollout?.instances.find(({ name }) => name === this.name);
  }

  /** The one deployment that is being looked at. */
  get pipeline() {
    const { pipeline, revisions = [] } = this.status.value ?? {};
    const brief = this.isFleetWide && overview.value?.statuses.get(this.name);
    return brief ? fleetWideStatus(brief, revisions, this.history?.value) : pipeline;
  }

  /** As `pipeline`, but also for what has yet to be deployed. */
  get part() {
    const { name, place, pipeline } = this;
    if ((this.isStamped && !this.isFleetWide) || !(place || pipeline)) return undefined;
    return partOf(name, place, pipeline, this.nodes);
  }

  /** What the charts over time show. */
  get charted() {
    return this.chartPeriod ? this.#past : this.history;
  }

  /** The last interval, since the last point of a long period sums up many. */
  get latest() {
    return this.history?.value?.points.at(-1);
  }

  /** All nodes, of which the nearby ones are the most up to date. */
  get nodes() {
    const nodes = new Map(overview.value?.nodes);
    for (const node of this.status.value?.nearby ?? []) nodes.set(node.name, node);
    return nodes;
  }

  /** The log of a fleet-wide part also has the moves of its instances. */
  get ownMoves() {
    const { decisions } = this.ownIn(this.moves);
    return decisions.filter((move) => hasMoved(move) && (!this.name || move.pipeline === this.name));
  }

  /**
   * A log without the decisions about a predecessor. It is empty until those can be told apart.
   * @param {DecisionLog} log
   */
  ownIn(log) {
    const isReady = this.status.value !== undefined && (!this.isStamped || overview.value !== undefined);
    const decisions = isReady ? log.decisions.filter((decision) => !this.isPredecessors(decision)) : [];
    const omitsSome = isReady && decisions.length < log.decisions.length;
    // All that is older than a predecessor's decision is a predecessor's too, unless instances are mixed in.
    return { isReady, decisions, omitsSome, hasOlder: isReady && log.hasOlder && (this.isStamped || !omitsSome) };
  }

  /**
   * Whether it was made for something of the same name that has since been deleted, and applied again.
   * @param {Api.Decision} decision
   */
  isPredecessors({ pipeline: name, uid, time }) {
    const { pipeline, revisions: [oldest] = [] } = this.status.value ?? {};
    const status = this.isStamped ? overview.value?.statuses.get(name) : name === this.name ? pipeline : undefined;
    if (status) return uid !== "" && uid !== status.deployment.uid;
    if (this.isStamped) return oldest?.number === "1" && Date.parse(time) < Date.parse(oldest.time);
    return name === this.name && this.place?.revision === "0";
  }

  /** @param {Api.DecisionFilter} filter */
  setFilter(filter) {
    chosenFilter = filter;
    this.#followFilter(filter);
    redrawAll();
  }

  /** @param {import("./route.js").Period | undefined} period */
  setChartPeriod(period) {
    if (period === this.chartPeriod) return;
    this.chartPeriod = period;
    this.#past?.stop();
    this.#past = undefined;
    if (this.history) this.#startMeasurements();
  }

  stop() {
    for (const feed of [this.status, this.moves.feed, this.timeline.feed]) feed.stop();
    this.#stopMeasurements();
    this.revisions?.stop();
  }

  /** @param {Api.DecisionFilter} filter */
  #followFilter(filter) {
    if (filter === this.filter) return;
    if (this.timeline !== this.moves) this.timeline.feed.stop();
    this.filter = filter;
    this.timeline = this.#logFor(filter);
  }

  /** @param {Api.DecisionFilter} filter */
  #logFor(filter) {
    return filter === "DECISION_FILTER_MOVES" ? this.moves : new DecisionLog(this.name, filter);
  }

  /** @param {AbortSignal} signal */
  async #fetchStatus(signal) {
    const { name } = this;
    const isPlain = !this.isStamped && this.part !== undefined;
    const detail = name ? await detailOf(name, !splitName(name).site && !isPlain, signal) : {};
    if (signal.aborted) return detail;
    this.#followFilter(filterFor(detail.revisions !== undefined));
    const isDeployed = detail.revisions
      ? this.wantsFleetWide && detail.rollout?.instances.some((own) => own.name === name && own.revision !== "0")
      : detail.pipeline !== undefined;
    if (isDeployed) this.#startMeasurements();
    else this.#stopMeasurements();
    this.#followRevisions(detail);
    return detail;
  }

  /** @param {Detail} detail */
  #followRevisions({ pipeline, rollout }) {
    const { name } = this;
    const newest = Math.max(Number(rollout?.revision ?? 0), pipeline ? appliedRevision(pipeline.deployment) : 0);
    if (!pipeline || splitName(name).site || newest < 2) {
      this.revisions?.stop();
      this.revisions = undefined;
      return;
    }
    this.revisions ??= new Feed(
      async (signal) => (await call("GetRollout", { name }, signal)).revisions,
      (known) => (known?.at(-1)?.state === "REVISION_STATE_ON_TRIAL" ? 2 * STATUS_MS : REVISIONS_MS),
    );
    if (Number(this.revisions.value?.at(-1)?.number) < newest) this.revisions.refresh();
  }

  #startMeasurements() {
    const request = { pipeline: this.name };
    const intervalMs = () => Math.max(STATUS_MS, 1000 * (this.history?.value?.intervalSeconds ?? 0));
    this.history ??= new Feed((signal) => call("GetHistory", request, signal), intervalMs);
    this.explanation ??= new Feed((signal) => call("ExplainPipeline", request, signal), intervalMs);
    if (this.chartPeriod) this.#past ??= followPast(this.name, this.chartPeriod);
  }

  #stopMeasurements() {
    this.history?.stop();
    this.explanation?.stop();
    this.#past?.stop();
    this.history = this.explanation = this.#past = undefined;
  }
}

/**
 * @param {string} pipeline
 * @param {import("./route.js").Period} period
 * @returns {Feed<Api.History>}
 */
function followPast(pipeline, { seconds }) {
  const { most, least, untilMeasured, afterFailure } = PAST_PAUSE_MS;
  return new Feed(
    (signal) => call("GetHistory", { pipeline, sinceSeconds: seconds }, signal),
    (past) =>
      past?.points.some(({ figures }) => figures)
        ? Math.min(most, Math.max(least, (1000 * past.intervalSeconds) / PAST_POLLS_PER_STEP))
        : untilMeasured,
    afterFailure,
  );
}

/**
 * The CPU limits of many instances change too often to be read, so their timeline starts with moves.
 * @param {boolean | undefined} isStamped
 * @returns {Api.DecisionFilter}
 */
function filterFor(isStamped) {
  return chosenFilter ?? (isStamped ? "DECISION_FILTER_MOVES" : "DECISION_FILTER_ACTIONS");
}

/**
 * @param {string} name
 * @param {boolean} mayBeStamped Then GetStatus could answer with hundreds of instances in full.
 * @param {AbortSignal} signal
 * @returns {Promise<Detail>}
 */
async function detailOf(name, mayBeStamped, signal) {
  try {
    const found = mayBeStamped ? await call("GetRollout", { name }, signal) : undefined;
    if (found?.rollout.hasForEach) return found;
    const { pipelines, nodes, rollouts } = await call("GetStatus", { pipeline: name, nearby: true }, signal);
    const [rollout] = rollouts;
    // It has been given a `for_each` since the last poll.
    if (rollout?.hasForEach && rollout.name === name) return await call("GetRollout", { name }, signal);
    return { pipeline: pipelines.find(({ deployment }) => deployment.pipeline.name === name), nearby: nodes, rollout };
  } catch (error) {
    if (error instanceof ApiError && error.isNotFound) return {};
    throw error;
  }
}
