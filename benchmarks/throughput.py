"""Events a second through real workers, each beside its baseline in the same minute."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE

from cluster import Cluster, Json, fixed_at
from figure import Figure, compare
from gateways import gateways, on_one_core
from weir import Weir

EXAMPLES = Path(__file__).parent.parent / "examples/riotbench"
ROUNDS = 7
SECONDS = 3
EVENT_BYTES = 200


def _baseline(weir: Weir, *arguments: object) -> float:
    command = [str(weir.binary.with_name("weir-baselines")), *map(str, arguments)]
    return float(json.loads(subprocess.check_output(command))["per_second"])


def _lines_per_second(cluster: Cluster, pipeline: str, output: Path) -> float:
    """Runs a pipeline, and counts what its sink writes once it is under way.

    The output is emptied all the time, since in a virtual machine new memory costs more than the
    events do. Lines that are written during an emptying go uncounted.
    """

    def drain(seconds: float) -> float:
        written, started = 0, time.monotonic()
        while time.monotonic() - started < seconds:
            time.sleep(0.05)
            written += output.stat().st_size
            os.truncate(output, 0)
        return written / (time.monotonic() - started)

    name = cluster.call("apply", pipeline)["name"]
    drain(1)
    bytes_per_second = drain(SECONDS)
    time.sleep(0.1)
    cluster.call("delete", name)
    last = output.read_bytes()
    output.unlink()
    return bytes_per_second * last.count(b"\n") / len(last)


def _ratio(what: str, rounds: list[tuple[float, float]], least: float | None) -> Figure:
    ratio, measured = compare(rounds, "/s")
    return Figure(what, measured, f"at least {least:.2f}" if least else "", ratio >= (least or 0))


def add_riotbench_option(options: argparse.ArgumentParser) -> None:
    options.add_argument(
        "--riotbench",
        type=Path,
        metavar="DIR",
        help="where city.senml.csv and city-metadata.txt are (default: generated rows)",
    )


def etl_pipeline(cluster: Cluster, riotbench: Path | None, source: str, more: str) -> str:
    """The CITY example with other settings for its source, on real rows if there are any."""
    shutil.copytree(EXAMPLES, cluster.folder, dirs_exist_ok=True)
    subprocess.check_call([sys.executable, EXAMPLES / "generate.py", cluster.folder, "--rows=1000"])
    for name in ("city.senml.csv", "city-metadata.txt") if riotbench else ():
        shutil.copyfile(f"{riotbench}/{name}", cluster.folder / name)
    file = cluster.folder / "city-etl.yaml"
    file.write_text(file.read_text().replace("rate: 200, ", source) + more)
    return str(file)


def etl(weir: Weir, riotbench: Path | None) -> Iterator[Figure]:
    with on_one_core(), gateways(weir, "edge-1") as cluster:
        file = Path(etl_pipeline(cluster, riotbench, "", "cpu_limit: {min: 1}\n"))
        file.write_text(file.read_text().replace("cloud-1", "edge-1"))
        rounds = [
            (
                _lines_per_second(cluster, str(file), cluster.folder / "city-etl.senml"),
                _baseline(weir, "parse", cluster.folder / "city.senml.csv", SECONDS),
            )
            for _ in range(ROUNDS)
        ]
    rows = "real" if riotbench else "generated"
    yield _ratio(f"ETL on {rows} CITY rows over serde_json alone, on one core", rounds, 1 / 3)


def _event(rng: random.Random) -> str:
    readings = {name: round(rng.uniform(0, 100), 2) for name in ("heat", "dust", "light", "damp")}
    event: Json = {"sensor": f"s{rng.randrange(2000)}", "timestamp": 1767225600000, **readings}
    text = json.dumps({**event, "note": ""}, separators=(",", ":"))
    return text[:-2] + "x" * (EVENT_BYTES - len(text)) + '"}\n'


def pass_through(weir: Weir) -> Iterator[Figure]:
    def pipeline(**source: object) -> str:
        operators = [
            {"name": "in", "kind": "file-source", "pin": "a", "config": {"path": "in", **source}},
            {"name": "out", "kind": "file-sink", "pin": "b", "config": {"path": "out"}},
        ]
        streams = [{"from": "in", "to": "out"}]
        written = {"name": "p", "operators": operators, "streams": streams}
        return cluster.write("p.json", {**written, "cpu_limit": fixed_at(2000)})

    command = [str(weir.binary.with_name("weir-baselines")), "receive"]
    with gateways(weir, "a", "b") as cluster, subprocess.Popen(command, stdout=PIPE) as receiver:
        try:
            assert receiver.stdout
            send = ["send", json.loads(receiver.stdout.readline())["address"], SECONDS, EVENT_BYTES]
            rng = random.Random(1)
            (cluster.folder / "in").write_text("".join(_event(rng) for _ in range(10_000)))
            rounds = [
                (
                    _lines_per_second(cluster, pipeline(loop=True), cluster.folder / "out"),
                    *(_baseline(weir, *send, batch) for batch in (1, 10)),
                )
                for _ in range(ROUNDS)
            ]
        finally:
            receiver.terminate()
        what = "pass-through over a bare tonic stream"
        yield _ratio(f"{what} of single events", [(r[0], r[1]) for r in rounds], 0.5)
        yield _ratio(f"{what} of batches of 10", [(r[0], r[2]) for r in rounds], None)
        for rate in (10, 100):
            cluster.call("apply", pipeline(rate=rate))
            time.sleep(17)
            latency = cluster.pipelines()["p"]["latency"]["by_sink_and_priority"][0]
            measured = f"p50 {latency['p50_ms']:.2f} ms, p95 {latency['p95_ms']:.2f} ms"
            what = f"pass-through latency at {rate} events/s"
            # The shortest tick for which a source lets rows gather is 2 ms.
            yield Figure(what, measured, "p95 under 2 ms", latency["p95_ms"] < 2)
            cluster.call("delete", "p")
