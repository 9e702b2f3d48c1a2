#!/usr/bin/env python3
"""Measures how the control plane grows with the fleet, and an idle gateway's traffic.

The four services run at their defaults, under mutual TLS. Each simulated agent has gRPC connections
and a certificate of its own, and reports a made-up load. The pipeline is the factories' example,
with an instance at 40 sites for every 100 agents. It is measured for 4 minutes, after 90 s to
settle. The monitor keeps ten minutes of reports, so its memory is then still rising.

A rollout changes one filter at a tenth of the sites at a time, with a soak of 1 s, while reports
and the control loop are idle. Its CPU is the four services', and the median of three rollouts on
SQLite. During a fourth, `weir status` is asked every second.

The idle gateway is a real agent in a network namespace, which needs root and iproute2. All bytes on
its link count for 1,000 s, both ways and with their headers, and are scaled to 30 days. The link
loses nothing, and no certificate is renewed in that time. A whole run takes 42 minutes.
"""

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
