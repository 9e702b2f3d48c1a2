// What is selected, at a glance: its state, what is wrong with it, and its main figures.

import { h } from "./dom.js";
import { enumName, labelList, plural } from "./format.js";
import { PAUSED } from "./health.js";
import { noticeList } from "./notices.js";
import { overview } from "./overview.js";
import { linkTo, linkToPart, splitName } from "./route.js";
import { INSTANCE_STATES, besidesRejections, lateness, rejectionText } from "./standing.js";
import { store } from "./store.js";
import { deploymentTiles, totalTiles } from "./tiles.js";
import { badge, prose } from "./widgets.js";

/** @typedef {import("./notices.js").Notice} Notice */

export function summaryView() {
  const { name, status, stamped, part, place, history, isFleetWide } = store.selection;
  if (!status.value || !overview.value) return undefined;
  /** @type {Notice[]} */
  const fleetNotices = overview.value.warnings.map((text) => ({ tone: "warn", label: "Fleet", text }));
  if (stamped) {
    const notices = [...pauseNotices(name, stamped.parts), ...fleetNotices];
    return [stampedTitle(stamped), noticeList(notices), totalTiles(stamped.parts)];
  }
  if (!part) return [absence(name), noticeList(fleetNotices)];

  const { rollout } = status.value;
  return [
    partTitle(part, isFleetWide),
    noticeList([
      ...pauseNotices(name, [part]),
      ...(rollout && place ? rolloutNotices(rollout, place, part.status?.paused) : []),
      ...(part.status ? noticesOf(part.status) : []),
      ...fleetNotices,
    ]),
    part.status && deploymentTiles(part.status, history?.value?.points ?? []),
  ];
}

/** @param {NonNullable<typeof store.selection.stamped>} stamped */
function stampedTitle({ name, standing, parts, instances, revisions }) {
  const selector = labelList(revisions.at(-1)?.pipeline.forEach?.labels);
  const sites = selector ? ["each site with ", h("code", {}, selector)] : "every site";
  const fleetWide = parts.find(({ site }) => !site);
  return h(
    "div",
    { class: "title" },
    h("h2", {}, name),
    badges(
      standing,
      parts.some(({ status }) => status?.paused),
    ),
    teamLabel(revisions.at(-1)?.pipeline),
    h("span", { class: "muted" }, `${plural(instances.length, "instance")} · one for `, sites),
    fleetWide &&
      h("a", { class: "part-link", href: linkToPart(name) }, "Fleet-wide part", " ", badge(fleetWide.standing)),
  );
}

/**
 * @param {import("./standing.js").Part} part
 * @param {boolean} isFleetWide
 */
function partTitle({ name, site, standing, revision, status }, isFleetWide) {
  const { pipeline } = splitName(name);
  const back = h("a", { href: linkTo(pipeline), title: "All its instances" }, pipeline);
  const definition = status?.deployment.pipeline;
  const mode = definition?.mode === "MODE_ADVISE" ? "advises only" : "automatic";
  const engine = definition?.engine ? ` · ${definition.engine.kind} engine` : "";
  return h(
    "div",
    { class: "title" },
    h("h2", {}, site ? [back, `@${site}`] : isFleetWide ? [back, " · fleet-wide part"] : name),
    badges(standing, status?.paused),
    teamLabel(definition),
    h(
      "span",
      { class: "muted" },
      definition
        ? `${plural(definition.operators.length, "operator")}${engine} · revision ${revision} · ${mode}`
        : "not deployed yet",
    ),
  );
}

/**
 * Trouble outranks a pause, but must not hide it.
 * @param {import("./widgets.js").Verdict} standing
 * @param {boolean | undefined} isPaused
 */
function badges(standing, isPaused) {
  return [badge(standing), isPaused && standing.label !== PAUSED.label && badge(PAUSED)];
}

/**
 * @param {string} name
 * @param {import("./standing.js").Part[]} parts
 * @returns {Notice[]}
 */
function pauseNotices(name, parts) {
  if (!parts.some(({ status }) => status?.paused)) return [];
  return [{ ...PAUSED, text: `To let it go on, run \`weir resume ${splitName(name).pipeline}\`.` }];
}

/** @param {Api.Pipeline | undefined} pipeline */
function teamLabel(pipeline) {
  return pipeline?.team && h("span", { class: "team muted" }, "team ", h("strong", {}, pipeline.team));
}

/** @param {string} name */
function absence(name) {
  if (!name && overview.value?.pipelines.length !== 0) return undefined;
  const parent = overview.value?.pipelines.find((own) => own.isStamped && own.name === splitName(name).pipeline);
  const [title, hint] = name
    ? [`No pipeline is called \`${name}\``, "It may have been deleted. Any decisions about it are still listed."]
    : ["No pipelines yet", "One appears here once you have applied its file. `weir apply --help` says how."];
  return h(
    "div",
    { class: "absence card" },
    h("h2", {}, prose(title)),
    h("p", { class: "muted" }, prose(hint)),
    parent && h("a", { href: linkTo(parent.name) }, `The instances of ${parent.name}`),
  );
}

/**
 * Why it does not run the newest revision, or is still watched with it.
 * @param {Api.Rollout} rollout
 * @param {Api.InstanceStatus} place
 * @param {boolean | undefined} isPaused
 * @returns {Notice[]}
 */
function rolloutNotices({ revision, haltReason }, { state, reason }, isPaused) {
  const verdict = INSTANCE_STATES[state];
  if (!verdict) return [];
  if (state === "INSTANCE_STATE_CURRENT") {
    return reason && !isPaused ? [{ tone: "info", label: `Revision ${revision}: on trial`, text: reason }] : [];
  }
  const usual = {
    INSTANCE_STATE_QUEUED: "its turn has not come yet",
    INSTANCE_STATE_UPDATING: haltReason ? `the rollout has halted, since ${haltReason}` : "its turn has come",
    INSTANCE_STATE_HELD: `the rollout halted before its turn, since ${haltReason}`,
  }[state];
  const label = `Revision ${revision}: ${verdict.label.toLowerCase()}`;
  return [{ tone: verdict.tone, label, text: reason || usual || "" }];
}

/**
 * @param {Api.PipelineStatus} pipeline
 * @returns {Notice[]}
 */
function noticesOf(pipeline) {
  const { finding, problems, warnings, figures, deployment, rejections, paused } = pipeline;
  /** @type {(tone: Notice["tone"], label: string) => (text: string) => Notice} */
  const notice = (tone, label) => (text) => ({ tone, label, text });
  const rejecting =
    rejections &&
    notice(rejections.severe ? "bad" : "warn", "Rejections")(rejectionText(rejections, deployment.pipeline.name));
  return [
    rejections?.severe && rejecting,
    !paused && finding && notice("bad", `Finding: ${enumName(finding.kind, "FINDING_KIND_")}`)(finding.message),
    ...besidesRejections(problems, rejections).map(notice("bad", "Problem")),
    !rejections?.severe && rejecting,
    !paused && figures?.late && !finding && !deployment.shedding && notice("warn", "Late")(lateness(pipeline)),
    ...besidesRejections(warnings, rejections).map(notice("warn", "Warning")),
  ].filter((own) => !!own);
}
