// The choice of view, the state of the whole fleet, who looks at it, and the state of this page's connection to it.

import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { nodeHealth, tallyNodes } from "./health.js";
import { identity } from "./identity.js";
import { overview } from "./overview.js";
import { linkTo, linkToSavings } from "./route.js";
import { needsAttention } from "./standing.js";
import { failingFeed, store } from "./store.js";
import { dot, icon, prose } from "./widgets.js";

export function viewsView() {
  const { selection, savings } = store;
  return [
    h("a", { href: linkTo(selection.name), "aria-current": !savings && "page" }, "Status"),
    h("a", { href: linkToSavings(selection.name, savings?.period), "aria-current": savings && "page" }, "Savings"),
  ];
}

export function fleetView() {
  if (overview.error?.isRefusal) return reading("connection", "bad", "No access");
  if (failingFeed()) return reading("connection", "bad", "Offline");
  if (!overview.value) return reading("connection", "quiet", "Connecting…");
  const { pipelines, nodes } = overview.value;
  const instances = pipelines.flatMap((pipeline) => pipeline.instances);
  return [
    troubleReading("pipeline", pipelines),
    instances.length > 0 && troubleReading("instance", instances),
    nodesReading([...nodes.values()]),
    reading("connection", "info", "Live"),
  ];
}

export function identityView() {
  if (!identity.value || overview.error?.isRefusal) return undefined;
  const { name, expiresAt, signedIn } = identity.value;
  return [
    h("strong", { title: expiresAt && `${name}, until ${moment(expiresAt)}` }, name),
    signedIn && h("a", { href: "logout" }, "Sign out"),
  ];
}

export function connectionView() {
  const { error, updated } = failingFeed() ?? {};
  if (!error) return undefined;
  const age = updated && `What you see is from ${moment(updated)}. `;
  // Everybody with a role may see the overview, so only its refusal means that the role is gone.
  const isShutOut = overview.error?.isRefusal;
  if (isShutOut && identity.value?.hasProvider !== false) {
    return banner("Your sign-in has ended", ". ", age, h("a", { href: "login" }, "Sign in again"));
  }
  const headline = error.isUnreachable ? "The analyzer cannot be reached" : "The analyzer gave no status";
  const cause = prose(`: ${error.message}. `);
  return banner(isShutOut ? "The analyzer refuses this browser" : headline, cause, age, "This page keeps trying.");
}

/**
 * @param {string} headline
 * @param {import("./dom.js").Content[]} rest
 */
function banner(headline, ...rest) {
  return h("p", { class: "banner" }, icon("alert"), h("span", {}, h("strong", {}, headline), rest));
}

/**
 * @param {string} noun
 * @param {{standing: import("./widgets.js").Verdict}[]} subjects
 */
function troubleReading(noun, subjects) {
  const troubled = subjects.filter(needsAttention).length;
  const all = plural(subjects.length, noun);
  if (troubled > 0) return reading(noun, "warn", `${troubled} of ${all} in trouble`);
  return reading(noun, subjects.length > 0 ? "good" : "quiet", all);
}

/** @param {Api.NodeStatus[]} nodes */
function nodesReading(nodes) {
  const tones = nodes.map((node) => nodeHealth(node).tone);
  const ready = tones.filter((tone) => tone === "good").length;
  const all = plural(nodes.length, "node");
  if (nodes.length === 0) return reading("nodes", "quiet", all);
  if (ready === nodes.length) return reading("nodes", "good", `${all} ready`);
  const worst = tones.find((tone) => tone === "bad") ?? tones.find((tone) => tone === "warn");
  return reading("nodes", worst ?? (ready > 0 ? "good" : "quiet"), `${all}: ${tallyNodes(nodes)}`);
}

/**
 * @param {string} key
 * @param {import("./widgets.js").Tone} tone
 * @param {string} text
 */
function reading(key, tone, text) {
  return h("span", { key, class: "reading" }, dot(tone), text);
}
