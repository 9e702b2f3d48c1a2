import { breakdownView } from "./breakdown.js";
import { cpuView } from "./cpu-chart.js";
import { decisionView } from "./decision-panel.js";
import { connectionView, fleetView } from "./header.js";
import { troubledFirst } from "./health.js";
import { latencyView } from "./latency-chart.js";
import { mapView } from "./map.js";
import { pickerView } from "./picker.js";
import { currentRoute, linkTo } from "./route.js";
import { show, store } from "./store.js";
import { summaryView } from "./summary.js";
import { timelineView } from "./timeline.js";
import { tunerView } from "./tuner-chart.js";
import { afterEachUpdate, mount } from "./views.js";

mount("picker", pickerView);
mount("fleet", fleetView);
mount("connection", connectionView);
mount("summary", summaryView);
mount("map", mapView);
mount("latency", latencyView);
mount("cpu", cpuView);
mount("breakdown", breakdownView);
mount("tuner", tunerView);
mount("timeline", timelineView);
const panel = mount("decision", decisionView);

/** @type {Element | null} Where focus goes back to when the panel closes. */
let opener = null;

function followRoute() {
  const route = currentRoute();
  const previous = store.opened?.id ?? "";
  const focused = document.activeElement;
  show(route);
  document.title = route.pipeline ? `${route.pipeline} · Weir` : "Weir";
  panel.hidden = !route.decision;
  if (route.decision === previous) return;
  if (route.decision) {
    if (!panel.contains(focused)) opener = focused;
    panel.scrollTop = 0;
    panel.focus({ preventScroll: true });
  } else if (opener instanceof HTMLElement || opener instanceof SVGElement) {
    opener.focus({ preventScroll: true });
  }
}

/** An address without a pipeline gets that of its decision, or else the one that most needs a look. */
function chooseMissingPipeline() {
  const { pipeline, decision } = currentRoute();
  if (pipeline) return;
  const chosen =
    decision && !store.opened?.feed.error
      ? store.opened?.feed.value?.decision.pipeline
      : troubledFirst(store.pipelines.value ?? [])[0]?.deployment.pipeline.name;
  if (!chosen) return;
  history.replaceState(null, "", linkTo(chosen, decision));
  followRoute();
}

afterEachUpdate(() => {
  chooseMissingPipeline();
  document.body.classList.toggle("is-stale", store.selection.status.error !== undefined);
  document.body.classList.toggle("has-pipeline", store.selection.pipeline !== undefined);
});
addEventListener("hashchange", followRoute);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.defaultPrevented && store.opened) location.hash = linkTo(store.selection.name);
});
followRoute();
