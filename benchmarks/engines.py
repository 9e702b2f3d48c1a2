#!/usr/bin/env python3
"""Runs one ETL on Weir's own workers and on Flink. It needs Linux, a JDK 17 and Maven."""

import sys
from pathlib import Path

sys.path += [
    str(Path(__file__).resolve().parents[1] / "examples" / d) for d in ("engines", "flink")
]

from children import Failure, interrupt_on_signals

import engine_costs
import engine_pauses
import throughput
from figure import report
from weir import parser


def main() -> int:
    parts = {"costs": engine_costs.measure, "pauses": engine_pauses.measure}
    options = parser(__doc__, scenarios=False)
    throughput.add_riotbench_option(options)
    options.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = options.parse_args()
    interrupt_on_signals()
    try:
        return report(
            figure
            for part in arguments.only
            for figure in parts[part](arguments.weir, arguments.riotbench)
        )
    except Failure as failure:
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    sys.exit(main())
