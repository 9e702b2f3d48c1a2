"""A real cluster under `weir up`, and pipelines to load it with."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from weir import Weir

Json = dict[str, Any]

INTERVAL = 1.0
_LAN = {"latency": "0.2ms", "bandwidth": "1Gbps"}
FLEET: Json = {
    "sites": [
        {"name": "plant", "kind": "edge", "lan": _LAN},
        {"name": "far", "kind": "cloud", "lan": _LAN},
    ],
    "links": [{"between": ["plant", "far"], "latency": "20ms", "bandwidth": "100Mbps"}],
    "nodes": [
        {"name": name, "site": site, "cores": 1, "memory": "1GiB"}
        for name, site in (("gw-1", "plant"), ("gw-2", "plant"), ("vm", "far"))
    ],
}


@dataclass(frozen=True)
class Cluster:
    weir: Weir
    server: str
    folder: Path

    def call(self, *arguments: str) -> Json:
        report = self.weir.json(*arguments, "--server", self.server)
        if report.get("error"):
            sys.exit(f"weir {arguments[0]}: {report['error']}")
        return report

    def write(self, name: str, document: Json) -> str:
        (self.folder / name).write_text(json.dumps(document))
        return str(self.folder / name)

    def apply(self, pipeline: Json) -> None:
        self.call("apply", self.write("pipeline.json", pipeline))

    def pipelines(self) -> dict[str, Json]:
        return {pipeline["name"]: pipeline for pipeline in self.call("status")["pipelines"]}

    def watch(self, intervals: int) -> Iterator[dict[str, Json]]:
        """The status at the end of each interval."""
        start = time.monotonic()
        for interval in range(1, intervals + 1):
            time.sleep(max(0.0, start + interval * INTERVAL - time.monotonic()))
            yield self.pipelines()


@contextmanager
def cluster(weir: Weir, seed: int) -> Iterator[Cluster]:
    with up(weir, FLEET) as started:
        (started.folder / "in.jsonl").write_text(_readings(random.Random(seed)))
        yield started


@contextmanager
def up(weir: Weir, fleet: Json) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "fleet.json").write_text(json.dumps(fleet))
        command = [str(weir.binary.absolute()), "up", str(folder / "fleet.json"), "--json"]
        command += ["--data-dir", name, "--listen", "127.0.0.1:0", "--interval", f"{INTERVAL}s"]
        environment = {**os.environ, "WEIR_LOG": "error", "WEIR_ENFORCEMENT": "cgroup"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdout
            try:
                server = json.loads(process.stdout.readline().strip() or "{}").get("server")
                yield Cluster(weir, server or sys.exit("this needs a writable cgroup"), folder)
            finally:
                process.terminate()


def _readings(rng: random.Random) -> str:
    def reading() -> Json:
        level = "high" if rng.random() < 0.05 else "low"
        values = {name: round(rng.uniform(0, 100), 2) for name in ("heat", "dust", "light", "damp")}
        return {"sensor": f"s{rng.randrange(2000)}", "level": level, **values}

    return "".join(json.dumps(reading()) + "\n" for _ in range(20_000))


def pipeline(
    name: str, rate: float | None, nodes: tuple[str, str, str], **settings: object
) -> Json:
    """Reads, counts six times over, and keeps a tenth: on the first, second and third node."""
    source = {"path": "in.jsonl", "loop": True, **({"rate": rate} if rate else {})}
    counts = ({"key": "sensor", "into": f"n{stage}"} for stage in range(6))
    steps = [
        ("file-source", nodes[0], source),
        *(("running-count", nodes[1], config) for config in counts),
        ("range-filter", nodes[1], {"ranges": {"heat": {"max": 10}}}),
        ("file-sink", nodes[2], {"path": f"{name}.jsonl"}),
    ]
    operators = [
        {"name": f"{name}-{index}" if index else name, "kind": kind, "pin": node, "config": config}
        for index, (kind, node, config) in enumerate(steps)
    ]
    streams = [{"from": a["name"], "to": b["name"]} for a, b in pairwise(operators)]
    return {
        "name": name,
        "slo": {"p95": "200ms"},
        "operators": operators,
        "streams": streams,
        **settings,
    }


def fixed_at(millicores: int) -> Json:
    return {"min": f"{millicores}m", "max": f"{millicores}m"}


def is_late(status: Json) -> bool:
    """If nothing finished, what was offered is late."""
    p95_ms = status["p95_ms"]
    return bool(p95_ms is None or p95_ms > status["slo_p95_ms"])


def summed(status: Json, figure: str) -> float:
    return sum(worker[figure] or 0.0 for worker in status["workers"])


def as_scenario(statuses: list[Json]) -> Json:
    """What was measured of some pipelines. A worker's own overhead is spread over its operators."""
    operators, streams = [], []
    for status in statuses:
        used = {worker["node"]: worker["used_millicores"] / 1e3 for worker in status["workers"]}
        for index, operator in enumerate(status["operators"]):
            beside = (other for other in status["operators"] if other["node"] == operator["node"])
            work = sum(o["cpu_seconds_per_event"] * o["processed_per_second"] for o in beside)
            seconds = operator["cpu_seconds_per_event"] * used[operator["node"]] / work
            size = operator["input_size_bytes"]
            operators.append(
                {
                    "name": operator["name"],
                    "pin": operator["node"],
                    "cpu": f"{seconds * 1e6:.4f}us",
                    "state": operator["state_bytes"],
                    "selectivity": operator["selectivity"] or 1,
                    "size_ratio": (operator["output_size_bytes"] or size) / size,
                    **(
                        {}
                        if index
                        else {"rate": operator["offered_per_second"], "event_size": size}
                    ),
                }
            )
        streams += [{"from": a["name"], "to": b["name"]} for a, b in pairwise(status["operators"])]
    return {**FLEET, "operators": operators, "streams": streams}
