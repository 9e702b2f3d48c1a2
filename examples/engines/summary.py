"""An example's measured figures, with the keys and the table of `weir demo`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, median

import quantities
from local_weir import Json
from story import Sample, Story

_ROWS: list[tuple[str, str, Callable[[float], str]]] = [
    ("load", "events_per_second", lambda load: f"{quantities.number(load)} events/s"),
    ("p95 latency", "p95_ms", quantities.duration),
    ("WAN traffic", "wan_bytes_per_s", lambda rate: f"{quantities.size(rate)}/s"),
    ("CPU limits", "limit_millicores", "{:.0f}m".format),
    ("CPU used", "used_millicores", "{:.0f}m".format),
]


@dataclass(frozen=True)
class Verdict:
    """Of the job's output."""

    events_in: int
    events_out: int
    lost: int
    duplicated: int
    reordered: int

    def is_exact(self) -> bool:
        return self.events_out > 0 and self.lost + self.duplicated + self.reordered == 0


@dataclass(frozen=True)
class Summary:
    text: str
    json: Json
    succeeded: bool


def _figures(samples: Sequence[Sample]) -> dict[str, float | None]:
    """Over the last three samples, when the loop has had the most time to act."""
    last = samples[-3:]
    if not last:
        return {key: None for _, key, _ in _ROWS}

    def of_workers(key: str) -> float:
        return fmean(sum(worker[key] or 0 for worker in own.status["workers"]) for own in last)

    return {
        "events_per_second": fmean(own.status["offered_per_second"] or 0 for own in last),
        # Status gives no histograms to merge.
        "p95_ms": median(own.status["p95_ms"] for own in last),
        "wan_bytes_per_s": fmean(own.wan_bytes_per_second for own in last),
        "limit_millicores": of_workers("limit_millicores") or None,
        "used_millicores": of_workers("used_millicores"),
    }


def summarise(
    story: Story,
    before: Sequence[Sample],
    after: Sequence[Sample],
    surge: Sequence[Sample],
    verdict: Verdict,
    results: str,
) -> Summary:
    """`results` is a word for what the job puts out."""
    story.tell_decisions()
    stretches = {"before": _figures(before), "after": _figures(after), "surge": _figures(surge)}
    rows = [["", "BEFORE", "AFTER THE MOVE", "UNDER THE SURGE"]]
    for name, key, show in _ROWS:
        values = (figures[key] for figures in stretches.values())
        rows.append([name, *("-" if value is None else show(value) for value in values)])
    moves = sum(not move["error"] for own in story.decisions for move in own["migrations"])
    limits = sum(len(own["limits"]) for own in story.decisions if own["outcome"] == "done")
    text = (
        f"\n{quantities.table(rows)}\n"
        f"{verdict.events_in} events in and {verdict.events_out} {results} out: "
        f"{verdict.lost} lost, {verdict.duplicated} duplicated, {verdict.reordered} out of order.\n"
        f"The loop moved {moves} operators and changed {limits} CPU limits."
    )
    if not story.was_limited:
        text += "\nNo cgroup could limit the JVMs, so nothing was tuned. Run it as root for that."
    enforcement = story.weir.greeting["nodes"][0]["enforcement"]
    document = {
        **asdict(verdict),
        "migrations": moves,
        "limit_changes": limits,
        "enforcement": enforcement if story.was_limited else "none",
        "links": "loopback",
        **stretches,
        "decisions": story.decisions,
    }
    return Summary(text, document, verdict.is_exact())
