// What differs between two revisions of a pipeline, in the keys and units of its file.

import { duration, enumName, labelList, millicores } from "./format.js";

/**
 * @typedef {object} Change
 * @property {"added" | "removed" | "changed"} kind
 * @property {string} subject A sentence's start, with names between backticks.
 * @property {string} [before] Absent if it was not set. A secret has neither this nor `after`.
 * @property {string} [after]
 */

/** The fields whose keys the user has chosen. */
const AS_WRITTEN = ["config", "placement", "within"];
/** The API writes these out even if the file lacks them. */
const ZERO_IF_UNSET = ["maxFailures", "otherMessagesPerSecond", "cpuSeconds", "memoryBytes", "window"];
const FILE_KEYS = new Map([
  ["highP95Seconds", "high"],
  ["mediumP95Seconds", "medium"],
  ["lowP95Seconds", "low"],
  ["moveMode", "moves"],
  ["tuning", "tuner"],
  ["scheduling", "scheduler"],
]);
/** A file writes these directly under their parent's key. */
const UNNAMED = ["strategy", "scheduler", "fixed"];
const ENUM_PREFIX = /^(MOVE_MODE|MODE|PRIORITY|SCHEDULER|STRATEGY|ACQUISITION|TARIFF|WHEN_FULL)_(?=[A-Z\d_]+$)/;
// `apply` refuses most secrets in a file, but it cannot know them all, and a page is seen by passers-by.
const SECRET_NAME = /passw|passphrase|secret|token|credential|auth|cookie|signature|headers|[a-z][-_]?key$/i;
const HIDDEN = "…";

/**
 * @param {Api.Pipeline} before
 * @param {Api.Pipeline} after
 * @returns {Change[]}
 */
export function changesBetween(before, after) {
  const [operators, streams] = [operatorsOf, streamsOf].map((itemsOf) => ofItems(itemsOf(before), itemsOf(after)));
  const [old, own] = [before, after].map((pipeline) => ({ ...pipeline, operators: [], streams: [] }));
  return [...operators, ...streams, ...ofSettings(old, own, "")];
}

/** @typedef {Map<string, {note: string, settings: object}>} Items By what a sentence calls them. */

/**
 * @param {Api.Pipeline} pipeline
 * @returns {Items}
 */
function operatorsOf({ operators }) {
  return new Map(operators.map((own) => [`operator \`${own.name}\``, { note: own.kind, settings: own }]));
}

/**
 * @param {Api.Pipeline} pipeline
 * @returns {Items}
 */
function streamsOf({ streams }) {
  return new Map(
    streams.map((own) => [`stream \`${own.from}\` → \`${own.to}\``, { note: own.outputs.join(", "), settings: own }]),
  );
}

/**
 * @param {Items} before
 * @param {Items} after
 * @returns {Change[]}
 */
function ofItems(before, after) {
  /** @type {(items: Items, others: Items, kind: "added" | "removed", verb: string) => Change[]} */
  const onlyIn = (items, others, kind, verb) =>
    [...items]
      .filter(([name]) => !others.has(name))
      .map(([name, { note }]) => ({ kind, subject: `${verb} ${name}${note && ` (${note})`}` }));
  return [
    ...onlyIn(after, before, "added", "Added"),
    ...onlyIn(before, after, "removed", "Removed"),
    ...[...after].flatMap(([name, { settings }]) => {
      const old = before.get(name);
      return old ? ofSettings(old.settings, settings, ` of ${name}`) : [];
    }),
  ];
}

/**
 * @param {object} before
 * @param {object} after
 * @param {string} owner
 * @returns {Change[]}
 */
function ofSettings(before, after, owner) {
  const [old, own] = [before, after].map((message) => new Map(fieldsOf(message, [])));
  return [...new Set([...old.keys(), ...own.keys()])].sort().flatMap((path) => {
    const [from, to] = [old.get(path), own.get(path)];
    if (from?.exact === to?.exact) return [];
    const subject = `\`${path}\`${owner}`;
    if ([from, to].some((side) => side && side.shown === undefined)) {
      return { kind: "changed", subject: `${subject} changed, and is not shown since it may be a secret` };
    }
    // Rounding or hiding may have made two values look the same.
    if (from?.shown === to?.shown)
      return { kind: "changed", subject: `${subject} changed in a part that is not shown` };
    return { kind: "changed", subject, before: from?.shown, after: to?.shown };
  });
}

