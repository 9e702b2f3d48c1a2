#!/usr/bin/env python3
"""Measures what workers cost, beside Flink, Benthos, bare tonic and the first release.

It needs Linux, a writable cgroup, a JDK 17, Maven and Go.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

sys.path += [
    str(Path(__file__).resolve().parents[1] / "examples" / d) for d in ("engines", "flink")
]

from children import Failure, interrupt_on_signals

import benthos
import engine_costs
import footprint
import throughput
import worker_inputs
import worker_load
import worker_rest
from figure import Figure, report
from weir import Weir, binary, parser

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    @cache
    def before() -> Weir:
        build = [f"{ROOT}/integration-tests/released/build", f"{ROOT}/target/released", "release"]
        given: Weir | None = options.before
        return given or binary(f"{subprocess.check_output(build, text=True).strip()}/weir")

    parts: dict[str, Callable[[], Iterator[Figure]]] = {
        "flink": lambda: engine_costs.measure(options.weir, options.riotbench),
        "jobs": lambda: worker_load.jobs(options.weir, before()),
        "benthos": lambda: benthos.measure(options.weir, ROOT / "target/benthos"),
        "cores": lambda: worker_load.cores(options.weir),
        "pass-through": lambda: throughput.pass_through(options.weir),
        "light": lambda: worker_rest.light(options.weir, before()),
        "idle": lambda: worker_rest.idle(options.weir, before()),
        "inputs": lambda: worker_inputs.measure(options.weir),
        "overload": lambda: footprint.overload(
            options.weir, before(), options.riotbench, 60 * options.minutes
        ),
    }
    arguments = parser(__doc__, scenarios=False)
    throughput.add_riotbench_option(arguments)
    arguments.add_argument(
        "--before",
        type=binary,
        metavar="PATH",
        help="an earlier `weir`, with `weir-agent` beside it (default: build the first release)",
    )
    arguments.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments.add_argument("--minutes", type=float, default=10, help="of overload (default: 10)")
    options = arguments.parse_args()
    interrupt_on_signals()
    try:
        return report(figure for part in options.only for figure in parts[part]())
    except Failure as failure:
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    sys.exit(main())
