// What is wrong, or worth knowing, in a line each.

import { h } from "./dom.js";
import { icon, prose } from "./widgets.js";

const MOST_UNFOLDED = 3;

/** @typedef {{tone: import("./widgets.js").Tone, label: string, text: string}} Notice */

/** @param {Notice[]} notices */
export function noticeList(notices) {
  if (notices.length === 0) return undefined;
  const rows = notices.map(({ tone, label, text }) =>
    h(
      "p",
      { class: `notice ${tone}` },
      icon(tone === "bad" ? "alert" : "note"),
      h("span", {}, h("strong", {}, label), " ", prose(text)),
    ),
  );
  const folded = rows.slice(MOST_UNFOLDED);
  return h(
    "div",
    { class: "notices" },
    rows.slice(0, MOST_UNFOLDED),
    folded.length > 0 && h("details", {}, h("summary", {}, `${folded.length} more`), folded),
  );
}
