"""The CITY ETL on either engine, under the same agents."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from children import Children, Failure
from flink_build import extended_jar
from flink_cluster import FlinkCluster, Sizing
from local_weir import unique_name

from cluster import fixed_at
from gateways import Gateways, gateways
from throughput import etl_pipeline
from weir import Weir

HOME = "edge-1"
BUILT_IN = "city-etl"
# The optimising compiler is on, and this collector takes the least CPU and memory.
_SIZING = Sizing(jvm_flags=("-XX:+UseSerialGC",), task_heap_mib=128)
# No limit holds either back, and the loop moves nothing.
_SETTINGS = {"mode": "advise", "cpu_limit": fixed_at(1000 * len(os.sched_getaffinity(0)))}


@dataclass(frozen=True)
class Engines:
    cluster: Gateways
    children: Children
    flink: FlinkCluster
    flink_pipeline: str
    built_in_file: Path
    rows: list[bytes]

    def start_built_in(self, source: str, output: Path) -> None:
        """`source` is the source's `config`, without the braces."""
        text = self.built_in_file.read_text().replace("path: city.senml.csv, loop: true", source)
        text = text.replace("cloud-1", HOME).replace("city-etl.senml", output.name)
        text += "".join(f"{key}: {json.dumps(value)}\n" for key, value in _SETTINGS.items())
        self.built_in_file.write_text(text)
        self.cluster.call("apply", str(self.built_in_file))

    def start_flink(self, followed: Path, output: Path) -> None:
        config = {
            "rest": self.flink.url,
            "jar": "city-etl.jar",
            "entry_class": "weir.benchmark.CityEtl",
            "args": [str(followed), str(self.cluster.folder / "city-metadata.txt"), str(output)],
        }
        engine = {"kind": "flink", "pin": HOME, "config": config}
        placement = dict.fromkeys(("in", "interpolate", "out"), HOME)
        self.cluster.apply(
            {"name": self.flink_pipeline, "engine": engine, "placement": placement, **_SETTINGS}
        )


@contextmanager
def engines(weir: Weir, riotbench: Path | None, *others: str) -> Iterator[Engines]:
    """An agent and a TaskManager for HOME and for each other node."""
    with (
        gateways(weir, HOME, *others) as cluster,
        TemporaryDirectory() as disk,
        Children(Path(disk) / "logs") as children,
    ):
        extended_jar(Path(__file__).with_name("flink"), cluster.folder / "city-etl.jar")
        name = unique_name("city-etl")
        flink = FlinkCluster(children, Path(disk) / "flink", name, _SIZING)
        for node in cluster.agents:
            flink.add_task_manager(node)
        flink.wait_until_ready()
        file = Path(etl_pipeline(cluster, riotbench, "", ""))
        rows = (cluster.folder / "city.senml.csv").read_bytes().splitlines()
        yield Engines(cluster, children, flink, name, file, [row + b"\n" for row in rows])


def require_equal(built_in: Sequence[bytes], flink: Sequence[bytes]) -> None:
    """Line by line, as JSON, since the two write some numbers differently."""
    if len(built_in) != len(flink) or not flink:
        raise Failure(f"the workers wrote {len(built_in)} rows, and Flink {len(flink)}")
    for own, other in dict.fromkeys(zip(built_in, flink, strict=True)):
        if json.loads(own) != json.loads(other):
            raise Failure(f"the workers wrote\n{own.decode()}\nwhere Flink wrote\n{other.decode()}")
