// A move often takes less time than lies between two polls. So the map notices that an operator's
// node has changed, slides it there, and leaves a trail for a while.

const SLIDE_MS = 1100;
// The fade in map.css lasts as long.
const TRAIL_MS = 12_000;

const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");

export class Motion {
  #uid = "";
  /** @type {Map<string, string>} */
  #nodes = new Map();
  /** @type {Map<string, {operator: string, node: string, since: number}>} */
  #trails = new Map();
  /** @type {Map<string, {from: number, to: number, since: number}>} */
  #slides = new Map();
  #now = 0;

  /**
   * Starts a frame.
   * @param {Api.Deployment | undefined} deployment
   */
  observe(deployment) {
    this.#now = performance.now();
    if ((deployment?.uid ?? "") !== this.#uid) {
      this.#uid = deployment?.uid ?? "";
      for (const memory of [this.#nodes, this.#trails, this.#slides]) memory.clear();
    }
    const nodes = new Map(Object.entries(deployment?.operators ?? {}).map(([name, { node }]) => [name, node]));
    for (const [operator, node] of nodes) {
      const before = this.#nodes.get(operator) ?? node;
      if (before !== node) this.#trails.set(operator, { operator, node: before, since: this.#now });
    }
    for (const [operator, { since }] of this.#trails) {
      if (!nodes.has(operator) || this.#now - since > TRAIL_MS) this.#trails.delete(operator);
    }
    this.#nodes = nodes;
  }

  /** The nodes that operators have lately left. */
  get trails() {
    return [...this.#trails.values()];
  }

  get isSliding() {
    return [...this.#slides.values()].some(({ from, to, since }) => from !== to && this.#now - since < SLIDE_MS);
  }

  /**
   * Where to draw an operator that belongs at `target`. Only one that has moved slides.
   * @param {string} operator
   * @param {number} target
   */
  heightOf(operator, target) {
    let slide = this.#slides.get(operator);
    if (slide?.to !== target) {
      const hasJustMoved = this.#trails.get(operator)?.since === this.#now;
      const from = slide && hasJustMoved && !reducedMotion.matches ? this.#along(slide) : target;
      slide = { from, to: target, since: this.#now };
      this.#slides.set(operator, slide);
    }
    return this.#along(slide);
  }

  /** @param {{from: number, to: number, since: number}} slide */
  #along({ from, to, since }) {
    const progress = Math.min(1, (this.#now - since) / SLIDE_MS);
    return from + ((to - from) * (1 - Math.cos(Math.PI * progress))) / 2;
  }
}
