#!/usr/bin/env python3
"""Measures the sinks beside their servers' own tools, and what the optional connectors weigh.

It needs Linux, PostgreSQL, a JDK 17, Maven and `strip`.

A worker reads rows of about 90 bytes of JSON from a file, and writes them to a server on the same
machine. Its time runs from before the apply to the last row, and each figure is the median of three
alternating rounds. The agent for --small is built with the profile `small` and no features.

PostgreSQL takes 3 million rows into a table without an index, and psql copies them in one
transaction, from text that needs no conversion. Kafka takes 10 million messages into one partition,
under LZ4 and acks=all. Its own producer has batches of 256 KiB and no transactions, and the broker
runs with the JVM's quick compiler alone. The published figures are from PostgreSQL 15 and Kafka
4.3.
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
