"""On large scenarios: how much of the best-known gain `auto` finds, and in how much memory."""

import math
from dataclasses import dataclass

import markdown
from scenarios import Case
from weir import Weir

SHARE = 0.99
PEAK_MB = 500


@dataclass(frozen=True)
class Result:
    """The worst seed's figures."""

    case: Case
    time_limit: str
    cost: float
    peak_mb: float

    @property
    def share(self) -> float:
        current, best = self.case.current, self.case.best
        if current is None or current <= best:
            # With no gain to take a share of, compare the costs themselves.
            return best / self.cost if self.cost else 1.0
        return (current - self.cost) / (current - best)

    def misses(self) -> list[str]:
        found = []
        if self.share < SHARE:
            found.append(f"{self.case.name}: {self.share:.2%} of the best-known gain")
        if self.peak_mb >= PEAK_MB:
            found.append(f"{self.case.name}: {self.peak_mb:.0f} MB of memory")
        return found


def measure(weir: Weir, case: Case, seeds: int) -> Result:
    time_limit = "10s" if case.name == "fleet-5000" else "1s"
    runs = [
        weir.plan(case.path, "auto", "--time-limit", time_limit, "--seed", str(seed))
        for seed in range(seeds)
    ]
    cost = max(run.report["cost"] if run.report["feasible"] else math.inf for run in runs)
    return Result(case, time_limit, cost, max(run.peak_bytes for run in runs) / 1e6)


def table(results: list[Result]) -> str:
    header = ["scenario", "time limit", "worst cost", "best known", "share of gain", "peak memory"]
    return markdown.table(header, map(_row, results))


def summary(results: list[Result]) -> list[str]:
    share = min(result.share for result in results)
    peak = max(result.peak_mb for result in results)
    return [
        f"Worst share of the best-known gain: {share:.2%} (target {SHARE:.0%}).",
        f"Peak memory: {peak:.0f} MB (target under {PEAK_MB} MB).",
    ]


def _row(result: Result) -> list[str]:
    return [
        result.case.name,
        result.time_limit,
        f"{result.cost:.6f}",
        f"{result.case.best:.6f}",
        f"{result.share:z.2%}",
        f"{result.peak_mb:.0f} MB",
    ]
