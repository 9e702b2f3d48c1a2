"""The filter job and the window job on Benthos, a light stream processor in Go."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from chains import NODE, rows
from cluster import Json
from figure import Figure, compare
from gateways import gateways
from weir import Weir
from worker_load import JOBS, run

PACKAGE = "github.com/redpanda-data/benthos/v4/cmd/benthos"
VERSION = "v4.60.0"
ROWS = 200_000
ROUNDS = 3

_FILTER = """
root = if this.heat > 10 && this.state == "on" {
  this.assign({"fahrenheit": this.heat * 1.8 + 32, "count": count(this.sensor)})
} else { deleted() }
"""
_WINDOW = """
let start = this.timestamp - this.timestamp % 10000
root = if batch_index() == 0 {
  {"sensor": this.sensor, "window_start": $start, "window_end": $start + 10000,
   "n": batch_size(), "mean": json("heat").from_all().sum() / batch_size()}
} else { deleted() }
"""
# Each job has a batch size, and processors. Benthos has no windows that close by event time, so
# it is told how many rows a window has. It keeps no checkpoints either.
_JOBS: dict[str, tuple[int, list[Json]]] = {
    "filter, map and keyed count": (1000, [{"mapping": _FILTER}]),
    "keyed time window": (
        10_000,
        [{"group_by_value": {"value": "${! this.sensor }"}}, {"mapping": _WINDOW}],
    ),
}


def _build(folder: Path) -> Path:
    program = folder / "benthos"
    if not program.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "go.mod").write_text("module peer\n")
        subprocess.check_call(["go", "get", f"{PACKAGE}@{VERSION}"], cwd=folder)
        subprocess.check_call(["go", "build", "-o", program, PACKAGE], cwd=folder)
    return program


def _run(program: Path, folder: Path, job: str) -> tuple[float, bytes]:
    """Returns its rows per CPU-second, and its output."""
    batch, processors = _JOBS[job]
    output = folder / "benthos.out"
    file = {"file": {"paths": [str(folder / "rows")]}}
    config = {
        "http": {"enabled": False},
        "logger": {"level": "ERROR"},
        "input": {"batched": {"child": file, "policy": {"count": batch}}},
        "pipeline": {
            "threads": 1,
            "processors": [*processors, {"archive": {"format": "lines"}}],
        },
        "output": {"file": {"path": str(output), "codec": "lines"}},
    }
    (folder / "benthos.yaml").write_text(json.dumps(config))
    # With one thread, Go spends no CPU on looking for work.
    environment = {**os.environ, "GOMAXPROCS": "1"}
    process = subprocess.Popen([program, "run", folder / "benthos.yaml"], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"Benthos exited with {process.returncode}")
    written = output.read_bytes()
    output.unlink()
    return ROWS / (usage.ru_utime + usage.ru_stime), written


def _records(output: bytes) -> set[str]:
    """The two order their fields differently, and write whole floats differently."""

    def number(text: str) -> float:
        return round(float(text), 6)

    return {
        json.dumps(json.loads(line, parse_float=number, parse_int=number), sort_keys=True)
        for line in output.splitlines()
    }


def measure(weir: Weir, folder: Path) -> Iterator[Figure]:
    program = _build(folder)
    with gateways(weir, NODE) as cluster:
        (cluster.folder / "rows").write_text(rows(ROWS))
        for job, steps in JOBS.items():
            pairs = []
            for _ in range(ROUNDS):
                own = run(cluster, steps, 1000, ROWS)
                rate, output = _run(program, cluster.folder, job)
                ours, theirs = _records(own.output), _records(output)
                # Weir keeps each key's last window open, since more rows of it may come.
                if not ours <= theirs or len(theirs) - len(ours) not in (0, 1000):
                    raise SystemExit(f"Benthos wrote other records for the {job}")
                pairs.append((own.rows_per_cpu_second, rate))
            yield Figure(f"{job}, rows per CPU-second, over Benthos", compare(pairs, "")[1])
