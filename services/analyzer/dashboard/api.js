// The analyzer's read-only methods, as proto3 JSON over HTTP.

const TIMEOUT_MS = 8000;
const UNREACHABLE = "Unreachable";
const REFUSALS = new Map([
  [401, "Unauthenticated"],
  [403, "PermissionDenied"],
]);

export class ApiError extends Error {
  /**
   * @param {string} code A gRPC status such as `NotFound`, or `Unreachable` without an answer.
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  get isUnreachable() {
    return this.code === UNREACHABLE;
  }

  get isNotFound() {
    return this.code === "NotFound";
  }

  get isRefusal() {
    return [...REFUSALS.values()].includes(this.code);
  }
}

/**
 * @template {keyof Api.Methods} Method
 * @param {Method} method
 * @param {Api.Methods[Method]["request"]} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<Api.Methods[Method]["response"]>}
 */
export async function call(method, request, signal) {
  const timeout = AbortSignal.timeout(TIMEOUT_MS);
  const url = `api/${method}?request=${encodeURIComponent(JSON.stringify(request))}`;
  let response, text;
  try {
    response = await fetch(url, { cache: "no-store", signal: signal ? AbortSignal.any([signal, timeout]) : timeout });
    text = await response.text();
  } catch {
    throw new ApiError(UNREACHABLE, timeout.aborted ? "it does not answer" : "the connection failed");
  }
  const body = parse(text);
  if (response.ok && body) return body;
  if (body?.code) throw new ApiError(String(body.code), String(body.message));
  // Who may not read pages at all is told so in plain text.
  const refusal = REFUSALS.get(response.status);
  const isPlain = response.headers.get("content-type")?.startsWith("text/plain");
  if (refusal) throw new ApiError(refusal, (isPlain && text.trim()) || `HTTP status ${response.status}`);
  throw new ApiError(UNREACHABLE, `something else answered, with HTTP status ${response.status}`);
}

/** Whether the analyzer has a provider to sign in with. Then `/login` redirects, which begins nothing unless followed. */
export async function offersSignIn() {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const { type, status } = await fetch("login", { cache: "no-store", redirect: "manual", signal });
    if (status < 500) return type === "opaqueredirect";
  } catch {
    // It is asked again, as after a status of 5xx.
  }
  throw new ApiError(UNREACHABLE, "it does not answer");
}

/**
 * Reads a proto map. Its keys are users' names, and `constructor` is a valid one.
 * @template Value
 * @param {Record<string, Value> | undefined} map
 * @param {string} key
 */
export function entry(map, key) {
  return map && Object.hasOwn(map, key) ? map[key] : undefined;
}

/** @param {string} text */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
