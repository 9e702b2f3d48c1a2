"""What an agent takes when idle, and what a node takes when it cannot keep up."""

import http.client
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import fixed_at
from figure import Figure
from gateways import cpu_seconds, gateways, proportional_bytes, resident_bytes
from throughput import etl_pipeline
from weir import Weir

MIB = 2**20
IDLE_SECONDS = 60


def idle(weir: Weir) -> Iterator[Figure]:
    with gateways(weir, "a", "b", report_interval="5s") as cluster:
        time.sleep(5)
        pid, before = cluster.agents["a"], cpu_seconds(cluster.agents["a"])
        time.sleep(IDLE_SECONDS)
        share, resident = (cpu_seconds(pid) - before) / IDLE_SECONDS, resident_bytes(pid) / MIB

    yield Figure("an idle agent's memory", f"{resident:.1f} MiB", "at most 20", resident <= 20)
    yield Figure("an idle agent's CPU", f"{share:.2%} of a core", "at most 0.5%", share <= 0.005)


def _flood(address: str, stop: threading.Event, answers: Counter[int]) -> None:
    body = "".join(f'{{"sensor":{row},"value":{row}}}\n' for row in range(2000))
    connection = http.client.HTTPConnection(address, timeout=30)
    while not stop.is_set():
        connection.request("POST", "/", body)
        answer = connection.getresponse()
        answer.read()
        answers[answer.status] += 1


def _overload(weir: Weir, riotbench: Path | None, seconds: float) -> list[tuple[float, ...]]:
    """The ETL is offered far more than its limit serves, and an HTTP source is flooded.

    Returns, for each second, the resident and the proportional MiB of the agents and workers.
    """
    with gateways(weir, "edge-1", "cloud-1") as cluster:
        limit = "mode: advise\ncpu_limit: {min: 200m, max: 200m}\n"
        cluster.call("apply", etl_pipeline(cluster, riotbench, "rate: 200000, ", limit))
        forecast = {"key": "sensor", "field": "value", "horizon": 100}
        steps = [
            ("in", "http-source", "edge-1", {"listen": "127.0.0.1:0"}),
            ("slow", "sliding-regression", "cloud-1", forecast),
            ("out", "file-sink", "cloud-1", {"path": "posted"}),
        ]
        posted = {
            "name": "posted",
            "cpu_limit": fixed_at(50),
            "operators": [
                dict(zip(("name", "kind", "pin", "config"), s, strict=True)) for s in steps
            ],
            "streams": [{"from": "in", "to": "slow"}, {"from": "slow", "to": "out"}],
        }
        address = cluster.call("apply", cluster.write("posted.json", posted))["addresses"]["in"]
        stop, answers = threading.Event(), Counter[int]()
        flood = threading.Thread(target=_flood, args=(address, stop, answers), daemon=True)
        flood.start()
        pids, samples, ends_at = cluster.pids(), [], time.monotonic() + seconds
        while time.monotonic() < ends_at:
            time.sleep(1)
            sizes = (resident_bytes, proportional_bytes)
            samples.append(tuple(sum(map(size, pids)) / MIB for size in sizes))
            for output in ("city-etl.senml", "posted"):
                (cluster.folder / output).write_bytes(b"")
        stop.set()
        flood.join()
        etl = cluster.pipelines()["city-etl"]
    if etl["offered_per_second"] < 2 * etl["processed_per_second"] or not answers[202]:
        raise SystemExit("the pipelines were not overloaded")
    return samples


def overload(weir: Weir, before: Weir, riotbench: Path | None, seconds: float) -> Iterator[Figure]:
    with ThreadPoolExecutor() as pool:
        own, earlier = pool.map(lambda build: _overload(build, riotbench, seconds), (weir, before))
    fifth, what = len(own) // 5, f"after {seconds / 60:.0f} min of overload"

    def peak(samples: list[tuple[float, ...]], column: int) -> float:
        return max(sample[column] for sample in samples)

    for column, kind in enumerate(("resident memory", "memory with shared pages counted once")):
        now, then = (peak(samples[-fifth:], column) for samples in (own, earlier))
        measured = f"{now / then:.2f}: {now:.0f} and {then:.0f} MiB"
        yield Figure(f"{kind} {what}", measured, "at most 0.5", now <= then / 2)
    growth = peak(own[-fifth:], 0) / peak(own[fifth : 2 * fifth], 0)
    what = "resident memory in the last fifth of that, over the second"
    yield Figure(what, f"{growth:.2f}", "at most 1.05", growth <= 1.05)
