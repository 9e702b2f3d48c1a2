// Chooses how far back the charts over time go.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { CHART_PERIODS, linkToCharts } from "./route.js";
import { store } from "./store.js";

export function chartPeriodView() {
  const { chartPeriod, charted, history } = store.selection;
  const [step, interval] = [charted, history].map((feed) => feed?.value?.intervalSeconds);
  return [
    step !== undefined &&
      interval !== undefined &&
      step > interval &&
      h(
        "p",
        { class: "subtitle" },
        `Worst latency and mean CPU of each ${step < 3600 ? `${step / 60} min` : duration(step)}`,
      ),
    h(
      "div",
      { class: "segments", role: "group", "aria-label": "Period of the charts" },
      [undefined, ...CHART_PERIODS].map((period) =>
        h(
          "button",
          { "aria-pressed": String(period === chartPeriod), onclick: () => (location.hash = linkToCharts(period)) },
          period?.label ?? "240 intervals",
        ),
      ),
    ),
  ];
}
