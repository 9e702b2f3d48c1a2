"""On small scenarios: how close `auto` gets to the best answer, and how soon, beside HiGHS."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

import markdown
import scenarios
from scenarios import Case
from weir import Weir

TIME_LIMIT = "100ms"
GAP = 1e-3


@dataclass(frozen=True)
class Search:
    gap: float  # the worst seed's
    seconds: float  # the median seed's, to get within GAP


@dataclass(frozen=True)
class Exact:
    seconds: float
    finished: bool
    found_seconds: float  # when it first held an answer within GAP, not yet proved
    problem: str | None


@dataclass(frozen=True)
class Result:
    case: Case
    search: Search
    exact: Exact | None

    def times_faster(self, solver_seconds: float) -> float | None:
        # A start that is already good enough takes no search, and would flatter the ratio.
        if _starts_close(self.case):
            return None
        return solver_seconds / max(self.search.seconds, 1e-6)

    def misses(self) -> list[str]:
        found = []
        if self.search.gap > GAP:
            found.append(f"{self.case.name}: {self.search.gap:.3%} above the best answer")
        if self.exact and self.exact.problem:
            found.append(f"{self.case.name}: {self.exact.problem}")
        return found


def search(weir: Weir, case: Case, seeds: int) -> Search:
    gaps, times = [], []
    for seed in range(seeds):
        options = "--time-limit", TIME_LIMIT, "--seed", str(seed), "--timing"
        plan = weir.plan(case.path, "auto", *options).report
        gaps.append(_gap(case, plan["cost"]) if plan["feasible"] else math.inf)
        steps = [(step["seconds"], step["cost"]) for step in plan["improvements"]]
        times.append(0.0 if _starts_close(case) else _first_close(case, steps))
    return Search(max(gaps), median(times))


def exact(weir: Weir, case: Case, time_limit: float) -> Exact | None:
    """None under shared queueing, whose cost is not linear in the placement."""
    import milp  # here, so that HiGHS is neither needed nor resident until it is used

    scenario = scenarios.read(case.path)
    if scenario.get("queueing") != "isolated":
        return None
    solve = milp.Program(scenario).solve(time_limit, GAP)
    problem = None
    if solution := solve.solution:
        with scenarios.placed(case.path, solution.placement) as path:
            priced = weir.evaluate(path).report
        # The solver's gap is a share of its own answer, so it is a shade wider than GAP.
        too_high = solve.finished and solution.cost * (1 - GAP) > case.best * (1 + 1e-6)
        too_low = case.proven and solution.cost < case.best * (1 - GAP)
        if too_high or too_low:
            problem = f"HiGHS found {solution.cost:.6f}, but the best answer is {case.best:.6f}"
        elif not priced["feasible"]:
            problem = "`weir evaluate` rejects HiGHS's placement"
        # Nothing moves in the copy, so Weir's price has no downtime in it.
        elif not math.isclose(priced["cost"] + solution.downtime_cost, solution.cost, rel_tol=1e-5):
            problem = "`weir evaluate` prices HiGHS's placement differently"
    elif solve.finished:
        problem = "HiGHS found no feasible placement"
    return Exact(solve.seconds, solve.finished, _first_close(case, solve.improvements), problem)


def table(results: list[Result]) -> str:
    header = ["scenario", "best", "worst gap", f"within {GAP:.1%}"]
    if any(result.exact for result in results):
        header += [f"HiGHS within {GAP:.1%}", "HiGHS solved", "solved / Weir"]
    return markdown.table(header, (_row(result)[: len(header)] for result in results), labels=2)


def summary(results: list[Result]) -> list[str]:
    worst = max(result.search.gap for result in results)
    lines = [f"Worst gap in {TIME_LIMIT}: {_percent(worst)} (target {GAP:.1%})."]
    solved, found = [], []
    for result in results:
        if (run := result.exact) and (ratio := result.times_faster(run.seconds)) is not None:
            solved.append(ratio)
            found.append(result.times_faster(min(run.found_seconds, run.seconds)) or 0.0)
    if solved:
        lines.append(
            f"Median speed-up over HiGHS, on the {len(solved)} scenarios whose start is not "
            f"within {GAP:.1%}: {median(solved):,.0f}x against its solve (aim 100x), and "
            f"{median(found):,.0f}x against its first answer within {GAP:.1%}."
        )
    return lines


def _row(result: Result) -> list[str]:
    case, run = result.case, result.exact
    row = [case.name, "proven" if case.proven else "known", _percent(result.search.gap)]
    row.append("at start" if _starts_close(case) else _time(result.search.seconds))
    if run is None:
        return [*row, "-", "-", "-"]
    over = "" if run.finished else "> "
    ratio = result.times_faster(run.seconds)
    row += [_time(run.found_seconds), over + _time(run.seconds)]
    return [*row, f"{over}{ratio:,.0f}x" if ratio else "-"]


def _gap(case: Case, cost: float) -> float:
    if case.best == 0:
        return math.inf if cost else 0.0
    return cost / case.best - 1


def _starts_close(case: Case) -> bool:
    return case.current is not None and _gap(case, case.current) <= GAP


def _first_close(case: Case, steps: Iterable[tuple[float, float]]) -> float:
    return min((seconds for seconds, cost in steps if _gap(case, cost) <= GAP), default=math.inf)


def _percent(gap: float) -> str:
    return "infeasible" if math.isinf(gap) else f"{gap:z.3%}"


def _time(seconds: float) -> str:
    if math.isinf(seconds):
        return "never"
    return f"{seconds * 1e3:.2f} ms" if seconds < 0.1 else f"{seconds:.2f} s"
