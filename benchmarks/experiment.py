"""The experiment in section 4.2 of Veith et al. (ICPP 2019), priced by Weir's cost model."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import scenarios
from weir import Weir

OBJECTIVES = "latency", "wan", "money", "downtime"
# The paper's figures 3, 4, 6, 7 and 8.
WEIGHTS = (
    (1, 0, 0, 0),
    (0.33, 0.33, 0.33, 0),
    (0.25, 0.25, 0.25, 0.25),
    (0.7, 0.1, 0.1, 0.1),
    (0.4, 0.2, 0.2, 0.2),
)
STARTS = "cloud-only", "tcep"
ALGORITHMS = {
    "mcts": ("--iterations", "10000"),
    "mcts-uct": ("--iterations", "10000"),
    "tdts-sarsa": ("--iterations", "10000"),
    "auto": ("--time-limit", "100ms"),
}

Weights = tuple[float, ...]


@dataclass(frozen=True)
class Medians:
    """Reductions against the start in percent, and downtime in milliseconds."""

    latency: float
    wan: float
    money: float
    downtime: float


@dataclass(frozen=True)
class Outcome:
    """What the algorithms made of one kind of start."""

    medians: dict[tuple[Weights, str], Medians]
    skipped: list[str]


def label(weights: Weights) -> str:
    return "/".join(f"{weight:g}" for weight in weights)


def run(weir: Weir, paths: list[Path], start: str) -> Outcome:
    plans: dict[tuple[Weights, str], list[dict[str, Any]]] = defaultdict(list)
    skipped = []
    settings = list(product(WEIGHTS, ALGORITHMS))
    for path in paths:
        with scenarios.placed(path, None) as undeployed:
            baseline = weir.plan(undeployed, start).report
        if not baseline["feasible"]:
            skipped.append(path.stem)
            continue
        with scenarios.placed(path, baseline["placement"]) as copy, ThreadPoolExecutor(2) as pool:
            jobs = {setting: pool.submit(_plan, weir, copy, *setting) for setting in settings}
            for setting, job in jobs.items():
                plans[setting].append(job.result())
    return Outcome({setting: _medians(found) for setting, found in plans.items()}, skipped)


def _plan(weir: Weir, path: Path, weights: Weights, algorithm: str) -> dict[str, Any]:
    named = ",".join(f"{name}={weight}" for name, weight in zip(OBJECTIVES, weights, strict=True))
    plan = weir.plan(path, algorithm, "--weights", named, *ALGORITHMS[algorithm]).report
    if not plan["feasible"]:
        raise SystemExit(f"{path.stem}: {algorithm} made a feasible start infeasible, with {named}")
    return plan


def _medians(plans: list[dict[str, Any]]) -> Medians:
    def reduction(metric: str) -> float:
        pairs = [(plan["before"]["metrics"][metric], plan["metrics"][metric]) for plan in plans]
        # A metric that starts at zero has no percentage to fall by.
        shares: list[float] = [1 - after / before for before, after in pairs if before]
        return 100 * median(shares or [0.0])

    return Medians(
        latency=reduction("latency_s"),
        wan=reduction("wan_bytes_per_s"),
        money=reduction("usd_per_month"),
        downtime=1e3 * median(plan["metrics"]["downtime_s"] for plan in plans),
    )
