// How far the newest revision of a pipeline with `for_each` has got.

import { h } from "./dom.js";
import { duration, plural } from "./format.js";
import { noticeList } from "./notices.js";
import { INSTANCE_STATES } from "./standing.js";
import { store } from "./store.js";
import { badge, cardHeader, legend } from "./widgets.js";

/** @type {Record<string, import("./widgets.js").Verdict | undefined>} */
const ROLLOUT_STATES = {
  ROLLOUT_STATE_PROGRESSING: { label: "Rolling out", tone: "info" },
  ROLLOUT_STATE_COMPLETE: { label: "Complete", tone: "good" },
  ROLLOUT_STATE_HALTED: { label: "Halted", tone: "bad" },
  ROLLOUT_STATE_INCOMPLETE: { label: "Incomplete", tone: "bad" },
};

export function rolloutView() {
  const { stamped } = store.selection;
  if (!stamped) return undefined;
  const { name, rollout, revisions } = stamped;
  const places = rollout.instances.filter(({ site }) => site);
  const byState = Map.groupBy(places, ({ state }) => state);
  const shares = Object.entries(INSTANCE_STATES).flatMap(([state, verdict]) => {
    const amount = byState.get(state)?.length;
    return verdict && amount ? [{ label: verdict.label.toLowerCase(), tone: verdict.tone, amount }] : [];
  });
  const current = byState.get("INSTANCE_STATE_CURRENT")?.length ?? 0;
  // A revision that changes only the fleet-wide part leaves every instance current, however that part fares.
  const lagging = rollout.instances.find(({ site, state }) => !site && state !== "INSTANCE_STATE_CURRENT");
  const lag = INSTANCE_STATES[lagging?.state ?? ""];
  if (lag) shares.push({ label: `fleet-wide part ${lag.label.toLowerCase()}`, tone: lag.tone, amount: 1 });
  const progress = `Revision ${rollout.revision} ${reach(current, places.length, lagging)}`;
  // One that is paused sees no event, which is no news.
  const paused = new Set(stamped.parts.filter(({ status }) => status?.paused).map((part) => part.name));
  const watched = rollout.instances.filter(
    (own) => own.state === "INSTANCE_STATE_CURRENT" && own.reason && !paused.has(own.name),
  );
  const halt = `${rollout.haltReason}. ${waysOut(name, revisions)}`;
  /** @type {import("./notices.js").Notice[]} */
  const notices = [];
  if (rollout.haltReason) notices.push({ tone: "bad", label: "Halted", text: halt });
  if (lag && lagging?.reason) notices.push({ tone: lag.tone, label: "Fleet-wide part", text: lagging.reason });
  if (watched.length > 0) notices.push({ tone: "info", label: "On trial", text: watchText(watched) });
  return [
    cardHeader("Rollout", policy(revisions.at(-1)?.pipeline.rollout)),
    h("p", { class: "progress-line" }, h("strong", {}, progress), badge(ROLLOUT_STATES[rollout.state])),
    h(
      "div",
      {
        class: "progress",
        role: "progressbar",
        "aria-label": progress,
        "aria-valuenow": current,
        "aria-valuemax": places.length + (lagging ? 1 : 0),
      },
      shares.map(({ label, tone, amount }) =>
        h("span", { key: label, class: tone, style: { "flex-grow": String(amount) } }),
      ),
    ),
    legend(
      shares.map(({ label, tone, amount }) => ({
        swatch: `block ${tone}`,
        label: [h("strong", {}, String(amount)), " ", label],
      })),
    ),
    noticeList(notices),
  ];
}

/**
 * The page does not know the pipeline's files, so it cannot spell out the command that applies them.
 * @param {string} name
 * @param {Api.Revision[]} revisions
 */
function waysOut(name, revisions) {
  const retry = "Apply a fix or, if the fault was at a site, apply the same files again with `--retry`.";
  const hasGood = revisions.slice(0, -1).some(({ state }) => state === "REVISION_STATE_GOOD");
  return hasGood ? `${retry} To go back, run \`weir rollback ${name}\`.` : retry;
}

/**
 * @param {number} current
 * @param {number} all
 * @param {Api.InstanceStatus | undefined} lagging The fleet-wide part, unless it is current.
 */
function reach(current, all, lagging) {
  if (lagging?.state === "INSTANCE_STATE_FAILED") return "failed in the fleet-wide part";
  const instances = `${current} of ${plural(all, "instance")}`;
  return lagging ? `is at ${instances}, and pending in the fleet-wide part` : `is rolled out to ${instances}`;
}

/** @param {Api.InstanceStatus[]} watched */
function watchText([first, ...others]) {
  const where = first.site || "the fleet-wide part";
  return `${others.length > 0 ? `${where} and ${others.length} more` : where}: ${first.reason}`;
}

/**
 * What the pipeline sets. The defaults are the analyzer's to know.
 * @param {Api.RolloutPolicy | undefined} rollout
 */
function policy(rollout) {
  const { batch, soakSeconds, maxFailures = 0 } = rollout ?? {};
  const terms = [
    batch && `${batch} at a time`,
    soakSeconds && `each watched for ${duration(soakSeconds)}`,
    maxFailures > 0 ? `${maxFailures} may fail` : "halts at the first failure",
  ];
  return terms.filter(Boolean).join(" · ");
}
