// The same query is in touch.css.

const query = matchMedia("(max-width: 560px), (pointer: coarse)");

/** The least width and height of what a finger must hit, in pixels. */
export const FINGER = 44;

export function isTouch() {
  return query.matches;
}
