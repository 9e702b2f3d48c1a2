"""How fast a count is whose state is ten times its worker's memory limit."""

import random
import time
from collections.abc import Iterator

from cluster import Json, fixed_at
from figure import Figure
from gateways import gateways
from keyed import Counter
from weir import Weir

LIMIT_BYTES = 64 << 20
KEY_BYTES = 250
KEYS = 10 * LIMIT_BYTES // KEY_BYTES
EVENTS = 300_000


def _speed(counter: Counter, keys: int) -> float:
    rng, output = random.Random(keys), counter.cluster.folder / f"{counter.name}.out"
    rows = [rng.randrange(keys) for _ in range(EVENTS)]
    with output.open("rb") as lines:
        lines.seek(0, 2)
        started, seen = time.monotonic(), 0
        counter.send(rows)
        while (seen := seen + lines.read().count(b"\n")) < EVENTS:
            time.sleep(0.01)
    return EVENTS / (time.monotonic() - started)


def beyond_memory(weir: Weir) -> Iterator[Figure]:
    settings: Json = {"memory_limit": LIMIT_BYTES, "cpu_limit": fixed_at(1000)}
    with gateways(weir, "a") as cluster:
        small, large = (
            Counter(cluster, name, ("a", "a"), KEY_BYTES) for name in ("small", "large")
        )
        small.fill(1000, **settings)
        started = time.monotonic()
        large.fill(KEYS, **settings)
        filling = KEYS / (time.monotonic() - started)
        times = large.status("count")["state_bytes"] / LIMIT_BYTES
        in_memory = _speed(small, 1000)
        speeds = {
            "new keys": filling,
            "1,000 hot keys": _speed(large, 1000),
            "uniform keys": _speed(large, KEYS),
        }
        restarts = cluster.pipelines()["large"]["workers"][0]["restarts"]
        is_sound = large.is_right() and restarts == 0
    what = f"state of {times:.1f} times a memory limit of 64 MiB"
    yield Figure(what, f"{restarts} restarts", "right counts, no restart", is_sound and times >= 10)
    for load, speed in speeds.items():
        measured = f"{speed / in_memory:.2f}: {speed:,.0f} and {in_memory:,.0f} events/s"
        yield Figure(f"its speed with {load}, against a state of 1,000 keys", measured)
