// The map's arrows, with their rates.

import { entry } from "./api.js";
import { h } from "./dom.js";
import { byteRate, isKnown, rate, shorten } from "./format.js";
import { bordersBetween } from "./map-layout.js";
import { badge } from "./widgets.js";

/** @typedef {{x: number, y: number}} Position */

const ARROW_LENGTH = 6;
const PILL = { height: 16, padding: 12, characterWidth: 5.6, gap: 4 };

/**
 * @param {Api.PipelineStatus} pipeline
 * @param {import("./map-layout.js").Layout} layout
 * @param {(operator: string) => Position} drawnAt
 */
export function drawStreams({ deployment, metrics }, layout, drawnAt) {
  const { streams } = deployment.pipeline;
  const measured = new Map(metrics?.operators.map((operator) => [operator.name, operator]));
  const inputs = Map.groupBy(streams, ({ to }) => to);
  const pills = new Pills(layout.width);

  const drawn = streams.map((stream) => {
    const { from, to } = stream;
    const events = eventsPerSecond(stream, measured, inputs.get(to)?.length === 1);
    const size = measured.get(from)?.outputSizeBytes;
    const traffic = isKnown(events) && isKnown(size) ? ` · ${byteRate(events * size)}` : "";
    const [fromSite, toSite] = [layout.siteOf(from), layout.siteOf(to)];
    const isWan = fromSite !== undefined && toSite !== undefined && fromSite !== toSite;
    const isUnusedDeadLetters = isDeadLetters(stream) && !events;

    const stops = [drawnAt(from), ...layout.waypoints(stream)];
    const exit = { x: stops[stops.length - 1].x + layout.chipWidth, y: stops[stops.length - 1].y };
    const end = { x: drawnAt(to).x - ARROW_LENGTH, y: drawnAt(to).y };
    const line = h(
      "g",
      {
        key: `${from} ${to}`,
        class: ["stream", isWan && "wan", isUnusedDeadLetters && "unused"].filter(Boolean).join(" "),
        "data-from": from,
        "data-to": to,
      },
      h("title", {}, `${from} → ${to}${isDeadLetters(stream) ? " (dead letters)" : ""}: ${rate(events)}${traffic}`),
      h("path", { class: "wire", d: wire(stops, end, layout.chipWidth) }),
      h("path", { class: "head", d: `M${end.x} ${end.y - 3.5}l${ARROW_LENGTH} 3.5l${-ARROW_LENGTH} 3.5z` }),
    );
    const middle = { x: (exit.x + end.x + ARROW_LENGTH) / 2, y: (exit.y + end.y) / 2 };
    if (isUnusedDeadLetters) return { line };
    if (isWan) {
      const figures = isKnown(events) ? ` · ${rate(events)}${traffic}` : "";
      const crossings = bordersBetween(layout.sites, fromSite, toSite).map((y) => ({ x: middle.x, y }));
      // Streams that fan in part near their senders, and those that fan out near their receivers.
      if (inputs.get(to)?.length === 1) crossings.reverse();
      const label =
        pills.atFirstFree(crossings, `WAN${figures}`) ??
        pills.near(crossings[0], `WAN · ${shorten(from, 12)} → ${shorten(to, 12)}${figures}`);
      return { line, label };
    }
    const y = Math.abs(exit.y - end.y) < PILL.height ? middle.y - 6 : middle.y + 3;
    return { line, label: isKnown(events) && h("text", { class: "rate", x: middle.x, y }, rate(events)) };
  });
  return { lines: drawn.map(({ line }) => line), labels: drawn.map(({ label }) => label) };
}

/**
 * The same streams in words, one to an item.
 * @param {Api.PipelineStatus} pipeline
 * @param {import("./map-layout.js").Layout} layout
 */
