// The parts of a pipeline that need a look, the most urgent first, each with its reason.

import { h } from "./dom.js";
import { linkToPart } from "./route.js";
import { mostUrgentFirst, needsAttention } from "./standing.js";
import { store } from "./store.js";
import { badge, cardHeader, prose } from "./widgets.js";

const MOST_UNFOLDED = 8;
// In a long list, so that an outage at many sites does not hide the one that is late.
const MOST_OF_A_STATE = 3;

/** The pipeline whose list is shown whole. */
let unfolded = "";

/** @type {import("./views.js").View} */
export function attentionView({ redraw }) {
  const { stamped } = store.selection;
  const troubled = mostUrgentFirst(stamped?.parts.filter(needsAttention) ?? []);
  if (!stamped || troubled.length === 0) return undefined;

  const groups = [...Map.groupBy(troubled, ({ standing }) => standing.label)];
  const most = Math.max(MOST_OF_A_STATE, Math.floor(MOST_UNFOLDED / groups.length));
  const few = troubled.length <= MOST_UNFOLDED ? troubled : groups.flatMap(([, parts]) => parts.slice(0, most));
  const isUnfolded = unfolded === stamped.name;
  const toggle = () => {
    unfolded = isUnfolded ? "" : stamped.name;
    redraw();
  };
  return [
    cardHeader("Needs attention", groups.map(([label, parts]) => `${parts.length} ${label.toLowerCase()}`).join(", ")),
    h("ul", { class: "troubles" }, (isUnfolded ? troubled : few).map(row)),
    few.length < troubled.length &&
      h("button", { class: "link", onclick: toggle }, isUnfolded ? "Show fewer" : `Show all ${troubled.length}`),
  ];
}

/** @param {import("./standing.js").Part} part */
function row({ name, site, standing, revision }) {
  return h(
    "li",
    { key: name },
    h("a", { href: linkToPart(name) }, site || "fleet-wide part"),
    h("span", { key: "state" }, badge(standing)),
    h("span", { class: "reason" }, prose(standing.reason)),
    h("span", { class: "amount muted" }, revision ? `revision ${revision}` : "not deployed"),
  );
}
