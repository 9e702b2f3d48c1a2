import { ApiError, call } from "./api.js";
import { Feed } from "./feed.js";
import { redrawAll } from "./views.js";

const PAGE_SIZE = 50;
const POLL_MS = 1000;
// A tab that is left open must not grow without end.
const MOST_UNASKED = 500;

/** A pipeline's decisions, newest first: the newest page is polled, and older ones are added on demand. */
export class DecisionLog {
  /** @type {Api.Decision[]} */
  decisions = [];
  isLoadingOlder = false;
  /** @type {ApiError | undefined} */
  olderError;

  #request;
  #olderToken = "";
  #mostKept = MOST_UNASKED;

  /**
   * @param {string} pipeline
   * @param {Api.DecisionFilter} filter
   */
  constructor(pipeline, filter) {
    this.#request = { pipeline, filter, pageSize: PAGE_SIZE };
    this.feed = new Feed(
      async (signal) => this.#takeNewest(await call("ListDecisions", this.#request, signal)),
      () => POLL_MS,
    );
  }

  get hasOlder() {
    return this.#olderToken !== "";
  }

  async loadOlder() {
    if (this.isLoadingOlder || !this.hasOlder) return;
    const pageToken = this.#olderToken;
    this.isLoadingOlder = true;
    this.olderError = undefined;
    redrawAll();
    try {
      const page = await call("ListDecisions", { ...this.#request, pageToken });
      if (pageToken !== this.#olderToken) return;
      this.decisions = [...this.decisions, ...page.decisions];
      this.#olderToken = page.nextPageToken;
      this.#mostKept = this.decisions.length + MOST_UNASKED;
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      this.olderError = error;
    } finally {
      this.isLoadingOlder = false;
      redrawAll();
    }
  }

  /**
   * Takes a newer state of a decision, which may lie beyond the page that is polled.
   * @param {Api.Decision} decision
   */
  revise(decision) {
    this.decisions = this.decisions.map((known) => (known.id === decision.id ? decision : known));
  }

  /** @param {Api.DecisionPage} page */
  #takeNewest(page) {
    const oldest = page.decisions.at(-1);
    const overlap = this.decisions.findIndex(({ id, time }) => id === oldest?.id && time === oldest.time);
    // Without an overlap, some decisions in between would be missing.
    const joinsUp = overlap >= 0 && page.nextPageToken !== "" && this.decisions.length <= this.#mostKept;
    this.decisions = [...page.decisions, ...(joinsUp ? this.decisions.slice(overlap + 1) : [])];
    if (!joinsUp) this.#olderToken = page.nextPageToken;
    return page;
  }
}
