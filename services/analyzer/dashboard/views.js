// Ties views to the page's elements, and draws each at most once a frame.

import { render } from "./dom.js";

/**
 * @typedef {object} Frame
 * @property {HTMLElement} element
 * @property {number} width Inside the element's padding, in pixels.
 * @property {() => void} redraw Draws this view again, after a change to its own state.
 */
/** @typedef {(frame: Frame) => import("./dom.js").Content} View */

const WIDTH_UNTIL_MEASURED = 320;

/** @type {(() => void)[]} */
const redraws = [];

/**
 * @param {string} id
 * @param {View} view
 */
export function mount(id, view) {
  const element = /** @type {HTMLElement} */ (document.getElementById(id));
  let width = WIDTH_UNTIL_MEASURED;
  let isScheduled = false;
  const redraw = () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      render(element, view({ element, width, redraw }));
    });
  };
  new ResizeObserver(([entry]) => {
    const resized = Math.floor(entry.contentRect.width);
    if (resized === width || resized === 0) return;
    width = resized;
    redraw();
  }).observe(element);
  redraws.push(redraw);
  redraw();
  return element;
}

export function redrawAll() {
  for (const redraw of redraws) redraw();
}

/** @param {() => void} listener Called in the frame after what is known has changed. */
export function afterEachUpdate(listener) {
  redraws.push(() => requestAnimationFrame(listener));
}
