#!/usr/bin/env python3
"""Measures keyed state: what checkpoints write, state beyond memory, moves and held output.

It needs Linux and a writable cgroup.

A running-count lies between a file source and a file sink. Bytes on disk are the pages that a
process has dirtied in two minutes, without the file system's journal and the sink's file. The state
beyond memory is 2.7 million keys of 250 bytes, on one core. A host may cache a virtual disk, so
expect less from an SD card. The order is recorded for two sources of 250 events a second that meet
in a count.

A move crosses an emulated link of 50 Mbit/s and 20 ms each way, while the source and the sink stay
at one end. The two smaller states report the worst of four moves, and the others one move. Every
output line is compared with a count of the input. The gap is about five trips over the link, since
the sender and the sink must each hear from the new owner first. The neighbour is a pipeline that
sends 200 events a second over the same link.

A run takes 20 minutes and 5 GB of disk. The published figures are from a --release build.
"""

import sys
from collections.abc import Callable, Iterator

import state_moves
import state_size
import state_writes
from figure import Figure, report
from weir import binary, parser


def main() -> int:
    parts: dict[str, Callable[[], Iterator[Figure]]] = {
        "keys": lambda: state_writes.by_keys(options.weir, options.seconds),
        "day": lambda: state_writes.in_a_day(options.weir, options.before, options.seconds),
        "order": lambda: state_writes.of_order(options.weir, options.seconds),
        "memory": lambda: state_size.beyond_memory(options.weir),
        "moves": lambda: state_moves.by_size(options.weir, options.mebibytes),
    }
    arguments = parser(__doc__, scenarios=False)
    arguments.add_argument(
        "--before",
        type=binary,
        metavar="PATH",
        help="an earlier `weir` to compare a day's writes with, with `weir-agent` beside it",
    )
    arguments.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments.add_argument(
        "--seconds", type=float, default=120, help="for which writes are counted"
    )
    arguments.add_argument("--mebibytes", type=int, nargs="+", default=[1, 16, 128, 1024])
    options = arguments.parse_args()
    return report(figure for part in options.only for figure in parts[part]())


if __name__ == "__main__":
    sys.exit(main())