/** @typedef {[path: string, value: {shown: string | undefined, exact: string}]} Setting A secret is not `shown`. */

/** @type {(path: string[], shown: string | undefined, value: unknown) => Setting} */
const setting = (path, shown, value) => [path.join("."), { shown, exact: JSON.stringify(value) }];

/**
 * @param {object} message
 * @param {string[]} parent
 * @returns {Setting[]}
 */
function fieldsOf(message, parent) {
  return Object.entries(message).flatMap(([field, value]) => {
    const path = UNNAMED.includes(field) ? parent : [...parent, fileKey(field)];
    if (AS_WRITTEN.includes(field)) return valuesOf(value, path, field !== "config");
    if (field === "forEach") {
      const labels = labelList(value.labels);
      return [setting(path, labels || "every site", labels)];
    }
    if (field === "files") {
      return Object.entries(value).map(([name, file]) =>
        setting([...path, name], `sha256 ${file.sha256.slice(0, 8)}${file.executable ? ", executable" : ""}`, file),
      );
    }
    if (Array.isArray(value)) return value.length > 0 ? [setting(path, value.join("; "), value)] : [];
    if (typeof value === "object") {
      const fields = fieldsOf(value, path);
      return fields.length === 0 && field === "shedding" ? [setting(path, "true", true)] : fields;
    }
    const isUnset = value === "" || /_UNSPECIFIED$/.test(value) || (value === 0 && ZERO_IF_UNSET.includes(field));
    return isUnset ? [] : [setting(path, withUnit(field, value), value)];
  });
}

/** @param {string} field */
function fileKey(field) {
  const bare = field.replace(/(Seconds|Bytes|Millicores)$/, "");
  return FILE_KEYS.get(field) ?? bare.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
}

/**
 * @param {string} field
 * @param {string | number | boolean} value
 */
function withUnit(field, value) {
  if (typeof value === "string") {
    const [prefix] = ENUM_PREFIX.exec(value) ?? [];
    return prefix ? enumName(value, prefix) : value;
  }
  if (typeof value === "boolean") return String(value);
  if (field.endsWith("Seconds")) return duration(value);
  if (/millicores$/i.test(field)) return millicores(value);
  if (!field.endsWith("Bytes")) return String(value);
  const power = [3, 2, 1].find((power) => value > 0 && value % 1024 ** power === 0) ?? 0;
  return `${value / 1024 ** power} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/**
 * @param {unknown} value
 * @param {string[]} path
 * @param {boolean} isPublic
 * @returns {Setting[]}
 */
function valuesOf(value, path, isPublic) {
  if (isMapping(value) && !isReference(value)) {
    return Object.entries(value).flatMap(([key, inner]) => valuesOf(inner, [...path, key], isPublic));
  }
  const isSecret = !isPublic && !isReference(value) && path.some((key) => SECRET_NAME.test(key));
  const shown = withoutSecrets(value);
  return [
    setting(path, isSecret ? undefined : typeof shown === "string" && shown ? shown : JSON.stringify(shown), value),
  ];
}

/**
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
function isMapping(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/**
 * Whether it only says where a secret is.
 * @param {unknown} value
 */
function isReference(value) {
  return isMapping(value) && ["env", "file"].includes(Object.keys(value).join());
}

/**
 * @param {unknown} value
 * @returns {unknown}
 */
function withoutSecrets(value) {
  if (isReference(value)) return value;
  if (isMapping(value)) {
    const hide = Object.entries(value).map(([key, inner]) => [
      key,
      SECRET_NAME.test(key) && !isReference(inner) ? HIDDEN : withoutSecrets(inner),
    ]);
    return Object.fromEntries(hide);
  }
  if (Array.isArray(value)) {
    /** @param {unknown} word */
    const takesSecret = (word) => typeof word === "string" && /^-[\w-]+$/.test(word) && SECRET_NAME.test(word);
    return value.map((item, index) => (takesSecret(value[index - 1]) ? HIDDEN : withoutSecrets(item)));
  }
  if (typeof value !== "string") return value;
  // The address of a webhook is often its password, so only a URL's host is shown.
  return value
    .replace(/(\w:\/\/)[^\s/]*@/g, `$1${HIDDEN}@`)
    .replace(/(https?:\/\/[^\s/?#]+[/?#])\S+/gi, `$1${HIDDEN}`)
    .replace(/([\w-]+)=(?!=)[^\s&;]+/g, (pair, name) => (SECRET_NAME.test(name) ? `${name}=${HIDDEN}` : pair));
}
