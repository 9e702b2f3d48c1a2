// Lays the map out as lanes: a node is a row, and an operator's column is its depth in the graph.
// So streams always run to the right, and a move is a straight slide from one lane to another.

import { entry } from "./api.js";
import { nodeHealth } from "./health.js";

export const CHIP_HEIGHT = 34;
const ROW_HEIGHT = 44;
const LANE = { padding: 6, gap: 4, leastHeight: 56, idleHeight: 38 };
const SITE = { header: 26, padding: 5, gap: 22 };
const COLUMN = { least: 98, most: 210, margin: 12, leastGap: 40, widestChip: 124 };
// In a fleet of more nodes than this, those without a part in the pipeline are only counted.
const MOST_NODES_IN_FULL = 6;

/** @typedef {{node: Api.NodeStatus, top: number, height: number, isIdle: boolean}} Lane */
/** @typedef {{name: string, top: number, height: number, lanes: Lane[], others: Api.NodeStatus[]}} Site */
/** @typedef {{operator: string, node: string}} Ghost Where an operator has been, or is about to be. */
/** @typedef {ReturnType<typeof layOut>} Layout */

/** @param {Api.NodeStatus} node */
export const siteOf = (node) => node.agent?.site ?? "";

/**
 * @param {Api.NodeStatus[]} nodes
 * @param {Api.Deployment | undefined} deployment
 * @param {Ghost[]} ghosts
 * @param {number} availableWidth
 */
export function layOut(nodes, deployment, ghosts, availableWidth) {
  const { operators = [], streams = [] } = deployment?.pipeline ?? {};
  const depths = depthsOf(operators, streams);
  /** @param {string} operator */
  const depthOf = (operator) => depths.get(operator) ?? 0;
  /** @param {string} operator */
  const nodeOf = (operator) => entry(deployment?.operators, operator)?.node ?? "";

  const cells = new Cells();
  for (const { name } of operators) cells.claim(nodeOf(name), depthOf(name), name);
  for (const { operator, node } of ghosts) cells.claim(node, depthOf(operator), operator);
  // A stream that skips columns takes a row in each, so that it passes behind no operator.
  /** @param {Api.Stream} stream */
  const skipped = ({ from, to }) =>
    Array.from({ length: Math.max(0, depthOf(to) - depthOf(from) - 1) }, (_, index) => depthOf(from) + 1 + index);
  for (const stream of streams) {
    for (const column of skipped(stream)) cells.claim(nodeOf(stream.from), column, `to ${stream.to}`);
  }

  const sourceNodes = new Set(operators.filter(({ name }) => depthOf(name) === 0).map(({ name }) => nodeOf(name)));
  const { sites, elsewhere, height } = stack(nodes, cells, sourceNodes);
  const lanes = new Map(sites.flatMap((site) => site.lanes.map((lane) => [lane.node.name, lane])));
  const columns = Math.max(0, ...depths.values()) + 1;
  const share = (availableWidth - 2 * COLUMN.margin + COLUMN.leastGap) / columns;
  const pitch = Math.floor(Math.min(COLUMN.most, Math.max(COLUMN.least, share)));
  const chipWidth = Math.min(COLUMN.widestChip, pitch - COLUMN.leastGap);

  /** @type {(node: string, column: number, occupant: string) => {x: number, y: number}} Its left edge, halfway down. */
  const position = (node, column, occupant) => {
    const { top = 0, height = 0 } = lanes.get(node) ?? {};
    const fromMiddle = cells.rowOf(node, column, occupant) - (cells.rowsIn(node) - 1) / 2;
    return { x: COLUMN.margin + column * pitch, y: top + height / 2 + fromMiddle * ROW_HEIGHT };
  };
  return {
    sites,
    elsewhere,
    height,
    width: Math.max(availableWidth, 2 * COLUMN.margin + (columns - 1) * pitch + chipWidth),
    chipWidth,
    nodeOf,
    /** @param {string} operator */
    siteOf: (operator) => sites.find((site) => site.lanes.some((lane) => lane.node.name === nodeOf(operator))),
    /** @type {(operator: string, node?: string) => {x: number, y: number}} */
    place: (operator, node = nodeOf(operator)) => position(node, depthOf(operator), operator),
    /** @param {Api.Stream} stream */
    waypoints: (stream) => skipped(stream).map((column) => position(nodeOf(stream.from), column, `to ${stream.to}`)),
  };
}

