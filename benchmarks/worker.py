#!/usr/bin/env python3
"""Measures what workers cost, beside Flink, Benthos, bare tonic and the first release.

It needs Linux, a writable cgroup, a JDK 17, Maven and Go.

The programs run on loopback, with data files in memory and a checkpoint on disk every second. CPU
and memory count agents and workers together. The machine's speed varies, so the rounds of a busy
job alternate between the two sides. --riotbench names a folder with RIoTBench's city.senml.csv and
city-metadata.txt; without it, rows are generated. A run takes 25 minutes, once the first release
and Benthos are built.

The ETL is examples/riotbench/city-etl.yaml, and every output line is compared with Flink's. Flink
runs flink/CityEtl.java, which is written for speed, with typed objects, a parser for just these
rows, object reuse, chaining and no Kryo. It has a parallelism of 1, state on the heap, the
optimising compiler, the serial collector and a task heap of 128 MiB, and is warmed by 800,000 rows.
Only its TaskManager counts, and not the JobManager or the agent that drives it.

The filter and window jobs read JSON rows of eight fields from 1,000 sensors, under a limit of one
core. Their output must equal the first release's byte for byte, and Benthos's record for record.
Benthos runs on one thread, in batches and with no checkpoints. It is told where each window ends,
and its start-up counts.

Pass-through reads JSON lines of 200 bytes on one agent and writes them on another. The baseline
sends 200 opaque bytes a message between two processes, from a stream that is always ready, so tonic
packs many into each write. The output is emptied every 50 ms, since new memory can cost a virtual
machine more than the events do.

The light load is 200 events a second through six operators on one node, in both builds at once. An
idle pipeline follows a file, counts and writes. The 1,000 inputs are 250 sources at each of four
sites, which feed a fleet-wide running-count. Both sides get 400 events a second, and only the
receiving node counts. At higher rates one input is cheaper, since it sends batches.

The overload offers the ETL 200,000 rows a second under a limit of 200m, while an http-source in
front of a starved operator is sent all that it will take. The figure is the peak of two agents and
four workers in the last two minutes. Both builds run at once.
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
