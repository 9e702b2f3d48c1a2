#!/usr/bin/env python3
"""Repeats each paper's main experiment on generated scenarios, and studies shedding.

Tables go to standard output, and a plot of each experiment to papers-NAME.svg.

Placement uses 11 graphs of 8 to 28 operators, with 10,000 iterations for each published algorithm
and 2,000 for `auto`. The thesis's experiments cover 2 seeds, with 5% of the events high and 60%
low. For shedding, a core serves 2,000 events a second, only low events may be shed, and lateness
covers only the events that arrive. Each load lasts 30 minutes, for 3 seeds.
"""

from pathlib import Path

import placement
import placement_plot
import plot
import shedding
import shedding_plot
import thesis
import thesis_plot
import weir

EXPERIMENTS = {
    "placement": (placement, placement_plot),
    "thesis": (thesis, thesis_plot),
    "shedding": (shedding, shedding_plot),
}


def main() -> None:
    parser = weir.parser(__doc__, scenarios=False)
    parser.add_argument("--only", choices=EXPERIMENTS, help="run just this experiment")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent.parent / "docs",
        metavar="DIR",
        help="where the plots go (default: docs)",
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    args = parser.parse_args()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {args.out} for the plots: {error.strerror}")

    for name in [args.only] if args.only else EXPERIMENTS:
        experiment, drawing = EXPERIMENTS[name]
        results = experiment.measure(args.weir, args.quick)
        print(*experiment.report(results), sep="\n", flush=True)
        plot.save(drawing.draw(results), args.out / f"papers-{name}.svg")


if __name__ == "__main__":
    main()
