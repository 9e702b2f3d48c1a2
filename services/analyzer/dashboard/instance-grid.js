// Every instance of a pipeline as a link, grouped by how it stands.

import { withAddresses } from "./commands.js";
import { h } from "./dom.js";
import { duration, isKnown } from "./format.js";
import { linkTo } from "./route.js";
import { mostUrgentFirst } from "./standing.js";
import { store } from "./store.js";
import { isTouch } from "./touch.js";
import { cardHeader, dot, empty, prose } from "./widgets.js";

// A larger group has squares in the place of names.
const MOST_NAMED = 48;
// A finger can neither hit a square nor hover for its name, so there a larger group is folded instead.
const KEPT_WHEN_FOLDED = 12;

/** @typedef {import("./standing.js").Part} Part */

let search = { pipeline: "", query: "" };
/** @type {Set<string>} The labels of the large groups that are shown whole. */
const unfolded = new Set();

/** @type {import("./views.js").View} */
export function instancesView({ redraw }) {
  const { stamped } = store.selection;
  if (search.pipeline !== stamped?.name) search = { pipeline: stamped?.name ?? "", query: "" };
  if (!stamped) return undefined;
  if (stamped.instances.length === 0) {
    return [cardHeader("Instances"), empty(prose("No site has the labels that its `for_each` asks for."))];
  }

  /** @param {{target: HTMLInputElement}} event */
  const oninput = ({ target }) => {
    search.query = target.value.trim().toLowerCase();
    redraw();
  };
  const label = "Find a site";
  const field = h("input", { key: stamped.name, type: "search", placeholder: label, "aria-label": label, oninput });
  const found = mostUrgentFirst(stamped.instances.filter(({ site }) => site.toLowerCase().includes(search.query)));
  return [
    cardHeader("Instances", "by state", field),
    [...Map.groupBy(found, ({ standing }) => standing.label).values()].map((instances) => group(instances, redraw)),
    found.length === 0 && h("p", { class: "muted" }, "No site has that in its name."),
  ];
}

/**
 * @param {Part[]} instances All with the same standing.
 * @param {() => void} redraw
 */
function group(instances, redraw) {
  const { label, tone } = instances[0].standing;
  const isNamed = instances.length <= MOST_NAMED || isTouch();
  const mayFold = isNamed && instances.length > MOST_NAMED;
  const shown = mayFold && !unfolded.has(label) ? instances.slice(0, KEPT_WHEN_FOLDED) : instances;
  const toggle = () => {
    if (!unfolded.delete(label)) unfolded.add(label);
    redraw();
  };
  return h(
    "div",
    { key: label, class: `state-group ${tone}`, role: "group", "aria-label": label },
    h("h3", {}, dot(tone), label, " ", h("span", { class: "amount muted" }, String(instances.length))),
    h(
      "div",
      { class: isNamed ? "cells named" : "cells", onkeydown: stepWithArrows },
      shown.map((instance, index) =>
        h(
          "a",
          {
            key: instance.name,
            class: "cell",
            href: linkTo(instance.name),
            title: facts(instance),
            "aria-label": instance.site,
            // A group is one stop for Tab, or there would be hundreds.
            tabindex: index === 0 ? 0 : -1,
          },
          isNamed && instance.site,
        ),
      ),
    ),
    mayFold &&
      h(
        "button",
        { class: "link", onclick: toggle },
        unfolded.has(label) ? "Show fewer" : `Show all ${instances.length}`,
      ),
  );
}

/** @param {Part} instance */
function facts({ site, revision, standing, status }) {
  const p95 = status?.figures?.p95Seconds;
  const first = [site, revision ? `revision ${revision}` : "not deployed", isKnown(p95) && `p95 ${duration(p95)}`];
  return [first.filter(Boolean).join(" · "), withAddresses(standing.reason)].filter(Boolean).join("\n");
}

/** @param {KeyboardEvent & {target: Element}} event */
function stepWithArrows(event) {
  const { nextElementSibling: next, previousElementSibling: previous, parentElement: cells } = event.target;
  const [first, last] = [cells?.firstElementChild, cells?.lastElementChild];
  const cell = { ArrowRight: next, ArrowLeft: previous, Home: first, End: last }[event.key];
  if (!(cell instanceof HTMLElement) || event.altKey || event.metaKey) return;
  event.preventDefault();
  cell.focus();
}
