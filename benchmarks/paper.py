#!/usr/bin/env python3
"""Repeats the experiment of Veith et al. (ICPP 2019) on the paper-* scenarios."""

from pathlib import Path

import experiment
import markdown
import plot
import scenarios
import weir
from experiment import ALGORITHMS, STARTS, WEIGHTS, Medians


def main() -> None:
    parser = weir.parser(__doc__)
    parser.add_argument("--plot", type=Path, metavar="PATH", help="write a plot, as .svg or .png")
    args = parser.parse_args()
    if args.plot and args.plot.suffix not in (".svg", ".png"):
        parser.error("--plot must end in .svg or .png")
    paths = scenarios.find(args.scenarios, "paper-*")
    if not paths:
        parser.error(f"no paper-*.json in {args.scenarios}")

    outcomes = {start: experiment.run(args.weir, paths, start) for start in STARTS}
    usable = {start: outcome for start, outcome in outcomes.items() if outcome.medians}
    rows = [
        [start, experiment.label(weights)]
        + [_cell(outcome.medians[weights, algorithm]) for algorithm in ALGORITHMS]
        for start, outcome in usable.items()
        for weights in WEIGHTS
    ]
    print("Weights are latency/WAN/money/downtime. Each cell has the median reduction in")
    print("latency / WAN traffic / money against the start, in percent, then median downtime.\n")
    print(markdown.table(["start", "weights", *ALGORITHMS], rows, labels=2))
    for start, outcome in outcomes.items():
        names = f" ({', '.join(outcome.skipped)})" if outcome.skipped else ""
        print(f"- {start}: skipped {len(outcome.skipped)} of {len(paths)} as infeasible{names}.")
    if not usable:
        raise SystemExit("no start is feasible")
    if args.plot:
        plot.draw(usable, args.plot)


def _cell(m: Medians) -> str:
    return f"{m.latency:z.0f} / {m.wan:z.0f} / {m.money:z.0f}, {m.downtime:.0f} ms"


if __name__ == "__main__":
    main()
