#!/usr/bin/env python3
"""Measures agents and workers: throughput, migration pauses and memory. It needs Linux.

It also needs a writable cgroup, and takes 4 minutes.
"""

import sys
from collections.abc import Callable, Iterator

import footprint
import pauses
import throughput
from figure import Figure, report
from weir import parser


def main() -> int:
    parts: dict[str, Callable[[], Iterator[Figure]]] = {
        "etl": lambda: throughput.etl(arguments.weir, arguments.riotbench),
        "small-state": lambda: pauses.small_state(arguments.weir),
        "idle": lambda: footprint.idle(arguments.weir),
    }
    options = parser(__doc__, scenarios=False)
    throughput.add_riotbench_option(options)
    options.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = options.parse_args()
    return report(figure for part in arguments.only for figure in parts[part]())


if __name__ == "__main__":
    sys.exit(main())
