// What pipelines have taken, beside what static limits would have. The wording is that of `weir savings`.

import { h } from "./dom.js";
import { UNKNOWN, bytes, coreTime, dollars, duration, isKnown, moment } from "./format.js";
import { noticeList } from "./notices.js";
import { PERIODS, linkToSavings, splitName } from "./route.js";
import { foldInstances } from "./savings-feed.js";
import { store } from "./store.js";
import { badge, cardHeader, placeholder, prose } from "./widgets.js";

const MOST_LISTED = 20;

/** @typedef {import("./dom.js").Content} Content */
/** @typedef {import("./widgets.js").Verdict} Verdict */
/**
 * @typedef {object} Measure
 * @property {string} name
 * @property {keyof Api.Usage} field
 * @property {(value: number, seconds: number) => string} show
 * @property {(before: number, now: number, seconds: number) => Verdict} gap
 */

/** @type {Verdict} */
const SAME = { label: "the same", tone: "quiet" };
/** @type {Verdict} */
const NOT_KNOWN = { label: UNKNOWN, tone: "quiet" };

/** @type {Measure[]} */
const MEASURES = [
  amount("CPU reserved", "cpuReservedCoreSeconds", coreTime),
  amount("WAN traffic", "wanBytes", (size) => bytes(Math.round(size))),
  amount("Money", "usd", dollars),
  {
    name: "Within the objective",
    field: "onTimeSeconds",
    show: (onTime, seconds) => (isKnown(onTime / seconds) ? `${((100 * onTime) / seconds).toFixed(1)}%` : UNKNOWN),
    gap: (before, now, seconds) => {
      const points = Number(((100 * (now - before)) / seconds).toFixed(1));
      if (!isKnown(points)) return NOT_KNOWN;
      if (points === 0) return SAME;
      return { label: `${points > 0 ? "+" : ""}${points.toFixed(1)} points`, tone: points > 0 ? "good" : "warn" };
    },
  },
];

/**
 * A measure of which less is better.
 * @param {string} name
 * @param {keyof Api.Usage} field
 * @param {(value: number) => string} show
 * @returns {Measure}
 */
function amount(name, field, show) {
  /** @type {Measure["gap"]} */
  const gap = (before, now) => {
    const difference = Math.abs(before - now);
    if (!isKnown(difference)) return NOT_KNOWN;
    if (show(difference) === show(0)) return SAME;
    const share = before > 0 ? ` (${Math.round((100 * difference) / before)}%)` : "";
    const isLess = now < before;
    return { label: `${show(difference)} ${isLess ? "less" : "more"}${share}`, tone: isLess ? "good" : "warn" };
  };
  return { name, field, show, gap };
}

export function savingsView() {
  if (!store.savings) return undefined;
  const { pipeline, period, feed } = store.savings;
  const { value, error, updated } = feed;
  const top = title(pipeline, period);
  if (error?.isNotFound && pipeline) {
    return [
      top,
      absence(`No pipeline is called \`${pipeline}\``, "None that had this name left a record in this period."),
    ];
  }
  if (!value) return [top, h("div", { class: "card" }, placeholder(feed, ""))];
  const text = `${error?.message}. What you see is from ${updated && moment(updated)}.`;
  return [
    top,
    error && noticeList([{ tone: "bad", label: "Not up to date", text }]),
    value.total.seconds > 0
      ? report(value, pipeline, period)
      : absence(`Nothing has been measured since ${moment(value.since)}`, "Figures appear once a pipeline runs."),
  ];
}

/**
 * @param {string} name
 * @param {import("./route.js").Period} chosen
 */
function title(name, chosen) {
  const { pipeline, site } = splitName(name);
  const subject = site ? [h("a", { href: linkToSavings(pipeline, chosen) }, pipeline), `@${site}`] : name;
  return h(
    "div",
    { class: "title" },
    h("h2", {}, "Savings of ", subject || "all pipelines"),
    name && h("a", { href: linkToSavings("", chosen) }, "All pipelines"),
    h(
      "div",
      { class: "segments", role: "group", "aria-label": "Period" },
      PERIODS.map((period) =>
        h(
          "button",
          { "aria-pressed": String(period === chosen), onclick: () => (location.hash = linkToSavings(name, period)) },
          period.label,
        ),
      ),
    ),
  );
}

/**
 * @param {string} headline
 * @param {string} hint
 */
function absence(headline, hint) {
  return h("div", { class: "absence card" }, h("h2", {}, prose(headline)), h("p", { class: "muted" }, hint));
}

/**
 * @param {Api.SavingsReport} report
 * @param {string} name
 * @param {import("./route.js").Period} period
 */
