#!/usr/bin/env python3
"""Measures the sinks beside their servers' own tools, and what the optional connectors weigh.

It needs Linux, PostgreSQL, a JDK 17, Maven and `strip`.
"""

import sys
from pathlib import Path

sys.path += [
    str(Path(__file__).resolve().parents[1] / "examples" / d) for d in ("engines", "plant")
]

from children import Failure, interrupt_on_signals

import connector_rates
import connector_weight
from figure import report
from weir import parser


def main() -> int:
    options = parser(__doc__, scenarios=False)
    options.add_argument(
        "--small", type=Path, required=True, help="a `weir-agent` without default features"
    )
    arguments = options.parse_args()
    interrupt_on_signals()
    try:
        weights = connector_weight.measure(arguments.weir, arguments.small)
        return report([*weights, *connector_rates.measure(arguments.weir)])
    except (Failure, KeyboardInterrupt) as failure:
        sys.exit(f"error: {failure or 'interrupted'}")


if __name__ == "__main__":
    sys.exit(main())
