import { ApiError } from "./api.js";
import { redrawAll } from "./views.js";

const LONGEST_RETRY_MS = 2000;

/**
 * A value that is fetched again and again: one request at a time, and none while the tab is hidden.
 * After a failure it keeps its last value.
 * @template Value
 */
export class Feed {
  /** @type {Value | undefined} */
  value;
  /** @type {ApiError | undefined} */
  error;
  /** @type {Date | undefined} */
  updated;

  #fetchValue;
  #pauseMs;
  #retryMs;
  #stopped = new AbortController();
  #isFetching = false;
  /** @type {number | undefined} */
  #timer;

  /**
   * @param {(signal: AbortSignal) => Promise<Value>} fetchValue
   * @param {(value: Value | undefined) => number} pauseMs
   * @param {number} [retryMs] The longest pause after a failure.
   */
  constructor(fetchValue, pauseMs, retryMs = LONGEST_RETRY_MS) {
    this.#fetchValue = fetchValue;
    this.#pauseMs = pauseMs;
    this.#retryMs = retryMs;
    document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.#stopped.signal });
    queueMicrotask(() => this.refresh());
  }

  async refresh() {
    const { signal } = this.#stopped;
    if (this.#isFetching || signal.aborted || document.hidden) return;
    clearTimeout(this.#timer);
    this.#isFetching = true;
    try {
      this.value = await this.#fetchValue(signal);
      this.error = undefined;
      this.updated = new Date();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      this.error = error;
    } finally {
      this.#isFetching = false;
      const pause = Math.min(this.#pauseMs(this.value), this.error ? this.#retryMs : Infinity);
      this.#timer = setTimeout(() => this.refresh(), pause);
      redrawAll();
    }
  }

  stop() {
    this.#stopped.abort();
    clearTimeout(this.#timer);
  }
}
