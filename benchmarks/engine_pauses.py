"""How long each engine's output stops when the ETL's stateful step moves."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from feed import PacedFeed

from cluster import Cluster
from engine_etl import BUILT_IN, HOME, engines, require_equal
from figure import Figure
from pauses import longest_gap
from weir import Weir

AWAY = "edge-2"
RATE = 1000
WARMING_MOVES = 10
MOVES = 20


def _feeding(followed: Path, rows: list[bytes]) -> PacedFeed:
    def lines(numbers: range) -> bytes:
        return b"".join(rows[number % len(rows)] for number in numbers)

    return PacedFeed(followed, RATE, lines, tick_seconds=0.005)


def _gaps_ms(cluster: Cluster, pipeline: str) -> tuple[list[float], float]:
    """Those of the moves, and the median of those with no move."""
    moved, still = [], []
    for node in islice(cycle((AWAY, HOME)), WARMING_MOVES + MOVES):
        time.sleep(0.4)
        still.append(1e3 * longest_gap(cluster.folder / "out", lambda: None, 0.1))
        move = partial(cluster.call, "migrate", f"{pipeline}/interpolate", "--to", node)
        moved.append(1e3 * longest_gap(cluster.folder / "out", move, 0.1))
    return sorted(moved[WARMING_MOVES:]), statistics.median(still)


def _whole_lines(output: Path) -> list[bytes]:
    return output.read_bytes().split(b"\n")[:-1]


def measure(weir: Weir, riotbench: Path | None) -> Iterator[Figure]:
    with engines(weir, riotbench, AWAY) as both:
        cluster = both.cluster
        followed, output = cluster.folder / "followed", cluster.folder / "out"
        followed.touch()
        both.start_flink(followed, output)
        with _feeding(followed, both.rows):
            flink, flink_still = _gaps_ms(cluster, both.flink_pipeline)
        total = len(_whole_lines(followed))

        def all_rows() -> list[bytes]:
            return lines if len(lines := _whole_lines(output)) >= total else []

        flink_lines = both.children.wait_for("Flink's output", all_rows)
        output.unlink()
        # A worker looks at a followed file only every 25 ms, which would hide its pause.
        both.start_built_in(f"path: city.senml.csv, loop: true, rate: {RATE}", output)
        own, own_still = _gaps_ms(cluster, BUILT_IN)
        own_lines = both.children.wait_for("the workers' output", all_rows, 60 + total / RATE)
        require_equal(own_lines[:total], flink_lines)
    ratio = statistics.median(own) / statistics.median(flink)
    sides = (f"{statistics.median(g):,.0f} ms ({g[0]:,.0f} to {g[-1]:,.0f})" for g in (own, flink))
    what = f"median gap at the sink over {MOVES} moves, workers over Flink"
    yield Figure(what, f"{ratio:.3f}: {' and '.join(sides)}", "at most 0.020", ratio <= 1 / 50)
    yield Figure("the same gaps with no move", f"{own_still:.0f} ms and {flink_still:.0f} ms")
