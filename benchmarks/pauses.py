"""How long a sink's file stops growing when a stateful operator moves."""

import json
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from cluster import Cluster, Json, fixed_at
from figure import Figure
from gateways import gateways
from weir import Weir

SMALL_MOVES = 100


def longest_gap(output: Path, action: Callable[[], object], linger: float) -> float:
    """From just before the action until `linger` seconds after it, and on to the next write."""
    with ThreadPoolExecutor(1) as pool:
        size, grew_at, longest, ends_at = output.stat().st_size, time.monotonic(), 0.0, math.inf
        acting = pool.submit(action)
        while grew_at < ends_at:
            time.sleep(0.0003)
            now = time.monotonic()
            if size != (size := output.stat().st_size):
                longest, grew_at = max(longest, now - grew_at), now
            if acting.done():
                acting.result()
                ends_at = min(ends_at, now + linger)
    return longest


def _apply(cluster: Cluster, first: str, last: str, keys: int, key_bytes: int) -> None:
    """Fills a running count with keys, and then sends 1,000 events a second through it."""
    rows = (json.dumps({"key": f"{key:0{key_bytes}}"}) + "\n" for key in range(keys))
    (cluster.folder / "in").write_text("".join(rows))

    def pipeline(**source: object) -> Json:
        steps = [
            {"name": "in", "kind": "file-source", "pin": first, "config": {"path": "in", **source}},
            {"name": "count", "kind": "running-count", "config": {"key": "key"}},
            {"name": "out", "kind": "file-sink", "pin": last, "config": {"path": "out"}},
        ]
        streams = [{"from": "in", "to": "count"}, {"from": "count", "to": "out"}]
        settings = {"mode": "advise", "slo": {"p95": "50ms"}, "cpu_limit": fixed_at(1000)}
        return {"name": "p", "operators": steps, "streams": streams, **settings}

    cluster.apply(pipeline())
    while (cluster.pipelines()["p"]["operators"][2]["events_in"] or 0) < keys:
        time.sleep(0.2)
    cluster.apply(pipeline(loop=True, rate=1000))
    time.sleep(2)


def _p95_ms(gaps: list[float]) -> float:
    return 1e3 * sorted(gaps)[math.ceil(0.95 * len(gaps)) - 1]


def small_state(weir: Weir) -> Iterator[Figure]:
    with gateways(weir, "a", "b", "c") as cluster:
        _apply(cluster, "a", "c", keys=1000, key_bytes=8)
        moved, still = [], []
        for index in range(SMALL_MOVES):
            move = partial(cluster.call, "migrate", "p/count", "--to", "bca"[index % 3])
            moved.append(longest_gap(cluster.folder / "out", move, 0.05))
            still.append(longest_gap(cluster.folder / "out", partial(cluster.call, "status"), 0.05))
    measured = f"p95 {_p95_ms(moved):.1f} ms, and {_p95_ms(still):.1f} ms with no move"
    what = f"gap at the sink over {SMALL_MOVES} moves of 1,000 keys, on loopback"
    yield Figure(what, measured, "at most 25 ms", _p95_ms(moved) <= 25)
