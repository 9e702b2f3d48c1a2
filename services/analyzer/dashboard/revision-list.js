// A pipeline's revisions, newest first: what each changed, and where it runs.

import { changesBetween } from "./changes.js";
import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { store } from "./store.js";
import { badge, cardHeader, prose } from "./widgets.js";

const MOST_UNFOLDED = 4;
const MOST_CHANGES_UNFOLDED = 6;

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
  return list(stamped.revisions, (number) => {
    const running = byRevision.get(number)?.length ?? 0;
    const places = [fleetWide?.revision === number && "fleet-wide part", running > 0 && plural(running, "instance")];
    return places.filter(Boolean).join(", ");
  });
}

/** Those of a pipeline without `for_each`, once there is a change to tell of. */
export function plainRevisionsView() {
  const { revisions, part } = store.selection;
  if (!revisions?.value || revisions.value.length < 2) return undefined;
  return list(revisions.value, (number) => (number === part?.revision ? "runs now" : ""));
}

/**
 * @param {Api.Revision[]} revisions Oldest first.
 * @param {(number: number) => string} whereItRuns
 */
function list(revisions, whereItRuns) {
  const rows = revisions.map((revision, index) => {
    const { number, time, state, restores } = revision;
    return h(
      "div",
      { key: number, "data-revision": number },
      h(
        "p",
        { class: "revision" },
        h("strong", {}, number),
        h("span", { key: "state" }, badge(REVISION_STATES[state])),
        h(
          "span",
          { class: "muted" },
          h("time", { datetime: time }, moment(time)),
          restores !== "0" && ` · restores ${restores}`,
        ),
        h("span", { class: "amount" }, whereItRuns(Number(number))),
      ),
      index > 0 && changeList(revisions[index - 1], revision),
    );
  });
  const folded = rows.reverse().splice(MOST_UNFOLDED);
  return [
    cardHeader("Revisions", "what each changed, and where it runs"),
    rows,
    folded.length > 0 && h("details", {}, h("summary", {}, `${folded.length} older`), folded),
  ];
}

/**
 * @param {Api.Revision} earlier
 * @param {Api.Revision} revision
 */
function changeList(earlier, revision) {
  /** @param {string | undefined} text */
  const value = (text) => (text === undefined ? h("span", { class: "muted" }, "not set") : h("samp", {}, text));
  const lines = changesBetween(earlier.pipeline, revision.pipeline).map(({ kind, subject, before, after }) =>
    h(
      "p",
      { class: `change is-${kind}` },
      prose(subject),
      (before ?? after) !== undefined && [": ", value(before), " → ", value(after)],
    ),
  );
  const folded = lines.splice(MOST_CHANGES_UNFOLDED);
  const skipsSome = Number(revision.number) > Number(earlier.number) + 1;
  return h(
    "div",
    { class: "changes" },
    skipsSome && h("p", { class: "muted" }, `Against revision ${earlier.number}, since those between are not listed:`),
    lines.length > 0 ? lines : h("p", { class: "muted" }, "No operator, stream or setting differs."),
    folded.length > 0 && h("details", {}, h("summary", {}, `${folded.length} more`), folded),
  );
}
