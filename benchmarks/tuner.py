#!/usr/bin/env python3
"""Simulated days under each strategy. Exits 1 if the default misses a target.

The four pipelines of examples/gateway-day.yaml share a 4-core gateway for 1,440 intervals of a
minute, with an objective of 200 ms. One is steady, one follows the day, one has unannounced bursts,
and one has a floor of 110 ms and a cost that grows. Only the tuner acts, with no lending, and
learning is included.

The token bucket is `weir simulate`, with events arriving ten at a time, and M/M/1 is mm1.py. With
--traces, the daily and bursty loads are the taxi and tweet traces of the Numenta Anomaly Benchmark.
A run takes 10 minutes.
"""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import days
import markdown
import mm1
import simulated
import weir
from days import Day
from weir import Weir

MOST_LATE, MOST_CPU = 0.01, 1.15
STRATEGIES = (
    *("safe-bo", "queueing", *simulated.THESIS_STRATEGIES),
    *("vrebalance:pi", "vrebalance:lcb", "usage-percentile"),
)


def compare_strategies(binary: Weir, sets: dict[str, list[Day]]) -> list[str]:
    columns: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for name, all_days in sets.items():
        runs = simulated.gateway_days(binary, all_days, [*STRATEGIES, "hindsight"])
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
    print(*([f"- MISSED {miss}." for miss in misses] or ["- Every target is met."]), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
