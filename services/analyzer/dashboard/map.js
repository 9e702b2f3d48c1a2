// Sites and their nodes, with the selected pipeline's operators on them.

import { entry } from "./api.js";
import { withAddresses } from "./commands.js";
import { h } from "./dom.js";
import {
  bytes,
  count,
  enumName,
  labelList,
  memory,
  millicores,
  moment,
  plural,
  rate,
  shorten,
  useOfLimit,
} from "./format.js";
import { isAway, nodeHealth, tallyNodes } from "./health.js";
import { ALL_INSTANCES, allInstancesLane, withFarEnds } from "./map-crossings.js";
import { CHIP_HEIGHT, layOut, siteOf } from "./map-layout.js";
import { mapList } from "./map-list.js";
import { Motion } from "./map-motion.js";
import { drawStreams } from "./map-streams.js";
import { overview } from "./overview.js";
import { linkToDecision, splitName } from "./route.js";
import { rejectionText } from "./standing.js";
import { store } from "./store.js";
import { cardHeader, cssPercent, dot, icon, placeholder, prose } from "./widgets.js";

/** @typedef {import("./map-layout.js").Layout} Layout */
/** @typedef {{x: number, y: number}} Position */

const GUTTER = 116;
const NARROWEST_GRAPH = 480;
const NAME_CHARACTER_WIDTH = 7;
const NOTE_CHARACTER_WIDTH = 4.9;
const MOST_NAMED = 8;

const motion = new Motion();

/** @type {import("./views.js").View} */
export function mapView({ width, redraw }) {
  const { name, status, isStamped, isFleetWide, pipeline: own } = store.selection;
  if (isStamped && !isFleetWide) return undefined;
  const pipeline = own && withFarEnds(own);
  const header = cardHeader("Placement", pipeline ? "operators on their nodes" : "sites and nodes", lastMove());
  motion.observe(pipeline?.deployment);
  if (!status.value) return [header, placeholder(status, "")];

  const arrivals = Object.entries(pipeline?.deployment.operators ?? {}).flatMap(([operator, { node, move }]) =>
    move && move.to !== node ? [{ operator, node: move.to }] : [],
  );
  const ghosts = [...arrivals, ...motion.trails];
  const nodes = nodesInSight(pipeline?.deployment, ghosts);
  if (nodes.length === 0) {
    const { site } = splitName(name);
    return [header, placeholder(overview, site ? `No node has joined at ${site} yet.` : "No agent has connected yet.")];
  }
  const layout = layOut(nodes, pipeline?.deployment, ghosts, width - GUTTER);
  if (width < NARROWEST_GRAPH) {
    return [
      header,
      mapList(layout, pipeline, (node) => nodeCaption(node, pipeline, false), operatorState),
      omitted(layout),
    ];
  }
  const drawing = pipeline && graph(pipeline, layout, arrivals);
  if (motion.isSliding) redraw();
  return [
    header,
    h(
      "div",
      { class: "map", style: { height: `${layout.height}px`, "--gutter": `${GUTTER}px` } },
      layout.sites.map((site) => siteBox(site, pipeline)),
      drawing && h("div", { class: "graph" }, drawing),
    ),
    layout.width > width - GUTTER &&
      h("p", { key: "hint", class: "omitted" }, "The graph goes on to the right. Scroll it sideways."),
    omitted(layout),
  ];
}

/**
 * The whole fleet or, for a part of a pipeline with `for_each`, only what is near it.
 * @param {Api.Deployment | undefined} deployment
 * @param {import("./map-layout.js").Ghost[]} ghosts
 */
function nodesInSight(deployment, ghosts) {
  const { status, nodes, part, isFleetWide } = store.selection;
  const all = [...nodes.values()];
  const used = new Set([...Object.values(deployment?.operators ?? {}), ...ghosts].map(({ node }) => node));
  if (part?.site) return all.filter((node) => used.has(node.name) || status.value?.nearby?.includes(node));
  if (!isFleetWide || !deployment) return all;
  const sites = new Set(all.filter(({ name }) => used.has(name)).map(siteOf));
  const senders = status.value?.rollout?.instances.filter(({ site, revision }) => site && revision !== "0") ?? [];
  const near = all.filter((node) => sites.has(siteOf(node)));
  return used.has(ALL_INSTANCES) ? [allInstancesLane(senders.length), ...near] : near;
}

function lastMove() {
  const [move] = store.selection.ownMoves;
  if (!move) return undefined;
  return h(
    "a",
    { class: "last-move", href: linkToDecision(move.id) },
    icon("move"),
    h("span", { class: "what" }, `${moment(move.time)} `, prose(move.headline)),
    h("strong", {}, "Why?"),
  );
}

/**
 * @param {import("./map-layout.js").Site} site
 * @param {Api.PipelineStatus | undefined} pipeline
 */
