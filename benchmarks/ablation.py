#!/usr/bin/env python3
"""Shows what the tree search adds to the default planner, by taking it away at equal time.

The unguided variant visits the tree's leaves in turn, and the variant with no tree is the rollouts
alone. A gap is to the best cost that any run found for the scenario.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import markdown
import scenarios
import weir
from weir import Weir

DEFAULT = "`auto`"
VARIANTS = {
    DEFAULT: ("auto",),
    # So much exploration outweighs every reward, and the leaves are visited in turn.
    "unguided": ("auto", "--exploration", "1000000"),
    "no tree": ("annealing",),
}
OTHERS = [name for name in VARIANTS if name != DEFAULT]
SMALL = "paper-*", "tight-*", "contended-*"
LARGE = "backbone-*", "fleet-500"
OWN, HEAVY = "Each scenario's own weights", "Half of the weight on downtime"
# Costs that are nearer than this share are a tie.
TIE = 1e-4


@dataclass(frozen=True)
class Trial:
    """Each variant's gap to the best cost, for one scenario, time limit and seed."""

    family: str
    time_limit: str
    gaps: dict[str, float]


def budgets(pattern: str, seeds: int, quick: bool) -> dict[str, int]:
    """The number of seeds for each time limit."""
    if quick:
        return {"10ms": 1}
    # A second for each small scenario is half of the whole run, so it gets a third of the seeds.
    small = {"10ms": seeds, "100ms": seeds, "1s": math.ceil(seeds / 3)}
    return small if pattern in SMALL else {"1s": seeds}


def heavy_downtime(path: Path) -> str:
    """Weights that keep the other three in proportion, and give downtime as much as all of them."""
    objective = scenarios.read(path).get("objective", {"latency": 2, "wan": 1, "money": 1})
    others = [objective.get(name, 0) for name in ("latency", "wan", "money")]
    return ",".join(map(str, [*others, sum(others) or 1]))


def measure(binary: Weir, path: Path, limits: dict[str, int], *options: str) -> list[Trial]:
    costs: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for limit, seeds in limits.items():
        for seed in range(seeds):
            # A search uses every core, so the variants take turns. Being close in time, they
            # also meet the machine in much the same state.
            for name, variant in VARIANTS.items():
                bounds = "--time-limit", limit, "--seed", str(seed)
                plan = binary.plan(path, *variant, *bounds, *options).report
                costs[limit, seed][name] = plan["cost"] if plan["feasible"] else math.inf
    best = min(cost for found in costs.values() for cost in found.values())
    family = path.stem.partition("-")[0]
    return [
        Trial(family, limit, {name: _gap(cost, best) for name, cost in found.items()})
        for (limit, _), found in costs.items()
    ]


def table(trials: list[Trial]) -> str:
    groups: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[trial.family, trial.time_limit].append(trial)
    groups["all", ""] = trials
    rows = [
        [*labels, str(len(group))]
        + [_gaps(group, name) for name in VARIANTS]
        + [_record(group, name) for name in OTHERS]
        for labels, group in groups.items()
    ]
    header = ["family", "time", "runs", *VARIANTS, *(f"against {name}" for name in OTHERS)]
    return markdown.table(header, rows, labels=2)


def _gap(cost: float, best: float) -> float:
    if math.isinf(cost):
        return math.inf
    if best == 0:
        return math.inf if cost else 0.0
    return cost / best - 1


def _gaps(trials: list[Trial], name: str) -> str:
    gaps = [trial.gaps[name] for trial in trials]
    return f"{100 * fmean(gaps):.3f} / {100 * max(gaps):.3f}"


def _record(trials: list[Trial], other: str) -> str:
    wins = sum(trial.gaps[DEFAULT] + TIE < trial.gaps[other] for trial in trials)
    losses = sum(trial.gaps[other] + TIE < trial.gaps[DEFAULT] for trial in trials)
    return f"{wins} / {len(trials) - wins - losses} / {losses}"


def main() -> None:
    parser = weir.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--quick", action="store_true", help="one seed of 10 ms for each scenario")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    work = [
        (path, budgets(pattern, args.seeds, args.quick))
        for pattern in SMALL + LARGE
        for path in scenarios.find(args.scenarios, pattern)
    ]
    if not work:
        parser.error(f"no JSON file in {args.scenarios} is named {', '.join(SMALL + LARGE)}")

    print(
        "*Unguided* visits the tree's leaves in turn, and *no tree* is the rollouts alone. A "
        "variant's cell has its mean / worst gap, in percent, to the best cost that any run found "
        f"for the scenario. The last columns count the wins / ties / losses of {DEFAULT} with the "
        f"same scenario, time and seed. A tie is within {TIE:.2%}.\n"
    )
    for weighting in OWN, HEAVY:
        trials = []
        for path, limits in work:
            options = ("--weights", heavy_downtime(path)) if weighting == HEAVY else ()
            trials += measure(args.weir, path, limits, *options)
        print(f"### {weighting}\n\n{table(trials)}", flush=True)


if __name__ == "__main__":
    main()
