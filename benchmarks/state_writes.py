"""What checkpoints write to the disk and send to the copy, and what recording the order adds."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from cluster import Json
from figure import Figure
from gateways import Gateways, gateways
from keyed import Counter
from weir import Weir

DAY = 86_400
# By then the merges of the filling are over, and the first copy has been made.
SETTLE_SECONDS = 65


def _written(pid: int, counter: str = "write_bytes") -> int:
    """`write_bytes` counts the pages that a process has dirtied, and `wchar` its bytes."""
    lines = Path(f"/proc/{pid}/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{counter}:"))


def _rates(seconds: float, readings: list[Callable[[], int]]) -> list[float]:
    before = [read() for read in readings]
    time.sleep(seconds)
    return [(read() - start) / seconds for read, start in zip(readings, before, strict=True)]


def _worker(cluster: Gateways, name: str) -> int:
    return int(cluster.pipelines()[name]["workers"][0]["pid"])


def _counter(stack: ExitStack, weir: Weir, keys: int, rate: float, seconds: float) -> Gateways:
    """Fills a count on the node `a`, whose copy `b` holds, and then changes keys at random."""
    cluster, rng = stack.enter_context(gateways(weir, "a", "b")), random.Random(1)
    counter = Counter(cluster, "p", ("a", "a"))
    counter.fill(keys)
    if rate:
        counter.play((rng.randrange(keys) for _ in range(int(rate * (seconds + 900)))), rate)
    return cluster


def by_keys(weir: Weir, seconds: float) -> Iterator[Figure]:
    with ExitStack() as stack:
        clusters = [_counter(stack, weir, keys, 100, seconds) for keys in (1_000_000, 1000)]
        many = clusters[0]
        # A copy that nobody waits for is followed by a rest, which is long after a large one.
        time.sleep(SETTLE_SECONDS + many.pipelines()["p"]["operators"][2]["state_bytes"] / 65_536)
        workers = [_worker(cluster, "p") for cluster in clusters]
        copies = [partial(_written, cluster.agents["b"], "wchar") for cluster in clusters]
        rates = _rates(seconds, [*(partial(_written, pid) for pid in workers), *copies])
    for what, (large, small) in (("written to disk", rates[:2]), ("sent to the copy", rates[2:])):
        measured = f"{large / small:.2f}: {large:,.0f} and {small:,.0f} bytes/s"
        what = f"bytes {what} with 1,000,000 keys against 1,000, at 100 changes a second"
        yield Figure(what, measured, "at most 3", large <= 3 * small)


def in_a_day(weir: Weir, before: Weir | None, seconds: float) -> Iterator[Figure]:
    loads = {
        "idle": (1000, 0),
        "10 keys, 1 event/s": (10, 1),
        "100,000 keys, 10 events/s": (100_000, 10),
    }
    builds = [weir, *([before] if before else [])]
    with ExitStack() as stack:
        clusters = [
            _counter(stack, own, *load, seconds) for load in loads.values() for own in builds
        ]
        time.sleep(SETTLE_SECONDS)
        pids = [pid for own in clusters for pid in (_worker(own, "p"), own.agents["a"])]
        parts = _rates(seconds, [partial(_written, pid) for pid in pids])
    rates = [worker + agent for worker, agent in zip(parts[::2], parts[1::2], strict=True)]
    for index, load in enumerate(loads):
        own = rates[index * len(builds) :][: len(builds)]
        measured = ", against ".join(f"{rate * DAY / 1e6:,.0f} MB" for rate in own)
        yield Figure(f"bytes written a day: {load}", measured)


def _fan_in(name: str, sink_node: str, **settings: object) -> Json:
    source = {"path": "in", "format": "jsonl", "loop": True, "rate": 250}
    operators = [
        {"name": "one", "kind": "file-source", "pin": "a", "config": source},
        {"name": "two", "kind": "file-source", "pin": "a", "config": source},
        {"name": "count", "kind": "running-count", "pin": "a", "config": {"key": "id"}},
        {"name": "out", "kind": "file-sink", "pin": sink_node, "config": {"path": name}},
    ]
    pairs = [("one", "count"), ("two", "count"), ("count", "out")]
    streams = [{"from": a, "to": b} for a, b in pairs]
    return {"name": name, "mode": "advise", "operators": operators, "streams": streams, **settings}


def of_order(weir: Weir, seconds: float) -> Iterator[Figure]:
    cases: dict[str, tuple[str, Json]] = {
        "`allow_changed_repeats`, sink on another node": ("b", {"allow_changed_repeats": True}),
        "sink on the same node": ("a", {}),
        "sink on another node, objective 1 s": ("b", {}),
        "sink on another node, objective 50 ms": ("b", {"slo": {"p95": "50ms"}}),
    }
    with gateways(weir, "a", "b") as cluster:
        (cluster.folder / "in").write_text("".join(f'{{"id":{key}}}\n' for key in range(100)))
        names = [f"p{index}" for index in range(len(cases))]
        for name, (node, settings) in zip(names, cases.values(), strict=True):
            cluster.apply(_fan_in(name, node, **settings))
        time.sleep(5)
        pids = [_worker(cluster, name) for name in names]
        intervals, before = int(seconds / 4), [_written(pid) for pid in pids]
        statuses = list(cluster.watch(intervals))
        for what, name, pid, start in zip(cases, names, pids, before, strict=True):
            p95 = statistics.median(status[name]["p95_ms"] for status in statuses)
            daily = (_written(pid) - start) / intervals * DAY / 1e9
            yield Figure(
                f"fan-in at 500 events/s: {what}", f"p95 {p95:.1f} ms, {daily:.1f} GB a day"
            )