function siteBox({ name, top, height, lanes, others }, pipeline) {
  const isReal = lanes[0].node.name !== ALL_INSTANCES;
  return h(
    "div",
    { key: name, class: "site", "data-site": name, style: { top: `${top}px`, height: `${height}px` } },
    h(
      "h3",
      {},
      h("span", { class: "site-name" }, name),
      isReal && h("span", { class: "muted" }, "site", others.length > 0 && ` · also ${tallyNodes(others)}`),
    ),
    lanes.map((lane) => laneBox(lane, top, pipeline)),
  );
}

/**
 * @param {import("./map-layout.js").Lane} lane
 * @param {number} siteTop
 * @param {Api.PipelineStatus | undefined} pipeline
 */
function laneBox({ node, top, height, isIdle }, siteTop, pipeline) {
  const style = { top: `${top - siteTop}px`, height: `${height}px` };
  const caption = nodeCaption(node, pipeline, isIdle);
  if (node.name === ALL_INSTANCES) return h("div", { key: node.name, class: "lane is-many", style }, caption);
  const { tone } = nodeHealth(node);
  const props = { key: node.name, class: `lane ${tone === "good" ? "" : `is-${tone}`}`, "data-node": node.name, style };
  return h("div", props, caption);
}

/**
 * @param {Api.NodeStatus} node
 * @param {Api.PipelineStatus | undefined} pipeline
 * @param {boolean} isIdle
 */
function nodeCaption(node, pipeline, isIdle) {
  if (node.name === ALL_INSTANCES) {
    return h("div", { class: "node" }, h("p", { class: "node-name" }, h("strong", {}, "instances")));
  }
  const { label, tone } = nodeHealth(node);
  const capacity = node.capacity?.millicores ?? node.agent?.capacityMillicores;
  const worker = pipeline?.metrics?.workers.find((worker) => worker.node === node.name);
  const facts = [
    `${node.name}: ${label}, ${millicores(capacity)} of CPU`,
    node.capacity && `${memory(Number(node.capacity.memoryBytes))} of memory`,
    labelList(node.labels),
    worker && `this pipeline uses ${useOfLimit(worker.usedMillicores, worker.limitMillicores)}`,
  ];
  return h(
    "div",
    { class: "node", title: facts.filter(Boolean).join("; ") },
    h("p", { class: "node-name" }, dot(tone), h("strong", {}, node.name)),
    h(
      "p",
      { class: "muted" },
      label,
      capacity !== undefined && !isAway(node) && ` · ${plural(capacity / 1000, "core")}`,
    ),
    !isIdle && worker && capacity ? meter(worker, capacity) : undefined,
  );
}

/**
 * @param {Api.WorkerMetrics} worker
 * @param {number} capacity
 */
function meter({ usedMillicores, limitMillicores }, capacity) {
  return h(
    "p",
    {
      class: "meter",
      role: "img",
      "aria-label": `using ${useOfLimit(usedMillicores, limitMillicores)}`,
    },
    h("span", { class: "limit", style: { width: cssPercent(limitMillicores / capacity) } }),
    h("span", { class: "used", style: { width: cssPercent(usedMillicores / capacity) } }),
  );
}

/**
 * @param {Api.PipelineStatus} pipeline
 * @param {Layout} layout
 * @param {import("./map-layout.js").Ghost[]} arrivals
 */
function graph(pipeline, layout, arrivals) {
  /** @param {string} operator */
  const drawnAt = (operator) => {
    const { x, y } = layout.place(operator);
    return { x, y: motion.heightOf(operator, y) };
  };
  /** @type {(key: string, kind: "trail" | "arrival", where: import("./map-layout.js").Ghost) => import("./dom.js").Content} */
  const ghostOf = (key, kind, { operator, node }) =>
    ghost(key, kind, operator, layout.place(operator, node), drawnAt(operator), layout.chipWidth);
  const { lines, labels } = drawStreams(pipeline, layout, drawnAt);
  return h(
    "svg",
    { width: layout.width, height: layout.height, role: "group", "aria-label": "Operators and streams" },
    h("g", { class: "streams" }, lines),
    h(
      "g",
      { class: "ghosts" },
      motion.trails.map((trail) => ghostOf(`${trail.operator} ${trail.since}`, "trail", trail)),
      arrivals.map((arrival) => ghostOf(arrival.operator, "arrival", arrival)),
    ),
    h("g", { class: "labels" }, labels),
    h(
      "g",
      { class: "operators" },
      pipeline.deployment.pipeline.operators.map((operator) =>
        chip(pipeline, operator, drawnAt(operator.name), layout),
      ),
    ),
  );
}

/**
 * An outline where an operator was or will be, with an arrow in the direction of its move.
 * @param {string} key
 * @param {"trail" | "arrival"} kind
 * @param {string} operator
 * @param {Position} outline
 * @param {Position} actual
 * @param {number} width
 */
