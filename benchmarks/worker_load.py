"""How many rows a busy worker handles for its CPU time, and on a second core."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from chains import COUNT, FILTER, MAP, NODE, WINDOW, Step, chain, rows
from cluster import fixed_at
from figure import Figure, compare
from gateways import Gateways, cpu_seconds, gateways
from weir import Weir

ROWS = 1_000_000
ROUNDS = 9
JOBS = {"filter, map and keyed count": (FILTER, MAP, COUNT), "keyed time window": (WINDOW,)}


@dataclass(frozen=True)
class Run:
    rows_per_cpu_second: float
    rows_per_second: float
    output: bytes


def run(cluster: Gateways, steps: Sequence[Step], millicores: int, count: int = ROWS) -> Run:
    """Gives a waiting pipeline all its rows at once. It is done when its output stops growing."""
    folder = cluster.folder
    followed, output = folder / "job.in", folder / "job.out"
    followed.touch()
    cluster.apply(chain("job", {"follow": True}, *steps, cpu_limit=fixed_at(millicores)))
    pids = cluster.pids()
    os.link(folder / "rows", folder / "next")
    before, started = sum(map(cpu_seconds, pids)), time.monotonic()
    (folder / "next").rename(followed)
    size, grew_at = 0, started
    while time.monotonic() - grew_at < (0.5 if size else 60):
        time.sleep(0.01)
        if (now := output.stat().st_size) > size:
            size, grew_at = now, time.monotonic()
    spent, written = sum(map(cpu_seconds, pids)) - before, output.read_bytes()
    cluster.call("delete", "job")
    followed.unlink()
    output.unlink()
    return Run(count / spent, count / (grew_at - started), written)


def _require_same(one: Run, other: Run) -> None:
    if not one.output or one.output != other.output:
        raise SystemExit("two runs of one job wrote different outputs")


def jobs(weir: Weir, before: Weir) -> Iterator[Figure]:
    with gateways(weir, NODE) as own, gateways(before, NODE) as earlier:
        text = rows(ROWS)
        for cluster in (own, earlier):
            (cluster.folder / "rows").write_text(text)
        for name, steps in JOBS.items():
            pairs = []
            for _ in range(ROUNDS):
                now, then = run(own, steps, 1000), run(earlier, steps, 1000)
                _require_same(now, then)
                pairs.append((now.rows_per_cpu_second, then.rows_per_cpu_second))
            ratio, measured = compare(pairs, "")
            yield Figure(f"{name}, rows per CPU-second", measured, "at least 2.5", ratio >= 2.5)


def cores(weir: Weir) -> Iterator[Figure]:
    with gateways(weir, NODE) as cluster:
        (cluster.folder / "rows").write_text(rows(ROWS))
        pairs = []
        for _ in range(ROUNDS):
            two, one = (run(cluster, (FILTER, MAP, COUNT), limit) for limit in (2000, 1000))
            _require_same(two, one)
            pairs.append((two.rows_per_second, one.rows_per_second))
    ratio, measured = compare(pairs, "/s")
    yield Figure("rows a second on two cores over one", measured, "above 1", ratio > 1)
