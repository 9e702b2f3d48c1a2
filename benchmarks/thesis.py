"""The experiments in chapter IV of Shahid (2023), simulated on generated loads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean

import days
import markdown
import published
import scenarios
import simulated
from simulated import MIX, PRIORITIES, THESIS_STRATEGIES, Run, Runs, late_by_priority
from weir import Weir

BO, *BASELINES = THESIS_STRATEGIES
STRATEGIES = "safe-bo", *THESIS_STRATEGIES
SCHEDULERS = "fifo", "micro-batch:10", "priority"
BATCHES = 10, 20, 100
# The rate is the thesis's 90,000 tuples a minute. It gives no cost, so this is the day's ETL.
_STATIC = simulated.one_pipeline(cores=4, rate=1500, microseconds=400)


@dataclass(frozen=True)
class Results:
    seeds: int
    static_minutes: int
    dynamic_minutes: int
    # Both are by scheduler.
    static: dict[str, Runs]
    dynamic: dict[str, Runs]

    def improvement(self, scheduler: str, baseline: str) -> float | None:
        runs = self.dynamic[scheduler]
        return _less(*(fmean(run["late_share"] for run in runs[name]) for name in (BO, baseline)))

    def late_with_batches(self, size: int) -> list[float]:
        return late_by_priority(self.dynamic[f"micro-batch:{size}"][BO])

    def small_batches_gain(self) -> list[float | None]:
        small, large = (self.late_with_batches(size) for size in (BATCHES[0], BATCHES[-1]))
        return list(map(_less, small, large))


def measure(binary: Weir, quick: bool) -> Results:
    seeds, static_minutes, dynamic_minutes = (1, 20, 30) if quick else (2, 120, days.MINUTES)
    loads = [days.generated(seed) for seed in range(seeds)]

    def static(scheduler: str) -> Runs:
        steady = [{"read": load["steady"][:static_minutes]} for load in loads]
        with scenarios.written(_STATIC) as path:
            return simulated.tuned(binary, path, steady, STRATEGIES, *MIX, "--scheduler", scheduler)

    def dynamic(scheduler: str) -> Runs:
        # The thesis tries other batch sizes only under BO.
        strategies = STRATEGIES if scheduler in SCHEDULERS else [BO]
        options = *MIX, "--scheduler", scheduler, "--duration", f"{dynamic_minutes}min"
        return simulated.gateway_days(binary, loads, strategies, *options)

    schedulers = *SCHEDULERS, *(f"micro-batch:{size}" for size in BATCHES[1:])
    with ThreadPoolExecutor(2) as pool:
        static_runs = dict(zip(SCHEDULERS, pool.map(static, SCHEDULERS), strict=True))
        dynamic_runs = dict(zip(schedulers, pool.map(dynamic, schedulers), strict=True))
    return Results(seeds, static_minutes, dynamic_minutes, static_runs, dynamic_runs)


def report(results: Results) -> Iterator[str]:
    def late(runs: dict[str, Runs], split: Callable[[list[Run]], list[float]]) -> _Cell:
        return lambda scheduler, strategy: _joined(split(runs[scheduler][strategy]), 1)

    def improvement(scheduler: str, baseline: str) -> str:
        return _joined([results.improvement(scheduler, baseline)], 0)

    pipelines = [pipeline["name"] for pipeline in results.dynamic["fifo"][BO][0]["pipelines"]]
    yield "### The thesis's experiments\n"
    yield (
        f"Weir's rows are simulated, with {simulated.HIGH:.0%} of events `high` and "
        f"{simulated.LOW:.0%} `low`. Seeds: {results.seeds}. The thesis ran Storm on other loads, "
        f"so only the order of the strategies can be compared. Its BO is `{BO}`.\n"
    )
    yield (
        f"**Static load.** One pipeline takes 90,000 events a minute for {results.static_minutes} "
        f"minutes. Late intervals in percent, as {' / '.join(PRIORITIES)}:\n"
    )
    yield _beside(STRATEGIES, late(results.static, late_by_priority), published.BY_PRIORITY)
    yield (
        f"**Dynamic load.** Four pipelines share a gateway for {results.dynamic_minutes:,} "
        f"minutes. Late intervals in percent, as {' / '.join(pipelines)} here, and as "
        f"{' / '.join(published.APPLICATIONS)} in the thesis, whose BO is exploring:\n"
    )
    yield _beside(STRATEGIES, late(results.dynamic, _late_by_pipeline), published.BY_APPLICATION)
    most = ", ".join(f"{late:g} for `{name}`" for name, late in published.MOST_LATE.items())
    yield (
        f"The same runs as {' / '.join(PRIORITIES)}. For BO with micro-batches, the thesis's text "
        f"gives at most {most}:\n"
    )
    yield _beside(STRATEGIES, late(results.dynamic, late_by_priority), {})
    yield (
        f"By how many percent `{BO}` is late less often in them. The thesis's figures are for "
        "exploration / exploitation:\n"
    )
    yield _beside(BASELINES, improvement, published.IMPROVEMENT)
    yield f"**Batch size.** Late intervals in percent, under `{BO}` and the dynamic load:\n"
    yield _batch_table(results)


_Cell = Callable[[str, str], str]


def _beside(strategies: Sequence[str], cell: _Cell, tables: dict[str, published.Table]) -> str:
    rows = []
    for scheduler in SCHEDULERS:
        rows.append([f"`{scheduler}`", *(cell(scheduler, name) for name in strategies)])
        if table := tables.get(scheduler):
            theirs = (table.by_strategy.get(name, ()) for name in strategies)
            cells = (" / ".join(f"{figure:g}" for figure in figures) for figures in theirs)
            rows.append([f"the thesis, Table {table.number}", *cells])
    return markdown.table(["scheduler", *(f"`{name}`" for name in strategies)], rows)


def _batch_table(results: Results) -> str:
    rows = [
        [f"batches of {size}", *(f"{late:.1f}" for late in results.late_with_batches(size))]
        for size in BATCHES
    ]
    gain = f"percent less with {BATCHES[0]} than with {BATCHES[-1]}"
    rows.append([gain, *(_joined([less], 0) for less in results.small_batches_gain())])
    theirs = (str(published.SMALL_BATCHES.get(name, "never late")) for name in PRIORITIES)
    rows.append(["the same in the thesis", *theirs])
    return markdown.table(["", *(f"`{name}`" for name in PRIORITIES)], rows)


def _late_by_pipeline(runs: list[Run]) -> list[float]:
    pipelines = zip(*(run["pipelines"] for run in runs), strict=True)
    return [100 * fmean(pipeline["late_share"] for pipeline in same) for same in pipelines]


def _less(own: float, other: float) -> float | None:
    return 100 * (1 - own / other) if other else None


def _joined(figures: Iterable[float | None], digits: int) -> str:
    return " / ".join("-" if figure is None else f"{figure:z.{digits}f}" for figure in figures)