function ghost(key, kind, operator, outline, actual, width) {
  const [from, to] = kind === "trail" ? [outline.y, actual.y] : [actual.y, outline.y];
  const direction = Math.sign(to - from);
  const x = outline.x + width / 2;
  const [start, end] = [from + (direction * CHIP_HEIGHT) / 2, to - direction * (CHIP_HEIGHT / 2 + 2)];
  return h(
    "g",
    { key, class: `ghost ${kind}`, "data-operator": operator },
    h("rect", { x: outline.x, y: outline.y - CHIP_HEIGHT / 2, width, height: CHIP_HEIGHT, rx: 7 }),
    h("text", { x, y: outline.y + 4 }, kind === "trail" ? "was here" : "arriving"),
    Math.abs(to - from) > CHIP_HEIGHT + 6 && [
      h("path", { class: "route", d: `M${x} ${start}V${end}` }),
      h("path", { class: "head", d: `M${x} ${end}l-4.5 ${-7 * direction}h9z` }),
    ],
  );
}

/**
 * @param {Api.PipelineStatus} pipeline
 * @param {string} name
 */
function operatorState({ deployment, workers, rejections }, name) {
  const { node = "", held, move } = entry(deployment.operators, name) ?? {};
  const error = entry(entry(workers, node)?.operators, name)?.error;
  const hasMoved = move !== undefined || motion.trails.some(({ operator }) => operator === name);
  const rejecting = rejections?.operator === name && rejectionText(rejections, deployment.pipeline.name);
  const hasProblem = error || (rejecting && rejections.severe);
  const tag = error ? "problem" : rejecting ? "rejects" : move ? "moving" : held ? "held" : "";
  const classes = ["operator", hasMoved && "has-moved", hasProblem && "has-problem"].filter(Boolean).join(" ");
  return { held, move, error, rejecting, tag, classes };
}

/**
 * @param {Api.PipelineStatus} pipeline
 * @param {Api.Operator} operator
 * @param {Position} position
 * @param {Layout} layout
 */
function chip(pipeline, { name, kind, pin, farLink }, { x, y }, { chipWidth: width, nodeOf }) {
  const node = nodeOf(name);
  const { held, move, error, rejecting, tag, classes } = operatorState(pipeline, name);
  const measured = pipeline.metrics?.operators.find((operator) => operator.name === name);
  const rejected = Number(measured?.levels?.totals?.rejected ?? 0);
  const facts = [
    node === ALL_INSTANCES ? `${name}, ${kind}` : `${name}${kind && ` (${kind})`} on ${node}`,
    pin && "pinned to this node",
    held && `held here by a user, until \`weir release ${pipeline.deployment.pipeline.name}/${name}\``,
    move && `moving from ${move.from} to ${move.to}: ${enumName(move.phase, "MOVE_PHASE_")}`,
    measured && `handles ${rate(measured.processedPerSecond)}`,
    measured?.levels &&
      `backlog ${count(Number(measured.levels.backlogEvents))}, state ${bytes(Number(measured.levels.stateBytes))}`,
    rejected > 0 && `${plural(rejected, "record")} rejected over its life`,
    rejecting,
    error,
  ].filter(Boolean);
  const tagWidth = tag.length * NOTE_CHARACTER_WIDTH + 12;
  return h(
    farLink ? "a" : "g",
    {
      key: name,
      class: farLink ? `${classes} is-far` : classes,
      role: !farLink && "img",
      href: farLink,
      transform: `translate(${x} ${y - CHIP_HEIGHT / 2})`,
      "data-operator": name,
      "data-node": node,
    },
    h("title", {}, withAddresses(facts.join("\n"))),
    h("rect", { width, height: CHIP_HEIGHT, rx: 7 }),
    h("text", { class: "name", x: width / 2, y: 15 }, shorten(name, Math.floor((width - 6) / NAME_CHARACTER_WIDTH))),
    h("text", { class: "kind", x: width / 2, y: 27 }, shorten(kind, Math.floor((width - 6) / NOTE_CHARACTER_WIDTH))),
    tag &&
      h(
        "g",
        { class: `tag ${tag}`, transform: `translate(${width - tagWidth + 4} -8)` },
        h("rect", { width: tagWidth, height: 13, rx: 6.5 }),
        h("text", { x: tagWidth / 2, y: 9.5 }, tag),
      ),
  );
}

/**
 * Sums up the nodes that are not drawn, and names those of them that are not ready.
 * @param {Layout} layout
 */
function omitted({ sites, elsewhere }) {
  const unwell = [...sites.flatMap(({ others }) => others), ...elsewhere].filter(
    (node) => nodeHealth(node).tone !== "good",
  );
  if (elsewhere.length + unwell.length === 0) return undefined;
  const otherSites = plural(new Set(elsewhere.map(siteOf)).size, "other site");
  return h(
    "p",
    { class: "omitted" },
    elsewhere.length > 0 &&
      h("span", { key: "" }, `${plural(elsewhere.length, "node")} in ${otherSites}: ${tallyNodes(elsewhere)}`),
    unwell.slice(0, MOST_NAMED).map((node) => {
      const { tone, label } = nodeHealth(node);
      return h("span", { key: node.name, class: `badge ${tone}` }, `${node.name} ${label}`);
    }),
    unwell.length > MOST_NAMED && `and ${unwell.length - MOST_NAMED} more that are not ready`,
  );
}
