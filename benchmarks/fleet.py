#!/usr/bin/env python3
"""Measures how the control plane grows with the fleet, and an idle gateway's traffic."""

import sys
from collections.abc import Callable, Iterator

import control_plane
import idle_traffic
import rollout_growth
from figure import Figure, report
from weir import parser


def main() -> int:
    parts: dict[str, Callable[[], Iterator[Figure]]] = {
        "growth": lambda: control_plane.measure(
            arguments.weir, tuple(arguments.agents), 60 * arguments.minutes
        ),
        "rollout": lambda: rollout_growth.measure(arguments.weir),
        "idle": lambda: idle_traffic.measure(arguments.weir),
    }
    options = parser(__doc__, scenarios=False)
    options.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options.add_argument(
        "--minutes", type=float, default=4, help="of each fleet in `growth` (default: 4)"
    )
    options.add_argument(
        "--agents",
        type=int,
        nargs=2,
        choices=range(100, 10_001, 100),
        default=[100, 1000],
        metavar="N",
        help="the sizes of the two fleets, in whole hundreds (default: 100 1000)",
    )
    arguments = options.parse_args()
    return report(figure for part in arguments.only for figure in parts[part]())


if __name__ == "__main__":
    sys.exit(main())
