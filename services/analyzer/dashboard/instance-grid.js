// Every instance of a pipeline as a link, grouped by how it stands.

import { h } from "./dom.js";
import { duration, isKnown } from "./format.js";
import { linkTo } from "./route.js";
import { mostUrgentFirst } from "./standing.js";
import { store } from "./store.js";
import { cardHeader, dot, empty, prose } from "./widgets.js";

// A larger group has squares in the place of names.
const MOST_NAMED = 48;

/** @typedef {import("./standing.js").Part} Part */

let search = { pipeline: "", query: "" };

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
    [...Map.groupBy(found, ({ standing }) => standing.label).values()].map(group),
    found.length === 0 && h("p", { class: "muted" }, "No site has that in its name."),
  ];
}

/** @param {Part[]} instances All with the same standing. */
function group(instances) {
  const { label, tone } = instances[0].standing;
  const isNamed = instances.length <= MOST_NAMED;
  return h(
    "div",
    { key: label, class: `state-group ${tone}`, role: "group", "aria-label": label },
    h("h3", {}, dot(tone), label, " ", h("span", { class: "amount muted" }, String(instances.length))),
    h(
      "div",
      { class: isNamed ? "cells named" : "cells", onkeydown: stepWithArrows },
      instances.map((instance, index) =>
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
  );
}

/** @param {Part} instance */
function facts({ site, revision, standing, status }) {
  const p95 = status?.figures?.p95Seconds;
  const first = [site, revision ? `revision ${revision}` : "not deployed", isKnown(p95) && `p95 ${duration(p95)}`];
  return [first.filter(Boolean).join(" · "), standing.reason].filter(Boolean).join("\n");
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
