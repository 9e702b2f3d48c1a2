// The revisions of a pipeline with `for_each`, newest first, and how many instances run each.

import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { store } from "./store.js";
import { badge, cardHeader } from "./widgets.js";

const MOST_UNFOLDED = 4;

/** @type {Record<string, import("./widgets.js").Verdict | undefined>} */
const REVISION_STATES = {
  REVISION_STATE_ON_TRIAL: { label: "On trial", tone: "info" },
  REVISION_STATE_GOOD: { label: "Good", tone: "good" },
  REVISION_STATE_HALTED: { label: "Halted", tone: "bad" },
  REVISION_STATE_ROLLED_BACK: { label: "Rolled back", tone: "quiet" },
};

export function revisionsView() {
  const { stamped } = store.selection;
  if (!stamped) return undefined;
  const byRevision = Map.groupBy(stamped.instances, ({ revision }) => revision);
  const fleetWide = stamped.parts.find(({ site }) => !site);
  const rows = stamped.revisions.toReversed().map(({ number, time, state, restores }) => {
    const running = byRevision.get(Number(number))?.length ?? 0;
    const places = [
      fleetWide?.revision === Number(number) && "fleet-wide part",
      running > 0 && plural(running, "instance"),
    ];
    return h(
      "p",
      { key: number, class: "revision" },
      h("strong", {}, number),
      h("span", { key: "state" }, badge(REVISION_STATES[state])),
      h(
        "span",
        { class: "muted" },
        h("time", { datetime: time }, moment(time)),
        restores !== "0" && ` · restores ${restores}`,
      ),
      h("span", { class: "amount" }, places.filter(Boolean).join(", ")),
    );
  });
  const folded = rows.splice(MOST_UNFOLDED);
  return [
    cardHeader("Revisions", "and where they run"),
    rows,
    folded.length > 0 && h("details", {}, h("summary", {}, `${folded.length} older`), folded),
  ];
}
