// Figures with their units. What is unknown is a dash, never zero.

export const UNKNOWN = "–";

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const inFull = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const clockTime = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const hourAndMinute = new Intl.DateTimeFormat("en-GB", { timeStyle: "short" });
const calendarDay = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

/**
 * Proto3 JSON writes NaN and infinities as strings, which this rules out too.
 * @param {unknown} value
 * @returns {value is number}
 */
export function isKnown(value) {
  return Number.isFinite(value);
}

/**
 * @param {[size: number, suffix: string][]} units From the largest to the smallest.
 * @param {string} zero
 * @returns {(value: number | undefined) => string}
 */
function inUnits(units, zero) {
  return (value) => {
    if (!isKnown(value)) return UNKNOWN;
    if (value === 0) return zero;
    const rounded = Number(value.toPrecision(3));
    const [size, suffix] = units.find(([size]) => Math.abs(rounded) >= size) ?? units[units.length - 1];
    return threeDigits.format(value / size) + suffix;
  };
}

export const duration = inUnits(
  [
    [3600, " h"],
    [1, " s"],
    [1e-3, " ms"],
    [1e-6, " µs"],
  ],
  "0 ms",
);
export const bytes = inUnits(
  [
    [1e12, " TB"],
    [1e9, " GB"],
    [1e6, " MB"],
    [1e3, " kB"],
    [1, " B"],
  ],
  "0 B",
);
export const memory = inUnits(
  [
    [2 ** 30, " GiB"],
    [2 ** 20, " MiB"],
  ],
  "0 MiB",
);
export const count = inUnits(
  [
    [1e9, "G"],
    [1e6, "M"],
    [1e3, "k"],
    [1, ""],
  ],
  "0",
);

/** @param {number | undefined} events */
export function rate(events) {
  return isKnown(events) ? `${count(events)}/s` : UNKNOWN;
}

/** @param {number | undefined} size */
export function byteRate(size) {
  return isKnown(size) ? `${bytes(size)}/s` : UNKNOWN;
}

/** @param {number | undefined} value */
export function millicores(value) {
  return isKnown(value) ? `${Math.round(value)}m` : UNKNOWN;
}

/** @param {number | undefined} seconds Of one core. */
export function coreTime(seconds) {
  if (!isKnown(seconds)) return UNKNOWN;
  return seconds < 3600 ? `${seconds.toFixed(1)} core-seconds` : `${(seconds / 3600).toFixed(2)} core-hours`;
}

/** @param {number | undefined} usd */
export function dollars(usd) {
  if (!isKnown(usd)) return UNKNOWN;
  return usd > 0 && usd < 0.00005 ? "<$0.0001" : `$${usd.toFixed(usd > 0 && usd < 1 ? 4 : 2)}`;
}

/**
 * Another engine's worker may have no limit.
 * @param {number | undefined} used
 * @param {number | undefined} limit
 */
export function useOfLimit(used, limit) {
  return limit === 0 ? `${millicores(used)}, with no limit` : `${millicores(used)} of ${millicores(limit)}`;
}

/** @param {number} share From 0 to 1. */
export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

/**
 * @param {number} amount
 * @param {string} noun
 */
export function plural(amount, noun) {
  return `${inFull.format(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** @param {string | number | Date} time */
export function clock(time) {
  return clockTime.format(new Date(time));
}

/** @param {number} time */
export function dayAndMinute(time) {
  return `${calendarDay.format(time)}, ${hourAndMinute.format(time)}`;
}

/**
 * For an axis that spans days: the date at midnight, and else the time of day.
 * @param {number} time
 */
export function dayOrMinute(time) {
  const isMidnight = new Date(time).setHours(0, 0, 0, 0) === time;
  return (isMidnight ? calendarDay : hourAndMinute).format(time);
}

/**
 * The time of day, with the date unless that is today.
 * @param {string | Date} time
 */
export function moment(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? clock(date) : `${calendarDay.format(date)}, ${clock(date)}`;
}

/**
 * `STRATEGY_SAFE_BO` without `STRATEGY_` is `safe-bo`.
 * @param {string} value
 * @param {string} prefix
 */
export function enumName(value, prefix) {
  return value.replace(prefix, "").toLowerCase().replaceAll("_", "-");
}

/**
 * @param {string} text
 * @param {number} length
 */
export function shorten(text, length) {
  return text.length <= length ? text : `${text.slice(0, Math.max(1, length - 1))}…`;
}

/**
 * Such as "kind=factory, region=eu".
 * @param {Record<string, string>} [labels]
 */
export function labelList(labels = {}) {
  return Object.entries(labels)
    .map(([key, value]) => `${key}=${value}`)
    .sort()
    .join(", ");
}
