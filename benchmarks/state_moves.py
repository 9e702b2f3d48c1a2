"""How long a sink's file stops growing while state of some size moves over a slow link."""

import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cluster import Cluster, Json, fixed_at, up
from figure import Figure
from keyed import Counter
from pauses import longest_gap
from weir import Weir

RATE = 1000
MOST_GAP = 0.150
_LAN = {"latency": "0.1ms", "bandwidth": "10Gbps"}
FLEET: Json = {
    "sites": [{"name": kind, "kind": kind, "lan": _LAN} for kind in ("edge", "cloud")],
    "links": [{"between": ["edge", "cloud"], "latency": "20ms", "bandwidth": "50Mbps"}],
    "nodes": [
        {"name": name, "site": site, "cores": 2, "memory": "1GiB"}
        for name, site in (("gw", "edge"), ("gw-2", "edge"), ("vm", "cloud"))
    ],
}


def _worst_p95_ms(cluster: Cluster, until: threading.Event) -> float:
    worst = 0.0
    while not until.wait(0.5):
        worst = max(worst, cluster.pipelines()["neighbour"]["p95_ms"] or 0.0)
    return worst


def _move(cluster: Cluster, to: str) -> tuple[float, Json, float]:
    """Returns the longest gap, the move, and the worst interval of a pipeline on the same link."""
    moves, ended = [], threading.Event()
    migrate = partial(cluster.call, "migrate", "p/count", "--to", to)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(_worst_p95_ms, cluster, ended)
        try:
            gap = longest_gap(cluster.folder / "p.out", lambda: moves.append(migrate()), 1.0)
        finally:
            ended.set()
    return gap, moves[0], neighbour.result()


def by_size(weir: Weir, mebibytes: list[int]) -> Iterator[Figure]:
    for size in mebibytes:
        key_bytes = 250 if size > 16 else 16
        keys, rng = (size << 20) // (key_bytes + 5), random.Random(size)
        settings: Json = {"slo": {"p95": "200ms"}, "cpu_limit": fixed_at(1000)}
        with up(weir, FLEET) as cluster:
            counter = Counter(cluster, "p", ("gw", "gw"), key_bytes)
            counter.fill(keys, **settings)
            counter.play(
                (rng.randrange(keys) for _ in range(RATE * (100 + size))), RATE, **settings
            )
            neighbour = Counter(cluster, "neighbour", ("gw", "vm"))
            neighbour.play(range(200 * (100 + size)), 200, slo={"p95": "200ms"})
            time.sleep(4)
            usual = cluster.pipelines()["neighbour"]["p95_ms"]
            runs = [_move(cluster, to) for to in (["vm", "gw"] * 2 if size <= 16 else ["vm"])]
            if size <= 16:
                counter.apply(RATE, moves="paused", **settings)
                paused = _move(cluster, "vm")[0]
            is_right = counter.is_right()
        gap, move, _ = max(runs, key=lambda run: run[0])
        what = f"{keys:,} keys in {move['transferred_bytes'] / 2**20:,.0f} MiB"
        measured = (
            f"{1e3 * gap:.0f} ms; paused for {move['pause_ms']:.0f} ms, "
            f"and {move['predicted_pause_ms']:.0f} ms predicted"
        )
        target = "at most 150 ms, and right counts"
        yield Figure(f"gap at the sink, {what}", measured, target, gap <= MOST_GAP and is_right)
        worst = max(run[2] for run in runs)
        yield Figure("a neighbour's worst p95 meanwhile", f"{worst:.0f} ms, against {usual:.0f} ms")
        if size <= 16:
            yield Figure("the gap with `moves: paused`", f"{1e3 * paused:,.0f} ms")
