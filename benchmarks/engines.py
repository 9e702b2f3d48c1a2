#!/usr/bin/env python3
"""Moves a step of one ETL on Weir's workers and on Flink. It needs Linux, a JDK 17 and Maven."""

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
