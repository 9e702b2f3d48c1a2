"""Priorities together with shedding under overload, which Shahid (2023) leaves as future work."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean

import days
import markdown
import scenarios
import simulated
from simulated import PRIORITIES, Run, late_by_priority
from weir import Weir

POLICIES = {
    "fifo": ("--scheduler", "fifo"),
    "micro-batch:10": ("--scheduler", "micro-batch:10"),
    "priority": ("--scheduler", "priority"),
    "priority, shedding": ("--scheduler", "priority", "--shedding"),
}
# The events a second that the gateway's one core can serve. Loads are multiples of it.
CAPACITY = 2000
INTERVAL_SECONDS = 10
# The calm is long enough for the policies that drop nothing to work off their backlog.
CALM, SURGE = 0.6, 2.0
SURGE_STARTS, SURGE_ENDS, PASSING_MINUTES = 5, 10, 35


@dataclass(frozen=True)
class Results:
    seeds: int
    minutes: int
    # A run for each seed: by load and policy, and by policy.
    lasting: dict[float, dict[str, list[Run]]]
    passing: dict[str, list[Run]]


def measure(binary: Weir, quick: bool) -> Results:
    seeds, minutes = (1, 5) if quick else (3, 30)
    loads = (0.8, 1.5, 3.0) if quick else (0.6, 0.8, 0.9, 1.0, 1.2, 1.5, 2.0, 2.25, 2.5, 3.0)

    def under(shape: list[float]) -> dict[str, list[Run]]:
        return {
            name: [_simulate(binary, shape, seed, *options) for seed in range(seeds)]
            for name, options in POLICIES.items()
        }

    surge = [SURGE if SURGE_STARTS <= at < SURGE_ENDS else CALM for at in range(PASSING_MINUTES)]
    with ThreadPoolExecutor(2) as pool:
        passing, *lasting = pool.map(under, [surge, *([load] * minutes for load in loads)])
    return Results(seeds, minutes, dict(zip(loads, lasting, strict=True)), passing)


def shed(runs: list[Run]) -> float:
    return 100 * fmean(run["shed_share"] for run in runs)


def excess(load: float) -> float:
    """The percent of events that no policy can serve."""
    return 100 * max(0, 1 - 1 / load)


def intervals(run: Run) -> list[Run]:
    series: list[Run] = run["pipelines"][0]["intervals"]
    return series


def report(results: Results) -> Iterator[str]:
    def late(runs: list[Run]) -> str:
        return " / ".join(f"{share:.1f}" for share in late_by_priority(runs))

    order = " / ".join(PRIORITIES)
    yield "### Shedding under overload\n"
    yield (
        "All figures are simulated, and the thesis has none to set beside them. One pipeline has "
        f"a gateway whose core serves {CAPACITY:,} events a second, of which {simulated.HIGH:.0%} "
        f"are `high` and {simulated.LOW:.0%} `low`. Each priority has an objective of 200 ms, and "
        f"an interval is {INTERVAL_SECONDS} s. Only `low` may be shed, and lateness covers only "
        f"the events that arrive. Seeds: {results.seeds}.\n"
    )
    yield (
        f"**A lasting load**, for {results.minutes} minutes. Late intervals in percent, as {order}."
        " Then the percent of events that the last policy sheds, and that exceed the capacity:\n"
    )
    *_, with_shedding = POLICIES
    rows = [
        [
            f"{load:g}",
            *map(late, of.values()),
            f"{shed(of[with_shedding]):.1f}",
            f"{excess(load):.1f}",
        ]
        for load, of in results.lasting.items()
    ]
    yield markdown.table(["load / capacity", *POLICIES, "shed", "excess"], rows)
    yield (
        f"**A passing overload.** The load is {CALM:g} of the capacity for {PASSING_MINUTES} "
        f"minutes, but {SURGE:g} times it for {SURGE_ENDS - SURGE_STARTS} of them. Recovery is "
        "from the overload's end until a minute begins in which every priority is on time. It "
        "and the p95 are the worst seed's:\n"
    )
    rows = [
        [name, late(runs), f"{shed(runs):.1f}", _worst_p95(runs), _recovery(runs)]
        for name, runs in results.passing.items()
    ]
    yield markdown.table(
        ["policy", f"late (%), {order}", "shed (%)", "worst p95", "recovery"], rows
    )


def _simulate(binary: Weir, shape: list[float], seed: int, *options: str) -> Run:
    # The simulator scales a trace so that its mean is the source's rate.
    scenario = simulated.one_pipeline(1, CAPACITY * fmean(shape), 1e6 / CAPACITY)
    with scenarios.written(scenario) as path:
        runs: list[Run] = binary.json(
            *("simulate", str(path), *days.trace_options({"read": shape}, path.parent)),
            *(*simulated.MIX, *simulated.CLUMPS, "--interval", f"{INTERVAL_SECONDS}s"),
            *("--seed", str(seed), "--series", *options),
        )["runs"]
    return runs[0]


def _worst_p95(runs: list[Run]) -> str:
    return f"{max(each['p95_ms'] or 0 for run in runs for each in intervals(run)) / 1e3:,.1f} s"


def _recovery(runs: list[Run]) -> str:
    minute = 60 // INTERVAL_SECONDS
    waits = []
    for run in runs:
        late = [each["late"] for each in intervals(run)[SURGE_ENDS * minute :]]
        calm = [at for at in range(len(late) - minute + 1) if not any(late[at : at + minute])]
        if not calm:
            return "not within the run"
        waits.append(calm[0] * INTERVAL_SECONDS)
    return f"{max(waits):,} s"
