// The map as lists that wrap, for a screen that has no room for the graph.

import { h } from "./dom.js";
import { tallyNodes } from "./health.js";
import { ALL_INSTANCES } from "./map-crossings.js";
import { streamLines } from "./map-streams.js";

/**
 * @param {import("./map-layout.js").Layout} layout
 * @param {Api.PipelineStatus | undefined} pipeline
 * @param {(node: Api.NodeStatus) => import("./dom.js").Content} caption
 * @param {(pipeline: Api.PipelineStatus, operator: string) => {classes: string, tag: string}} stateOf
 */
export function mapList(layout, pipeline, caption, stateOf) {
  /** @param {string} node */
  const operatorsOn = (node) =>
    pipeline?.deployment.pipeline.operators
      .filter(({ name }) => layout.nodeOf(name) === node)
      .map(({ name, kind, farLink }) => {
        const { classes, tag } = stateOf(pipeline, name);
        return h(
          farLink ? "a" : "p",
          {
            key: name,
            class: `${classes}${farLink ? " is-far" : ""}`,
            href: farLink,
            "data-operator": name,
            "data-node": node,
          },
          h("strong", { class: "name" }, name),
          " ",
          h("span", { class: "muted" }, kind),
          tag && [" ", h("span", { class: `badge ${TONES[tag] ?? "quiet"}` }, tag)],
        );
      });
  return h(
    "div",
    { class: "map-list" },
    layout.sites.map(({ name, lanes, others }) =>
      h(
        "section",
        { key: name, "data-site": name },
        h(
          "h3",
          {},
          h("span", { class: "site-name" }, name),
          lanes[0].node.name !== ALL_INSTANCES &&
            h("span", { class: "muted" }, " site", others.length > 0 && ` · also ${tallyNodes(others)}`),
        ),
        lanes.map(({ node }) =>
          h("div", { key: node.name, class: "host", "data-node": node.name }, caption(node), operatorsOn(node.name)),
        ),
      ),
    ),
    pipeline && h("ul", { "aria-label": "Streams" }, streamLines(pipeline, layout)),
  );
}

/** @type {Record<string, import("./widgets.js").Tone | undefined>} */
const TONES = { problem: "bad", rejects: "warn", moving: "move" };