export function streamLines({ deployment, metrics }, layout) {
  const { streams } = deployment.pipeline;
  const measured = new Map(metrics?.operators.map((operator) => [operator.name, operator]));
  const inputs = Map.groupBy(streams, ({ to }) => to);
  return streams.map((stream) => {
    const { from, to } = stream;
    const [fromSite, toSite] = [layout.siteOf(from), layout.siteOf(to)];
    return h(
      "li",
      { key: `${from} ${to}` },
      h("span", { class: "ends" }, `${from} → ${to}${isDeadLetters(stream) ? " (dead letters)" : ""}`),
      fromSite && toSite && fromSite !== toSite && badge({ label: "WAN", tone: "quiet" }),
      h("span", { class: "amount muted" }, rate(eventsPerSecond(stream, measured, inputs.get(to)?.length === 1))),
    );
  });
}

/** @param {Api.Stream} stream */
function isDeadLetters({ outputs }) {
  return outputs.length === 1 && outputs[0] === "rejected";
}

/**
 * @param {Api.Stream} stream
 * @param {Map<string, Api.OperatorMetrics>} measured
 * @param {boolean} isOnlyInput
 */
function eventsPerSecond(stream, measured, isOnlyInput) {
  if (stream.crossing?.perSecond !== undefined) return stream.crossing.perSecond;
  if (isOnlyInput && !stream.crossing) return measured.get(stream.to)?.processedPerSecond;
  const sender = measured.get(stream.from);
  const share =
    entry(sender?.outputShares, stream.crossing?.receiver ?? stream.to) ?? (isDeadLetters(stream) ? undefined : 1);
  return sender && share !== undefined ? sender.processedPerSecond * (sender.selectivity ?? 1) * share : undefined;
}

/**
 * Straight through each column, and curved in the gaps between them.
 * @param {Position[]} stops The sender, and then the waypoints.
 * @param {Position} end
 * @param {number} chipWidth
 */
function wire(stops, end, chipWidth) {
  const pieces = stops.map(({ x, y }, index) => {
    const next = stops[index + 1] ?? end;
    const middle = (x + chipWidth + next.x) / 2;
    return `${index ? "L" : "M"}${x + chipWidth} ${y}C${middle} ${y} ${middle} ${next.y} ${next.x} ${next.y}`;
  });
  return pieces.join("");
}

/** Labels in the gaps between sites, none of which covers another. */
class Pills {
  /** @type {{left: number, right: number, y: number}[]} */
  #taken = [];
  #mapWidth;

  /** @param {number} mapWidth */
  constructor(mapWidth) {
    this.#mapWidth = mapWidth;
  }

  /**
   * @param {Position[]} spots
   * @param {string} text
   */
  atFirstFree(spots, text) {
    const width = widthOf(text);
    for (const { x, y } of spots) {
      const pill = this.#draw(text, y, [Math.max(0, Math.min(this.#mapWidth - width, x - width / 2))]);
      if (pill) return pill;
    }
    return undefined;
  }

  /**
   * A label beside those that are in the way, if there is room.
   * @param {Position} spot
   * @param {string} text
   */
  near({ x, y }, text) {
    const width = widthOf(text);
    const lefts = this.#taken.flatMap(({ left, right }) => [right + PILL.gap, left - PILL.gap - width]);
    return this.#draw(
      text,
      y,
      lefts.sort((a, b) => Math.abs(a + width / 2 - x) - Math.abs(b + width / 2 - x)),
    );
  }

  /**
   * @param {string} text
   * @param {number} y
   * @param {number[]} lefts The places to try for its left edge.
   */
  #draw(text, y, lefts) {
    const width = widthOf(text);
    const left = lefts
      .filter((left) => left >= 0 && left <= this.#mapWidth - width)
      .find((left) => this.#taken.every((pill) => pill.y !== y || left >= pill.right || left + width <= pill.left));
    if (left === undefined) return undefined;
    this.#taken.push({ left, right: left + width, y });
    return h(
      "g",
      { class: "pill" },
      h("rect", { x: left, y: y - PILL.height / 2, width, height: PILL.height, rx: PILL.height / 2 }),
      h("text", { x: left + width / 2, y: y + 3.5 }, text),
    );
  }
}

/** @param {string} text */
function widthOf(text) {
  return text.length * PILL.characterWidth + PILL.padding;
}
