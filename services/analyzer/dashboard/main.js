import { attentionView } from "./attention-list.js";
import { breakdownView } from "./breakdown.js";
import { chartPeriodView } from "./chart-period.js";
import { cpuView } from "./cpu-chart.js";
import { decisionView } from "./decision-panel.js";
import { connectionView, fleetView, identityView, viewsView } from "./header.js";
import { instancesView } from "./instance-grid.js";
import { latencyView } from "./latency-chart.js";
import { mapView } from "./map.js";
import { overview } from "./overview.js";
import { pickerView } from "./picker.js";
import { plainRevisionsView, revisionsView } from "./revision-list.js";
import { rolloutView } from "./rollout-card.js";
import { addressOf, currentRoute, linkToDecision } from "./route.js";
import { savingsView } from "./savings.js";
import { failingFeed, show, store } from "./store.js";
import { summaryView } from "./summary.js";
import { timelineView } from "./timeline.js";
import { tunerView } from "./tuner-chart.js";
import { afterEachUpdate, mount } from "./views.js";

mount("picker", pickerView);
mount("views", viewsView);
mount("fleet", fleetView);
mount("identity", identityView);
mount("connection", connectionView);
mount("summary", summaryView);
mount("rollout", rolloutView);
mount("revisions", revisionsView);
mount("attention", attentionView);
mount("instances", instancesView);
mount("map", mapView);
mount("chart-period", chartPeriodView);
mount("latency", latencyView);
mount("cpu", cpuView);
mount("breakdown", breakdownView);
mount("tuner", tunerView);
mount("plain-revisions", plainRevisionsView);
mount("savings", savingsView);
mount("timeline", timelineView);
const panel = mount("decision", decisionView);

/** @type {Element | null} Where focus goes back to when the panel closes. */
let opener = null;
/** Whether the view has changed, and may take away the element that has the focus. */
let mayLoseFocus = false;

function followRoute() {
  const route = currentRoute();
  const previous = store.opened?.id ?? "";
  const focused = document.activeElement;
  const { selection } = store;
  show(route);
  if (store.selection !== selection) {
    // A link far down in one view leads to the top of the next.
    for (const pane of [window, document.querySelector("main")]) pane?.scrollTo(0, 0);
    mayLoseFocus ||= focused !== document.body;
  }
  document.title = [route.period && "Savings", route.pipeline, "Weir"].filter(Boolean).join(" · ");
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
  const { pipeline, decision, period } = currentRoute();
  // Savings without a pipeline are those of the fleet.
  if (pipeline || period) return;
  const chosen =
    decision && !store.opened?.feed.error
      ? store.opened?.feed.value?.decision.pipeline
      : overview.value?.pipelines[0]?.name;
  if (!chosen) return;
  history.replaceState(null, "", addressOf({ pipeline: chosen, decision }));
  followRoute();
}

/** The keyboard goes on from the new view's heading, if the link that led there has gone with the old view. */
function keepFocus() {
  const heading = document.querySelector(store.savings ? "#savings h2" : "#summary h2");
  if (!mayLoseFocus || !(heading instanceof HTMLElement)) return;
  mayLoseFocus = false;
  const focused = document.activeElement;
  if (focused !== document.body && focused?.checkVisibility({ visibilityProperty: true })) return;
  heading.tabIndex = -1;
  heading.focus({ preventScroll: true });
}

afterEachUpdate(() => {
  chooseMissingPipeline();
  document.body.classList.toggle("is-stale", failingFeed() !== undefined);
  document.body.classList.toggle("shows-savings", store.savings !== undefined);
  document.body.classList.toggle("is-stamped", store.selection.stamped !== undefined);
  document.body.classList.toggle("has-pipeline", store.selection.pipeline !== undefined);
  keepFocus();
});
addEventListener("hashchange", followRoute);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.defaultPrevented && store.opened) location.hash = linkToDecision("");
});
followRoute();
