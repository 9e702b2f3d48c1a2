#!/usr/bin/env python3
"""Moves a step of one ETL on Weir's workers and on Flink. It needs Linux, a JDK 17 and Maven.

The stateful step moves 20 times on loopback at 1,000 rows a second, after 10 moves to warm up. That
is Flink's best case, with warm JVMs and little state. Weir's gap includes the 8 ms for which its
source gathers rows, which alone is as long as the target.
"""

import sys
from pathlib import Path

sys.path += [
    str(Path(__file__).resolve().parents[1] / "examples" / d) for d in ("engines", "flink")
]

from children import Failure, interrupt_on_signals

import engine_pauses
import throughput
from figure import report
from weir import parser


def main() -> int:
    options = parser(__doc__, scenarios=False)
    throughput.add_riotbench_option(options)
    arguments = options.parse_args()
    interrupt_on_signals()
    try:
        return report(engine_pauses.measure(arguments.weir, arguments.riotbench))
    except Failure as failure:
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    sys.exit(main())
