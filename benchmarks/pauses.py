"""How long a sink's file stops growing when a stateful operator moves."""

import json
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cluster import Cluster, Json, fixed_at, up
from figure import Figure
from gateways import gateways
from weir import Weir

SMALL_MOVES = 100
LARGE_MOVES = 4
STATE_BYTES = 64 << 20
KEYS = 1_000_000
LATENCY = 0.020


def longest_gap(cluster: Cluster, action: Callable[[], object], linger: float) -> float:
    """From just before the action until `linger` seconds after it, and on to the next write."""
    output = cluster.folder / "out"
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
            moved.append(longest_gap(cluster, move, 0.05))
            still.append(longest_gap(cluster, partial(cluster.call, "status"), 0.05))
    measured = f"p95 {_p95_ms(moved):.1f} ms, and {_p95_ms(still):.1f} ms with no move"
    what = f"gap at the sink over {SMALL_MOVES} moves of 1,000 keys, on loopback"
    yield Figure(what, measured, "at most 25 ms", _p95_ms(moved) <= 25)


def large_state(weir: Weir) -> Iterator[Figure]:
    for bandwidth in ("100Mbps", "1Gbps"):
        lan = {"latency": "0.1ms", "bandwidth": "10Gbps"}
        fleet: Json = {
            "sites": [{"name": kind, "kind": kind, "lan": lan} for kind in ("edge", "cloud")],
            "links": [
                {"between": ["edge", "cloud"], "latency": f"{LATENCY}s", "bandwidth": bandwidth}
            ],
            "nodes": [
                {"name": name, "site": site, "cores": 1, "memory": "1GiB"}
                for name, site in (("gw", "edge"), ("vm", "cloud"))
            ],
        }
        with up(weir, fleet) as cluster:
            # Each key is stored with five more bytes.
            _apply(cluster, "gw", "vm", KEYS, math.ceil(STATE_BYTES / KEYS) - 5)
            state = cluster.pipelines()["p"]["operators"][1]["state_bytes"]
            gaps = [
                longest_gap(cluster, partial(cluster.call, "migrate", "p/count", "--to", to), 0.3)
                for to in ["vm", "gw"] * (LARGE_MOVES // 2)
            ]
            operators = [
                {"name": "in", "pin": "gw", "rate": 1, "event_size": 100},
                {"name": "count", "allow": ["vm"], "state": state},
            ]
            flow = {"operators": operators, "streams": [{"from": "in", "to": "count"}]}
            scenario = cluster.write("s.json", {**fleet, **flow, "placement": {"count": "gw"}})
            downtime = weir.json("plan", scenario)["metrics"]["downtime_s"]
        most = 1.3 * downtime + 4 * LATENCY
        yield Figure(
            f"gap at the sink with {state / 2**20:.0f} MiB of state, emulated {bandwidth} at 20 ms",
            f"{min(gaps):.2f} to {max(gaps):.2f} s; the model says {downtime:.2f} s",
            f"at most {most:.2f} s",
            max(gaps) <= most,
        )