function report({ since, total, pipelines }, name, period) {
  const { seconds, cpuUsedCoreSeconds, actual, baseline, advised } = total;
  const hasParts = pipelines.some((own) => own.pipeline !== name);
  const measured = hasParts
    ? `${name ? "its parts" : "pipelines"} were measured for ${duration(seconds)} in all`
    : `it was measured for ${duration(seconds)}`;
  return [
    h("p", { class: "muted" }, `Since ${moment(since)}, ${measured}, and used ${coreTime(cpuUsedCoreSeconds)}.`),
    card(
      "Against static limits",
      "",
      comparison(total, baseline, ["Static (modelled)", "Weir took"], [baseline, actual]),
      "Static is the same load in the first placement, on fixed limits that its peak fills to 80%. " +
        "Money follows from the traffic and the prices that you have declared.",
    ),
    advised &&
      card(
        "If the advice had been followed",
        "",
        comparison(total, advised, ["Advised (modelled)", "Acting would take"], [actual, advised]),
        "Advised is the same load, had all advice been followed. Time outside `advise` mode counts as it was measured.",
      ),
    hasParts && list(name ? pipelines : foldInstances(pipelines), total, name, period),
  ];
}

/**
 * @param {string} heading
 * @param {string} subtitle
 * @param {Content} content
 * @param {string} note
 */
function card(heading, subtitle, content, note) {
  return h(
    "section",
    { key: heading, class: "card", "aria-label": heading },
    cardHeader(heading, subtitle),
    content,
    note && h("p", { class: "footnote muted" }, prose(note)),
  );
}

/**
 * The API gives no money where no price is declared, which must not read as free.
 * @param {Measure} measure
 * @param {Api.Savings} savings
 */
function isUnpriced({ field }, { actual, baseline, advised }) {
  return field === "usd" && ![actual, baseline, advised].some((usage) => usage?.usd);
}

/**
 * @param {Api.Savings} total
 * @param {Api.Usage} modelled
 * @param {[modelled: string, gap: string]} titles
 * @param {[before: Api.Usage, now: Api.Usage]} change
 */
function comparison(total, modelled, titles, [before, now]) {
  const { seconds, actual } = total;
  const rows = MEASURES.map((measure) => {
    const { name, field, show, gap } = measure;
    const cells = isUnpriced(measure, total)
      ? h("td", { class: "muted", colspan: 3 }, "no declared price applies")
      : [
          [actual, modelled].map((usage) => h("td", {}, show(usage[field], seconds))),
          h("td", {}, difference(gap(before[field], now[field], seconds))),
        ];
    return h("tr", { key: field }, h("th", { scope: "row" }, name), cells);
  });
  return table("totals", ["", "Measured", ...titles], rows);
}

/**
 * @param {Api.Savings[]} all
 * @param {Api.Savings} total
 * @param {string} name The pipeline whose parts these are, or empty for the fleet.
 * @param {import("./route.js").Period} period
 */
function list(all, total, name, period) {
  const measures = MEASURES.filter((measure) => !isUnpriced(measure, total));
  const sorted = all.toSorted((a, b) => b.actual.cpuReservedCoreSeconds - a.actual.cpuReservedCoreSeconds);
  const rows = sorted.slice(0, MOST_LISTED).map((own) => {
    const { pipeline, advised } = own;
    const label = name ? splitName(pipeline).site : pipeline;
    return h(
      "tr",
      { key: pipeline },
      h(
        "th",
        { scope: "row" },
        label ? h("a", { href: linkToSavings(pipeline, period) }, label) : "fleet-wide part",
        advised && [" ", badge({ label: "Advised", tone: "info" })],
      ),
      measures.map((measure) => listCell(measure, own)),
    );
  });
  const command = ["weir savings", name, "--since", period.name, "--json"].filter(Boolean).join(" ");
  const columns = [name ? "Instance" : "Pipeline", ...measures.map((measure) => measure.name)];
  return card(
    name ? "By instance" : "By pipeline",
    "measured, and against static (modelled)",
    table("parts", columns, rows),
    all.length > MOST_LISTED
      ? `These ${MOST_LISTED} of ${all.length} reserved most CPU. \`${command}\` lists all.`
      : "",
  );
}

/**
 * @param {Measure} measure
 * @param {Api.Savings} savings
 */
function listCell(measure, savings) {
  const { name, field, show, gap } = measure;
  const props = { "data-label": name };
  if (isUnpriced(measure, savings)) return h("td", props, UNKNOWN);
  const { seconds, actual, baseline } = savings;
  return h("td", props, show(actual[field], seconds), " ", difference(gap(baseline[field], actual[field], seconds)));
}

/** @param {Verdict} verdict */
function difference({ label, tone }) {
  return h("span", { class: `gap ${tone}` }, label);
}

/**
 * @param {string} kind
 * @param {string[]} columns
 * @param {Content} rows
 */
function table(kind, columns, rows) {
  const titles = columns.map((column) => (column ? h("th", { scope: "col" }, column) : h("td")));
  return h("table", { class: kind }, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows));
}
