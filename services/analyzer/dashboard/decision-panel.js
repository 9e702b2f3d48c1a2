// One decision: why it was made, what it cost, whether it helped, and its trace.

import { h } from "./dom.js";
import { UNKNOWN, moment } from "./format.js";
import { TRIGGERS } from "./health.js";
import { overview } from "./overview.js";
import { linkTo, linkToDecision, linkToPart, splitName } from "./route.js";
import { store } from "./store.js";
import { decisionBadges } from "./timeline.js";
import { waterfall } from "./waterfall.js";
import { code, empty, icon, placeholder, prose } from "./widgets.js";

const LONGEST_UNFOLDED = 4;
const KEPT_WHEN_FOLDED = 2;
const MOST_NAMED = 8;

/** @type {["approves" | "approvedBy" | "undoes" | "undoneBy", string][]} */
const RELATIONS = [
  ["approves", "Carries out the advice in"],
  ["approvedBy", "Approved and carried out in"],
  ["undoes", "Takes back the move in"],
  ["undoneBy", "Taken back in"],
];

/** @type {import("./views.js").View} */
export function decisionView({ redraw }) {
  if (!store.opened) return undefined;
  const { id, feed } = store.opened;
  const decision = feed.value?.decision;
  const bar = h(
    "header",
    {},
    h(
      "p",
      {},
      h("strong", {}, `Decision ${id}`),
      decision &&
        h("span", { class: "muted" }, [moment(decision.time), TRIGGERS[decision.trigger]].filter(Boolean).join(" · ")),
    ),
    h("a", { class: "close", href: linkToDecision(""), "aria-label": "Close", title: "Close (Esc)" }, icon("close")),
  );
  if (feed.value) return [bar, article(feed.value, redraw)];
  return [bar, feed.error?.isNotFound ? empty("There is no such decision, or no longer.") : placeholder(feed, "")];
}

/**
 * @param {Api.DecisionDetail} detail
 * @param {() => void} redraw
 */
function article({ decision, explanation, spans }, redraw) {
  const passages = explanation?.passages ?? [{ title: "Why", sentences: [decision.reason] }];
  return h(
    "article",
    { key: decision.id },
    h("h2", {}, prose(explanation?.headline || decision.headline)),
    h("p", { class: "badges" }, decisionBadges(decision)),
    subject(decision),
    relations(decision),
    jointPlan(decision),
    passages.map(({ title, sentences }, index) => section(title, passage(sentences, index > 0))),
    explanation?.comparison.length ? comparison(explanation.comparison) : undefined,
    section(
      "Trace",
      spans.length > 0 ? waterfall(spans, redraw) : h("p", { class: "muted" }, "No spans are kept for this decision."),
    ),
    references(decision),
  );
}

/**
 * @param {string} title
 * @param {import("./dom.js").Content} content
 */
function section(title, content) {
  return h("section", { key: title, "aria-label": title }, h("h3", {}, title), content);
}

/**
 * A long list is folded, so that the passages after it stay in sight.
 * @param {string[]} sentences
 * @param {boolean} mayFold
 */
function passage(sentences, mayFold) {
  const lines = sentences.map((sentence) => h("p", {}, prose(sentence)));
  const folded = mayFold && lines.length > LONGEST_UNFOLDED ? lines.splice(KEPT_WHEN_FOLDED) : [];
  return h(
    "div",
    { class: "passage" },
    lines,
    folded.length > 0 && h("details", {}, h("summary", {}, `${folded.length} more`), folded),
  );
}

/**
 * The pipeline that it belongs to, which need not be the one beside the panel.
 * @param {Api.Decision} decision
 */
function subject(decision) {
  const { pipeline } = decision;
  if (store.selection.isPredecessors(decision)) {
    return h("p", { key: "subject", class: "subject" }, `About an earlier ${pipeline}, which was deleted.`);
  }
  const isFleetWide = overview.value?.pipelines.some(({ name, isStamped }) => isStamped && name === pipeline);
  const what = isFleetWide ? "fleet-wide part of" : splitName(pipeline).site ? "instance" : "pipeline";
  const link = h("a", { href: isFleetWide ? linkToPart(pipeline) : linkTo(pipeline) }, pipeline);
  return h("p", { key: "subject", class: "subject" }, `About the ${what} `, link);
}

/** @param {Api.Decision} decision */
function relations(decision) {
  return RELATIONS.filter(([field]) => decision[field] !== "0").map(([field, label]) =>
    h(
      "p",
      { key: field, class: "relation" },
      `${label} `,
      h("a", { href: linkToDecision(decision[field]) }, `decision ${decision[field]}`),
      ".",
    ),
  );
}

/** @param {Api.Decision} decision */
function jointPlan({ plannedWith }) {
  if (plannedWith.length === 0) return undefined;
  const named = plannedWith.slice(0, MOST_NAMED);
  return h(
    "p",
    { key: "plan", class: "relation" },
    "Planned together with ",
    named.map((name, index) => [index > 0 && ", ", h("a", { href: linkTo(name) }, name)]),
    plannedWith.length > named.length && ` and ${plannedWith.length - named.length} more`,
    ".",
  );
}

/** @param {Api.ComparisonRow[]} rows */
function comparison(rows) {
  return h(
    "table",
    { class: "comparison", "aria-label": "Before, predicted and measured" },
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        h("td"),
        ["Before", "Predicted", "Measured"].map((title) => h("th", { scope: "col" }, title)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map(({ name, before, predicted, measured }) =>
        h(
          "tr",
          { key: name },
          h("th", { scope: "row" }, prose(name)),
          [before, predicted, measured].map((cell) => h("td", { class: cell ? "" : "muted" }, cell || UNKNOWN)),
        ),
      ),
    ),
  );
}

/** @param {Api.Decision} decision */
function references(decision) {
  const { id, traceId, outcome, approvedBy } = decision;
  const isOpenAdvice = outcome === "OUTCOME_ADVISED" && approvedBy === "0" && !store.selection.isPredecessors(decision);
  /** @type {(label: string, text: string) => import("./dom.js").Content} */
  const row = (label, text) => h("div", { key: label }, h("dt", {}, label), h("dd", {}, code(text)));
  return h(
    "dl",
    { class: "references" },
    isOpenAdvice && row("To carry it out", `weir approve ${id}`),
    store.opened?.isReplayable.value && row("To decide it again", `weir replay ${id}`),
    traceId && row("Trace id", traceId),
  );
}
