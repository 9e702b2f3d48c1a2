"""The experiment in section 4.2 of Veith et al. (ICPP 2019), on generated scenarios."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from statistics import fmean, median

import markdown
import placement_scenarios
import published
import scenarios
from placement_scenarios import ORDERS, Json
from weir import Weir

Weights = tuple[float, ...]

METRICS = {
    "latency": "latency_s",
    "wan": "wan_bytes_per_s",
    "money": "usd_per_month",
    "downtime": "downtime_s",
}
# The paper's figures 3, 4, 6, 7 and 8, in the order of METRICS.
WEIGHTS: tuple[Weights, ...] = (
    (1, 0, 0, 0),
    (0.33, 0.33, 0.33, 0),
    (0.25, 0.25, 0.25, 0.25),
    (0.7, 0.1, 0.1, 0.1),
    (0.4, 0.2, 0.2, 0.2),
)
STARTS = "cloud-only", "tcep"
PUBLISHED = "mcts", "mcts-uct", "tdts-sarsa"
ALGORITHMS = *PUBLISHED, "auto"
# An iteration of `auto` is 100 proposals, so a fifth as many take a like amount of CPU.
AUTO_DIVISOR = 5
_MOST_DRAWS = 50


@dataclass(frozen=True)
class Results:
    iterations: int
    redrawn: int
    # The events a second that each graph's sources produce.
    rates: list[float]
    # By start, weights and algorithm, a plan for each graph.
    plans: dict[tuple[str, Weights, str], list[Json]]

    def saved(self, start: str, weights: Weights, algorithm: str, metric: str) -> float | None:
        """The paper's measure: by how many percent the mean, weighted by events, falls."""
        plans = self.plans[start, weights, algorithm]
        if metric == "downtime":
            base = max(self.unweighted_downtimes(start))
        else:
            base = self._mean([plan["before"] for plan in plans], metric)
        return 100 * (1 - self._mean(plans, metric) / base) if base else None

    def unweighted_downtimes(self, start: str) -> list[float]:
        """The published algorithms' mean downtimes where it has no weight."""
        settings = product((weights for weights in WEIGHTS if not weights[-1]), PUBLISHED)
        return [self._mean(self.plans[start, *setting], "downtime") for setting in settings]

    def _mean(self, priced: list[Json], metric: str) -> float:
        return fmean([each["metrics"][METRICS[metric]] for each in priced], self.rates)


def measure(binary: Weir, quick: bool) -> Results:
    iterations, orders = (500, ORDERS[::5]) if quick else (10_000, ORDERS)
    redrawn, rates, plans = 0, [], defaultdict(list)
    settings = list(product(WEIGHTS, ALGORITHMS))
    for order in orders:
        refused, scenario, starts = _draw(binary, order)
        redrawn += refused
        rates.append(sum(operator.get("rate", 0) for operator in scenario["operators"]))
        for start, nodes in starts.items():
            placed = scenario | {"placement": nodes}
            with ThreadPoolExecutor(2) as pool:
                jobs = [pool.submit(_plan, binary, placed, *each, iterations) for each in settings]
            for (weights, algorithm), job in zip(settings, jobs, strict=True):
                plans[start, weights, algorithm].append(job.result())
    return Results(iterations, redrawn, rates, dict(plans))


def report(results: Results) -> Iterator[str]:
    def means(start: str, weights: Weights, algorithm: str) -> str:
        saved = (results.saved(start, weights, algorithm, metric) for metric in METRICS)
        return " / ".join(map(_percent, saved))

    def medians(start: str, weights: Weights, algorithm: str) -> str:
        plans = results.plans[start, weights, algorithm]
        saved = (_median_saved(plans, metric) for metric in ("latency", "wan", "money"))
        downtime = median(plan["metrics"]["downtime_s"] for plan in plans)
        return f"{' / '.join(map(_percent, saved))}, {1e3 * downtime:.0f} ms"

    def claims(start: str, weights: Weights) -> str:
        given = published.PLACEMENT[start].get(weights, {})
        return " / ".join(str(given.get(metric, "-")) for metric in METRICS)

    def row(start: str, weights: Weights, cell: Callable[[str, Weights, str], str]) -> list[str]:
        label = "/".join(f"{weight:g}" for weight in weights)
        return [start, label, *(cell(start, weights, algorithm) for algorithm in ALGORITHMS)]

    header = ["start", "weights", *(f"`{algorithm}`" for algorithm in ALGORITHMS)]
    cases = list(product(STARTS, WEIGHTS))
    yield "### The placement paper's experiment\n"
    yield (
        f"{len(results.rates)} generated graphs, and {results.iterations:,} iterations of each "
        f"published algorithm; `auto` gets {results.iterations // AUTO_DIVISOR:,} of its own. "
        f"Draws refused because a start was infeasible: {results.redrawn}.\n"
    )
    yield (
        "Weights and cells are latency / WAN traffic / money / downtime. A cell has the percent "
        "by which the mean over the graphs, weighted by their events, falls from the start. "
        "Downtime falls from the highest mean of a published algorithm that gives it no weight. "
        "The last column is from the text of the paper's section 4.2, which speaks of its three "
        "algorithms together, and tells the starts apart only for the first weights.\n"
    )
    rows = [[*row(*case, means), claims(*case)] for case in cases]
    yield markdown.table([*header, "the paper"], rows, labels=2)
    yield "The median graph's fall in latency / WAN traffic / money, and the median downtime:\n"
    yield markdown.table(header, (row(*case, medians) for case in cases), labels=2)
    cloud, tcep = (fmean(results.unweighted_downtimes(start)) for start in STARTS)
    less = _percent(100 * (1 - cloud / tcep) if tcep else None)
    yield (
        "Where downtime has no weight, the percent by which the published algorithms cause less "
        f"of it from cloud-only than from TCEP: {less} here, and "
        f"{published.DOWNTIME_FROM_CLOUD} in the paper.\n"
    )


def _draw(binary: Weir, order: int) -> tuple[int, Json, dict[str, Json]]:
    """Table 2 allows a source more traffic than its LAN carries, so some draws have no start."""
    rng = random.Random(order)
    for refused in range(_MOST_DRAWS):
        scenario = placement_scenarios.generate(rng, order)
        with scenarios.written(scenario) as path:
            starts = {start: binary.plan(path, start).report for start in STARTS}
        if all(plan["feasible"] for plan in starts.values()):
            return refused, scenario, {start: plan["placement"] for start, plan in starts.items()}
    raise SystemExit(f"none of {_MOST_DRAWS} graphs of {order} operators has feasible starts")


def _plan(binary: Weir, scenario: Json, weights: Weights, algorithm: str, iterations: int) -> Json:
    listed = ",".join(map(str, weights))
    # A bound in iterations repeats exactly, whatever else the machine is doing.
    bound = iterations if algorithm in PUBLISHED else iterations // AUTO_DIVISOR
    with scenarios.written(scenario) as path:
        plan = binary.plan(path, algorithm, "--weights", listed, "--iterations", str(bound)).report
    if not plan["feasible"]:
        raise SystemExit(f"{algorithm} made a feasible start infeasible, with weights {listed}")
    return plan


def _median_saved(plans: list[Json], metric: str) -> float | None:
    key = METRICS[metric]
    pairs = [(plan["before"]["metrics"][key], plan["metrics"][key]) for plan in plans]
    # A metric that starts at zero has no percentage to fall by.
    shares: list[float] = [1 - after / before for before, after in pairs if before]
    return 100 * median(shares) if shares else None


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:z.0f}"
