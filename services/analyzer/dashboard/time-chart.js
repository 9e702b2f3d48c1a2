// What the charts over time share: the time axis, marks for moves, and a cursor with a read-out.

import { h } from "./dom.js";
import { clock, dayAndMinute, dayOrMinute, moment } from "./format.js";
import { linearScale, runsOf, timeTicks, xAxis } from "./plot.js";
import { linkToDecision } from "./route.js";
import { store } from "./store.js";
import { FINGER, isTouch } from "./touch.js";

/** @typedef {import("./dom.js").Content} Content */
/** @typedef {import("./plot.js").Scale} Scale */
/** @typedef {{swatch: string, label: string, value: string}} ReadoutRow */

const MARGIN = { left: 48, right: 6, top: 20, bottom: 22 };
const FEWEST_INTERVALS_SHOWN = 20;
const PIXELS_PER_TIME_LABEL = 80;
// Points further apart than this many intervals have a gap between them.
const GAP_INTERVALS = 2.5;
// The steps of a long period are exact, so a single one that is missing shows.
const GAP_STEPS = 1.5;

/** The time that a chart's pointer or arrow keys have picked, which outlives each drawing. */
export class Cursor {
  /** @type {number | undefined} */
  time;
}

export class TimeChart {
  /**
   * @param {Api.History} history With at least one point.
   * @param {import("./route.js").Period | undefined} period It is shown whole, even if only its end was measured.
   * @param {number} width
   * @param {number} height
   */
  constructor({ points, intervalSeconds }, period, width, height) {
    this.isLong = period !== undefined;
    this.points = points;
    this.width = width;
    this.height = height;
    this.intervalMs = 1000 * intervalSeconds;
    this.times = points.map(({ time }) => Date.parse(time));
    this.box = { left: MARGIN.left, right: width - MARGIN.right, top: MARGIN.top, bottom: height - MARGIN.bottom };
    const end = this.times[this.times.length - 1];
    const leastMs = period ? 1000 * period.seconds : FEWEST_INTERVALS_SHOWN * this.intervalMs;
    /** @type {import("./plot.js").Extent} */
    this.extent = [Math.min(this.times[0], end - leastMs), end];
    this.x = linearScale(this.extent, [this.box.left, this.box.right]);
  }

  /**
   * The unbroken stretches of one series, in pixels.
   * @param {(point: Api.HistoryPoint) => number | undefined} valueOf
   * @param {Scale} y
   */
  runs(valueOf, y) {
    const gapMs = (this.isLong ? GAP_STEPS : GAP_INTERVALS) * this.intervalMs;
    return runsOf(
      this.points.flatMap((point, index) => {
        const value = valueOf(point);
        if (value === undefined || !Number.isFinite(value)) return [undefined];
        /** @type {import("./plot.js").Point} */
        const position = [this.x(this.times[index]), y(value)];
        const followsGap = this.times[index] - this.times[index - 1] > gapMs;
        return followsGap ? [undefined, position] : [position];
      }),
    );
  }

  /**
   * @param {object} parts
   * @param {string} parts.label
   * @param {Content} parts.series
   * @param {(point: Api.HistoryPoint) => ReadoutRow[]} parts.readout
   * @param {Cursor} parts.cursor
   * @param {() => void} parts.redraw
   */
  draw({ label, series, readout, cursor, redraw }) {
    const { box, width, height, times } = this;
    const picked = cursor.time === undefined ? undefined : this.#nearest(cursor.time);
    /** @param {number | undefined} time */
    const pick = (time) => {
      cursor.time = time;
      redraw();
    };
    /** @param {PointerEvent & {currentTarget: Element}} event */
    const onpointermove = ({ clientX, currentTarget }) =>
      pick(linearScale([box.left, box.right], this.extent)(clientX - currentTarget.getBoundingClientRect().left));
    /** @param {KeyboardEvent} event */
    const onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
      if (step === undefined) return;
      event.preventDefault();
      const from = cursor.time === undefined ? times.length : this.#nearest(cursor.time);
      pick(times[Math.max(0, Math.min(times.length - 1, from + step))]);
    };
    const leave = () => pick(undefined);

    const ticks = timeTicks(this.extent, (box.right - box.left) / PIXELS_PER_TIME_LABEL);
    const cursorX = picked === undefined ? undefined : this.x(times[picked]);
    return h(
      "div",
      {
        class: "plot",
        role: "group",
        tabindex: 0,
        "aria-label": `${label}. The arrow keys read its values.`,
        onpointermove,
        onpointerdown: onpointermove,
        onpointerleave: leave,
        onblur: leave,
        onkeydown,
      },
      h(
        "svg",
        { width, height },
        xAxis(box, this.x, ticks, this.isLong ? dayOrMinute : clock),
        h("g", { class: "series" }, series),
        cursorX !== undefined && h("line", { class: "cursor", x1: cursorX, x2: cursorX, y1: box.top, y2: box.bottom }),
        h("g", { class: "moves" }, this.#moveMarks()),
      ),
      h("div", { role: "status" }, picked !== undefined && this.#readout(picked, readout(this.points[picked]))),
    );
  }

  /** @param {number} time */
  #nearest(time) {
    const distances = this.times.map((other) => Math.abs(other - time));
    return distances.indexOf(Math.min(...distances));
  }

  #moveMarks() {
    const [start, end] = this.extent;
    const moves = store.selection.ownMoves.filter((move) => Date.parse(move.time) >= start);
    const reach = isTouch() ? FINGER : MARGIN.top;
    return moves.reverse().map(({ id, time, headline }) => {
      const label = `${moment(time)}: ${headline.replaceAll("`", "")}`;
      const x = this.x(Math.min(end, Date.parse(time)));
      return h(
        "a",
        {
          key: id,
          class: "move-mark",
          href: linkToDecision(id),
          "aria-label": label,
          "aria-current": store.opened?.id === id && "true",
        },
        h("title", {}, label),
        h("line", { x1: x, x2: x, y1: 14, y2: this.box.bottom }),
        h("rect", {
          x: Math.min(x - reach / 2, this.width - reach),
          y: MARGIN.top - reach,
          width: reach,
          height: reach,
        }),
        h("path", { d: `M${x} 3l6 6-6 6-6-6z` }),
      );
    });
  }

  /**
   * @param {number} index
   * @param {ReadoutRow[]} rows
   */
  #readout(index, rows) {
    const x = this.x(this.times[index]);
    const when = (this.isLong ? dayAndMinute : clock)(this.times[index]);
    const style = x > this.width / 2 ? { right: `${this.width - x + 10}px` } : { left: `${x + 10}px` };
    return h(
      "div",
      { class: "readout", style },
      h("p", { class: "muted" }, when, this.points[index].figures?.late && " · late"),
      rows.length === 0 && h("p", {}, "Not measured"),
      rows.map(({ swatch, label, value }) =>
        h("p", {}, h("span", { class: `swatch ${swatch}` }), h("span", {}, label), h("strong", {}, value)),
      ),
    );
  }
}
