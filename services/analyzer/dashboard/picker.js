// Chooses a pipeline from a list that can be searched, with those in trouble first.
// Instances are folded under their pipeline until a search asks for them.

import { h } from "./dom.js";
import { duration, plural } from "./format.js";
import { overview } from "./overview.js";
import { addressOf, splitName } from "./route.js";
import { mostUrgentFirst } from "./standing.js";
import { store } from "./store.js";
import { badge, icon } from "./widgets.js";

const MOST_LISTED = 100;

/** @type {{query: string, active: string, order: string[]} | undefined} Set while the list is open. */
let search;

/** @typedef {{name: string, parent?: string, note: string, standing: import("./widgets.js").Verdict}} Choice */

/** @returns {Choice[]} Each pipeline, followed by its instances. */
function allChoices() {
  /** @param {import("./standing.js").Part | undefined} part */
  const p95Of = (part) => duration(part?.status?.figures?.p95Seconds);
  return (overview.value?.pipelines ?? []).flatMap(({ name, isStamped, parts, instances, standing }) => [
    { name, note: isStamped ? plural(instances.length, "instance") : p95Of(parts[0]), standing },
    ...mostUrgentFirst(instances).map((own) => ({
      name: own.name,
      parent: name,
      note: p95Of(own),
      standing: own.standing,
    })),
  ]);
}

/**
 * An instance is found by its site, or by its whole name once the query has an `@`.
 * @param {Choice | undefined} choice
 * @param {string} query
 */
function isFound(choice, query) {
  if (!choice) return false;
  const name = choice.name.toLowerCase();
  if (!choice.parent || query.includes("@")) return name.includes(query);
  return query !== "" && splitName(name).site.includes(query);
}

/** @type {import("./views.js").View} */
export function pickerView({ element, redraw }) {
  const open = () => {
    // The order is fixed while the list is open, so that rows do not shift under the pointer.
    search = { query: "", active: "", order: allChoices().map(({ name }) => name) };
    redraw();
    requestAnimationFrame(() => element.querySelector("input")?.focus());
  };
  const close = () => {
    search = undefined;
    redraw();
  };
  /** @param {string} [name] */
  const finish = (name) => {
    if (name) location.hash = addressOf({ pipeline: name, period: store.savings?.period });
    element.querySelector("button")?.focus();
    close();
  };
  /** @param {FocusEvent} event */
  const closeOnLeaving = ({ relatedTarget }) => {
    if (!(relatedTarget instanceof Node && element.contains(relatedTarget))) close();
  };

  const button = h(
    "button",
    {
      class: "picker-button",
      "aria-haspopup": "listbox",
      "aria-expanded": String(search !== undefined),
      disabled: !overview.value?.pipelines.length,
      onmousedown: keepFocus,
      onclick: () => (search ? finish() : open()),
    },
    h("span", { class: "muted" }, "Pipeline"),
    h("strong", {}, store.selection.name || (store.savings ? "all" : "none")),
    icon("chevron"),
  );
  return h("div", { onfocusout: closeOnLeaving }, button, search && popover(search, finish, redraw));
}

/**
 * @param {NonNullable<typeof search>} state
 * @param {(name?: string) => void} finish
 * @param {() => void} redraw
 */
function popover(state, finish, redraw) {
  const choices = new Map(allChoices().map((choice) => [choice.name, choice]));
  const matches = () => state.order.filter((name) => isFound(choices.get(name), state.query));
  /** @param {string[]} names */
  const activeIndex = (names) => Math.max(0, names.indexOf(state.active));

  /** @param {KeyboardEvent} event */
  const onkeydown = (event) => {
    const names = matches().slice(0, MOST_LISTED);
    if (event.key === "Enter") finish(names[activeIndex(names)]);
    else if (event.key === "Escape") finish();
    else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      const index = (activeIndex(names) + (event.key === "ArrowDown" ? 1 : names.length - 1)) % names.length;
      state.active = names[index];
      document.getElementById(`pipeline-${index}`)?.scrollIntoView({ block: "nearest" });
      redraw();
    } else return;
    event.preventDefault();
  };
  /** @param {{target: HTMLInputElement}} event */
  const oninput = ({ target }) => {
    state.query = target.value.trim().toLowerCase();
    state.active = "";
    redraw();
  };

  const found = matches();
  const listed = found.slice(0, MOST_LISTED);
  const active = activeIndex(listed);
  return h(
    "div",
    { class: "popover" },
    h("input", {
      role: "combobox",
      placeholder: "Find a pipeline",
      autocomplete: "off",
      spellcheck: "false",
      "aria-label": "Find a pipeline",
      "aria-expanded": "true",
      "aria-controls": "pipeline-list",
      "aria-activedescendant": listed.length > 0 && `pipeline-${active}`,
      oninput,
      onkeydown,
    }),
    h(
      "ul",
      { id: "pipeline-list", role: "listbox", "aria-label": "Pipelines", tabindex: -1, onmousedown: keepFocus },
      listed.map((name, index) => {
        const { parent = "", note, standing } = /** @type {Choice} */ (choices.get(name));
        const isActive = String(index === active);
        return h(
          "li",
          {
            key: name,
            id: `pipeline-${index}`,
            role: "option",
            "aria-selected": isActive,
            onclick: () => finish(name),
          },
          h("span", { class: "name" }, parent && h("span", { class: "muted" }, parent), name.slice(parent.length)),
          h("span", { class: "muted" }, note),
          badge(standing),
        );
      }),
    ),
    !state.query && choices.size > found.length && h("p", {}, "Type a site's name to find its instances."),
    found.length === 0 && h("p", {}, "No pipeline or site has that in its name."),
    found.length > listed.length && h("p", {}, `${found.length - listed.length} more. Type to narrow the list.`),
  );
}

/** @param {MouseEvent} event */
function keepFocus(event) {
  event.preventDefault();
}
