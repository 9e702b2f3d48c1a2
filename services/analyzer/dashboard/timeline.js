// The pipeline's decisions, newest first.

import { h } from "./dom.js";
import { duration, isKnown, moment } from "./format.js";
import { EFFECTS, OUTCOMES } from "./health.js";
import { linkToDecision, splitName } from "./route.js";
import { store } from "./store.js";
import { badge, icon, placeholder, prose } from "./widgets.js";

/** @type {{filter: Api.DecisionFilter, label: string, whenEmpty: string}[]} */
const FILTERS = [
  { filter: "DECISION_FILTER_MOVES", label: "Moves", whenEmpty: "No operator has moved yet." },
  { filter: "DECISION_FILTER_ACTIONS", label: "Actions", whenEmpty: "Nothing has been changed yet." },
  { filter: "DECISION_FILTER_UNSPECIFIED", label: "All", whenEmpty: "Nothing has been decided yet." },
];

export function timelineView() {
  const { timeline, filter } = store.selection;
  const { isReady, decisions, omitsSome, hasOlder } = store.selection.ownIn(timeline);
  const whenEmpty = FILTERS.find((other) => other.filter === filter)?.whenEmpty;
  return [
    h("header", {}, h("h2", {}, "Decisions"), filters()),
    h(
      "div",
      { key: `${store.selection.name} ${filter}`, class: "entries" },
      decisions.length === 0
        ? placeholder(isReady ? timeline.feed : undefined, whenEmpty)
        : h("ol", { onkeydown: stepWithArrows }, decisions.map(entry)),
      omitsSome &&
        h("p", { key: "omitted", class: "older muted" }, "Those about a deleted pipeline of this name are left out."),
      timeline.olderError &&
        h("p", { class: "older muted" }, `Older ones could not be loaded: ${timeline.olderError.message}.`),
      hasOlder &&
        h(
          "button",
          { class: "older link", onclick: () => timeline.loadOlder() },
          timeline.isLoadingOlder ? "Loading…" : "Show older",
        ),
    ),
  ];
}

function filters() {
  const { selection } = store;
  const moves = selection.ownIn(selection.moves);
  return h(
    "div",
    { class: "segments", role: "group", "aria-label": "Which decisions" },
    FILTERS.map(({ filter, label }) =>
      h(
        "button",
        { "aria-pressed": String(filter === selection.filter), onclick: () => selection.setFilter(filter) },
        label,
        filter === "DECISION_FILTER_MOVES" &&
          moves.decisions.length > 0 &&
          h("span", { class: "count" }, `${moves.decisions.length}${moves.hasOlder ? "+" : ""}`),
      ),
    ),
  );
}

/** @param {Api.Decision} decision */
function kindOf({ migrations, replicas, finding, shedding, limits, droppedState }) {
  if (migrations.length > 0 || replicas) return "move";
  if (finding || droppedState.length > 0) return "alert";
  if (shedding !== undefined) return "shed";
  return limits.length > 0 ? "limit" : "idle";
}

/**
 * Its outcome, unless that goes without saying, and its effect.
 * @param {Api.Decision} decision
 */
export function decisionBadges({ outcome, effect, undoneBy, approvedBy, droppedState }) {
  const isPlain = outcome === "OUTCOME_NO_ACTION" || (outcome === "OUTCOME_DONE" && effect !== undefined);
  return [
    !isPlain && badge(OUTCOMES[outcome]),
    droppedState.length > 0 && badge({ label: "State dropped", tone: "warn" }),
    effect && badge(EFFECTS[effect.kind]),
    approvedBy !== "0" && badge({ label: "Approved", tone: "good" }),
    undoneBy !== "0" && badge({ label: "Undone", tone: "warn" }),
  ];
}

/** @param {Api.Decision} decision */
function entry(decision) {
  const { id, time, pipeline, headline, migrations } = decision;
  const kind = kindOf(decision);
  const site = splitName(pipeline).site ? `@${splitName(pipeline).site}` : store.selection.isStamped && " · fleet-wide";
  const pauses = migrations.map(({ pauseSeconds }) => pauseSeconds).filter(isKnown);
  return h(
    "li",
    { key: id },
    h(
      "a",
      { class: `entry is-${kind}`, href: linkToDecision(id), "aria-current": store.opened?.id === id && "true" },
      h("span", { class: "symbol" }, icon(kind)),
      h("span", { class: "headline" }, prose(headline)),
      h(
        "span",
        { class: "meta" },
        h("time", { datetime: time }, moment(time)),
        h("span", { class: "owner" }, splitName(pipeline).pipeline, site && h("strong", {}, site)),
        pauses.length > 0 && h("span", { key: "pause" }, `paused ${duration(Math.max(...pauses))}`),
        decisionBadges(decision),
      ),
    ),
  );
}

/** @param {KeyboardEvent & {target: Element}} event */
function stepWithArrows(event) {
  const item = event.target.closest("li");
  const neighbour = { ArrowDown: item?.nextElementSibling, ArrowUp: item?.previousElementSibling }[event.key];
  if (!neighbour) return;
  event.preventDefault();
  neighbour.querySelector("a")?.focus();
}
