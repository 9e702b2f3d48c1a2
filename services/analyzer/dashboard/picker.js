// Chooses a pipeline from a list that can be searched, with those in trouble first.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { pipelineHealth, troubledFirst } from "./health.js";
import { linkTo } from "./route.js";
import { store } from "./store.js";
import { badge, icon } from "./widgets.js";

const MOST_LISTED = 100;

/** @type {{query: string, active: string, order: string[]} | undefined} Set while the list is open. */
let search;

/** @param {Api.PipelineStatus} pipeline */
const nameOf = (pipeline) => pipeline.deployment.pipeline.name;

/** @type {import("./views.js").View} */
export function pickerView({ element, redraw }) {
  const pipelines = new Map(store.pipelines.value?.map((pipeline) => [nameOf(pipeline), pipeline]));

  const open = () => {
    // The order is fixed while the list is open, so that rows do not shift under the pointer.
    search = { query: "", active: "", order: troubledFirst([...pipelines.values()]).map(nameOf) };
    redraw();
    requestAnimationFrame(() => element.querySelector("input")?.focus());
  };
  const close = () => {
    search = undefined;
    redraw();
  };
  /** @param {string} [name] */
  const finish = (name) => {
    if (name) location.hash = linkTo(name);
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
      disabled: pipelines.size === 0,
      onmousedown: keepFocus,
      onclick: () => (search ? finish() : open()),
    },
    h("span", { class: "muted" }, "Pipeline"),
    h("strong", {}, store.selection.name || "none"),
    icon("chevron"),
  );
  return h("div", { onfocusout: closeOnLeaving }, button, search && popover(search, pipelines, finish, redraw));
}

/**
 * @param {NonNullable<typeof search>} state
 * @param {Map<string, Api.PipelineStatus>} pipelines
 * @param {(name?: string) => void} finish
 * @param {() => void} redraw
 */
function popover(state, pipelines, finish, redraw) {
  const matches = () => state.order.filter((name) => pipelines.has(name) && name.toLowerCase().includes(state.query));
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
        const pipeline = /** @type {Api.PipelineStatus} */ (pipelines.get(name));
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
          h("span", { class: "name" }, name),
          h("span", { class: "muted" }, duration(pipeline.figures?.p95Seconds)),
          badge(pipelineHealth(pipeline)),
        );
      }),
    ),
    found.length === 0 && h("p", {}, "No pipeline has that in its name."),
    found.length > listed.length && h("p", {}, `${found.length - listed.length} more. Type to narrow the list.`),
  );
}

/** @param {MouseEvent} event */
function keepFocus(event) {
  event.preventDefault();
}
