#!/usr/bin/env python3
"""Simulated days under each strategy and scheduler. Exits 1 if the default misses a target."""

import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import days
import markdown
import mm1
import weir
from days import Day
from weir import Weir

SCENARIO = Path(__file__).parent.parent / "examples/gateway-day.yaml"
MOST_LATE, MOST_CPU = 0.01, 1.15
COMPARED = "vrebalance", "hill-climb:200", "hill-climb:50", "static:400", "static:4000"
STRATEGIES = "safe-bo", "queueing", *COMPARED, "vrebalance:pi", "vrebalance:lcb", "usage-percentile"
SCHEDULERS = "fifo", "micro-batch:10", "micro-batch:20", "micro-batch:100", "priority"
PRIORITIES = "low", "medium", "high"

# By strategy, a run for each seed.
Runs = dict[str, list[dict[str, Any]]]


def simulate(binary: Weir, all_days: list[Day], strategies: Iterable[str], *options: str) -> Runs:
    runs: Runs = {}
    for seed, day in enumerate(all_days):
        with tempfile.TemporaryDirectory() as folder:
            # Events arrive ten at a time, as in the thesis.
            report = binary.json(
                *("simulate", str(SCENARIO), *days.trace_options(day, Path(folder))),
                *("--tuner-only", "--clump", "10", "--seed", str(seed), *options),
                *(f"--drift={name}={days.DRIFT}" for name in ("drifting", "drifting-model")),
                *("--strategy", ",".join(strategies)),
            )
        for run in report["runs"]:
            runs.setdefault(run["strategy"], []).append(run)
    return runs


def compare_strategies(binary: Weir, sets: dict[str, list[Day]]) -> list[str]:
    columns: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for name, all_days in sets.items():
        runs = simulate(binary, all_days, [*STRATEGIES, "hindsight"])
        columns[f"token bucket, {name}"] = {
            strategy: [(run["late_share"], run["over_hindsight"]) for run in runs[strategy]]
            for strategy in STRATEGIES
        }
        columns[f"M/M/1, {name}"] = {
            strategy: [mm1.run(binary, strategy, day, seed) for seed, day in enumerate(all_days)]
            for strategy in STRATEGIES
        }

    def row(label: str, strategy: str, sum_up: Callable[[Iterable[float]], float]) -> list[str]:
        pairs = (zip(*column[strategy], strict=True) for column in columns.values())
        return [label, *(f"{sum_up(late):.2%} at {sum_up(cpu):.3f}" for late, cpu in pairs)]

    rows = [row(f"`{strategy}`", strategy, fmean) for strategy in STRATEGIES]
    rows.insert(1, row("`safe-bo`, worst seed", "safe-bo", max))
    print("Late intervals, at so many times the CPU that hindsight needs.\n")
    print(markdown.table(["strategy", *columns], rows), flush=True)
    return [
        f"{name}, seed {seed}: {late:.2%} late at {cpu:.3f}"
        for name, column in columns.items()
        for seed, (late, cpu) in enumerate(column["safe-bo"])
        if late > MOST_LATE or cpu > MOST_CPU
    ]


def compare_schedulers(binary: Weir, all_days: list[Day]) -> None:
    strategies = "safe-bo", *COMPARED
    mix = "--priorities", "high=0.05,low=0.6"
    runs = {
        scheduler: simulate(binary, all_days, strategies, *mix, "--scheduler", scheduler)
        for scheduler in SCHEDULERS
    }

    def by_priority(of: list[dict[str, Any]]) -> str:
        shares = ([run["late_share_by_priority"][name] for run in of] for name in PRIORITIES)
        return " / ".join(f"{100 * fmean(share):.1f}" for share in shares)

    def by_pipeline(of: list[dict[str, Any]]) -> str:
        pipelines = zip(*(run["pipelines"] for run in of), strict=True)
        return " / ".join(f"{100 * fmean(p['late_share'] for p in same):.1f}" for same in pipelines)

    def improvement(of: Runs, other: str) -> str:
        ours, theirs = (
            fmean(run["late_share"] for run in of[name]) for name in (COMPARED[0], other)
        )
        return f"{100 * (1 - ours / theirs):.0f}"

    header = ["scheduler", *(f"`{strategy}`" for strategy in strategies)]
    for title, cell in (
        ("low / medium / high", by_priority),
        (" / ".join(mm1.PIPELINES), by_pipeline),
    ):
        print(f"Late intervals in percent: {title}.\n")
        rows = [[f"`{name}`", *map(cell, of.values())] for name, of in runs.items()]
        print(markdown.table(header, rows))
    print("By how many percent `vrebalance` is late less often.\n")
    rows = [[f"`{name}`", *(improvement(of, s) for s in COMPARED[1:])] for name, of in runs.items()]
    print(markdown.table([header[0], *header[3:]], rows))


def main() -> int:
    parser = weir.parser(__doc__, scenarios=False)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="where Numenta's NAB files are")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    sets = {"generated": [days.generated(seed) for seed in range(args.seeds)]}
    if args.traces:
        sets["recorded"] = [days.recorded(seed, args.traces) for seed in range(args.seeds)]
    misses = compare_strategies(args.weir, sets)
    compare_schedulers(args.weir, sets["generated"])
    print(*([f"- MISSED {miss}." for miss in misses] or ["- Every target is met."]), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