/** What stands in each column of each lane, from the top down. */
class Cells {
  /** @type {Map<string, string[][]>} */
  #lanes = new Map();

  /** @type {(node: string, column: number, occupant: string) => void} */
  claim(node, column, occupant) {
    const columns = this.#lanes.get(node) ?? [];
    this.#lanes.set(node, columns);
    columns[column] ??= [];
    if (!columns[column].includes(occupant)) columns[column].push(occupant);
  }

  /** @type {(node: string, column: number, occupant: string) => number} */
  rowOf(node, column, occupant) {
    return this.#lanes.get(node)?.[column]?.indexOf(occupant) ?? 0;
  }

  /** @param {string} node */
  rowsIn(node) {
    return (this.#lanes.get(node) ?? []).reduce((most, column) => Math.max(most, column.length), 0);
  }
}

/**
 * The length of the longest path to each operator.
 * @param {Api.Operator[]} operators
 * @param {Api.Stream[]} streams
 */
function depthsOf(operators, streams) {
  const inputs = Map.groupBy(streams, ({ to }) => to);
  /** @type {Map<string, number>} */
  const depths = new Map();
  /** @type {(operator: string) => number} */
  const visit = (operator) => {
    const depth =
      depths.get(operator) ?? Math.max(0, ...(inputs.get(operator) ?? []).map(({ from }) => visit(from) + 1));
    depths.set(operator, depth);
    return depth;
  };
  for (const { name } of operators) visit(name);
  return depths;
}

/**
 * Stacks the sites and their lanes. Sites with a source come first, an order that no move changes.
 * @param {Api.NodeStatus[]} nodes
 * @param {Cells} cells
 * @param {Set<string>} sourceNodes
 */
function stack(nodes, cells, sourceNodes) {
  const shown = nodesToShow(nodes, cells);
  /** @param {Api.NodeStatus[]} members */
  const rank = (members) => (members.some(({ name }) => sourceNodes.has(name)) ? 0 : 1);
  const groups = [...Map.groupBy(nodes, siteOf)].sort(
    ([nameA, a], [nameB, b]) => rank(a) - rank(b) || nameA.localeCompare(nameB),
  );
  /** @type {Site[]} */
  const sites = [];
  /** @type {Api.NodeStatus[]} */
  const elsewhere = [];
  let y = 0;
  for (const [name, members] of groups) {
    const others = members.filter((node) => !shown.has(node));
    if (others.length === members.length) {
      elsewhere.push(...members);
      continue;
    }
    const top = y;
    y += SITE.header;
    const lanes = members
      .filter((node) => shown.has(node))
      .map((node) => {
        const rows = cells.rowsIn(node.name);
        const height = rows ? Math.max(LANE.leastHeight, rows * ROW_HEIGHT + 2 * LANE.padding) : LANE.idleHeight;
        const lane = { node, top: y, height, isIdle: rows === 0 };
        y += height + LANE.gap;
        return lane;
      });
    y += SITE.padding - LANE.gap;
    sites.push({ name, top, height: y - top, lanes, others });
    y += SITE.gap;
  }
  return { sites, elsewhere, height: Math.max(0, y - SITE.gap) };
}

/**
 * @param {Api.NodeStatus[]} nodes
 * @param {Cells} cells
 */
function nodesToShow(nodes, cells) {
  if (nodes.length <= MOST_NODES_IN_FULL) return new Set(nodes);
  const involved = nodes.filter(({ name }) => cells.rowsIn(name) > 0);
  if (involved.length > 0) return new Set(involved);
  /** @param {Api.NodeStatus} node */
  const isReady = (node) => Number(nodeHealth(node).tone === "good");
  return new Set([...nodes].sort((a, b) => isReady(a) - isReady(b)).slice(0, MOST_NODES_IN_FULL));
}

/**
 * The middles of the gaps that a stream crosses on its way from one site to another, in that order.
 * @param {Site[]} sites
 * @param {Site} from
 * @param {Site} to
 */
export function bordersBetween(sites, from, to) {
  const [start, end] = [sites.indexOf(from), sites.indexOf(to)];
  const crossed = sites.slice(Math.min(start, end) + 1, Math.max(start, end) + 1);
  const borders = crossed.map(({ top }) => top - SITE.gap / 2);
  return start < end ? borders : borders.reverse();
}
