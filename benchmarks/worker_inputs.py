"""What an event costs a fleet-wide operator that has one input, and one that has a thousand."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from chains import COUNT, rows
from cluster import Json, fixed_at
from figure import Figure, compare
from gateways import Gateways, cpu_seconds, gateways
from weir import Weir

# Up to this rate, a source with a tight objective sends each event in a message of its own.
RATE = 400
# A pipeline has too few operators for a thousand sources, so they are spread over instances.
SITES = 4
ROUNDS = 5
SECONDS = 8


def _pipeline(sites: int, sources: int) -> Json:
    def source(index: int) -> Json:
        # The rates differ, so that the sources do not fall due together.
        rate = RATE / (sites * sources) * (0.5 + (index + 0.5) / sources)
        config = {"path": "rows", "loop": True, "rate": rate}
        pin = {"role": "sender"}
        return {"name": f"in-{index}", "kind": "file-source", "pin": pin, "config": config}

    wide = {"fleet_wide": True, "pin": "hub"}
    senders = [source(index) for index in range(sources)]
    return {
        "name": "many",
        "for_each": {"kind": "plant"},
        "mode": "advise",
        "slo": {"p95": "50ms"},
        "cpu_limit": fixed_at(1000),
        "operators": [
            *senders,
            {"name": "count", "kind": COUNT[0], "config": COUNT[1], **wide},
            {"name": "out", "kind": "file-sink", "config": {"path": "out"}, **wide},
        ],
        "streams": [
            *({"from": sender["name"], "to": "count"} for sender in senders),
            {"from": "count", "to": "out"},
        ],
    }


@contextmanager
def _fleet(weir: Weir, sites: int, sources: int) -> Iterator[Gateways]:
    plants = [f"plant-{index}" for index in range(sites)]
    with gateways(weir, "hub", *plants, report_interval="5s") as cluster:
        fleet = {
            "sites": [
                {"name": "centre", "kind": "edge"},
                *({"name": f"at-{n}", "kind": "edge", "labels": {"kind": "plant"}} for n in plants),
            ],
            "nodes": [
                {"name": "hub", "site": "centre"},
                *({"name": n, "site": f"at-{n}", "labels": {"role": "sender"}} for n in plants),
            ],
        }
        (cluster.folder / "rows").write_text(rows(100))
        cluster.call("apply", cluster.write("fleet.json", fleet))
        cluster.apply(_pipeline(sites, sources))
        time.sleep(15)
        yield cluster


def _microseconds_per_event(weir: Weir, sites: int, sources: int) -> list[float]:
    with _fleet(weir, sites, sources) as cluster:
        pids = [cluster.agents["hub"], cluster.pipelines()["many"]["workers"][0]["pid"]]

        def totals() -> tuple[float, int]:
            return sum(map(cpu_seconds, pids)), (cluster.folder / "out").read_bytes().count(b"\n")

        costs = []
        for _ in range(ROUNDS):
            cpu_before, events_before = totals()
            time.sleep(SECONDS)
            cpu, events = totals()
            if abs((events - events_before) / (RATE * SECONDS) - 1) > 0.1:
                raise SystemExit(f"{events - events_before} events came in {SECONDS} s")
            costs.append(1e6 * (cpu - cpu_before) / (events - events_before))
        return costs


def measure(weir: Weir) -> Iterator[Figure]:
    many = _microseconds_per_event(weir, SITES, 1000 // SITES)
    one = _microseconds_per_event(weir, 1, 1)
    ratio, measured = compare(list(zip(many, one, strict=True)), " µs")
    yield Figure("CPU for each event, 1,000 inputs over one", measured, "at most 1.3", ratio <= 1.3)
