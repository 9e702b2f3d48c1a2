"""A chain of two shops and a cloud, and pipelines for it."""

import json
from itertools import pairwise
from typing import Any

from harness import Cluster

Json = dict[str, Any]

SHOPS = ["lille", "lyon"]
LINK = {"latency": "2ms", "bandwidth": "100Mbps"}
FLEET = {
    "sites": [
        {"name": "cloud", "kind": "cloud", "lan": LINK},
        *(
            {"name": shop, "kind": "edge", "lan": LINK, "labels": {"kind": "shop"}}
            for shop in SHOPS
        ),
    ],
    "links": [{"between": [shop, "cloud"], **LINK} for shop in SHOPS],
    "nodes": [
        {"name": "cloud-1", "site": "cloud", "memory": "1GiB"},
        *(
            {"name": f"{shop}-1", "site": shop, "memory": "1GiB", "labels": {"role": "till"}}
            for shop in SHOPS
        ),
    ],
}


def chain(name: str, operators: list[tuple[str, str, Json, Json]], **settings: object) -> Json:
    return {
        "name": name,
        "operators": [
            {"name": name, "kind": kind, "config": config, **place}
            for name, kind, place, config in operators
        ],
        "streams": [{"from": a[0], "to": b[0]} for a, b in pairwise(operators)],
        **settings,
    }


def fridges(name: str, report: str = "report.jsonl") -> Json:
    """Each shop checks `t`, and the fleet-wide part checks `kwh`."""
    here, central = {"pin": {"role": "till"}}, {"allow": "cloud", "fleet_wide": True}
    operators = [
        ("in", "file-source", here, {"path": name + "-${site}.jsonl", "follow": True}),
        ("warm", "filter", here, {"expression": "t > 8"}),
        ("costly", "filter", central, {"expression": "kwh > 1"}),
        ("out", "file-sink", central, {"path": f"{name}-{report}"}),
    ]
    rollout = {"soak": "1s"}
    return chain(name, operators, for_each={"kind": "shop"}, slo={"p95": "10s"}, rollout=rollout)


def counts(shops: Cluster, name: str, rate: int = 10, **settings: object) -> Json:
    """From lyon to the cloud, which gets next to nothing."""
    (shops.directory / "counts.jsonl").write_text(json.dumps({"fridge": "a"}) + "\n")
    source = {"path": "counts.jsonl", "rate": rate, "loop": True}
    operators = [
        ("in", "file-source", {"pin": "lyon-1"}, source),
        ("count", "running-count", {}, {"key": "fridge"}),
        ("none", "filter", {"pin": "lyon-1"}, {"expression": "fridge == 'b'"}),
        ("out", "file-sink", {"pin": "cloud-1"}, {"path": f"{name}.jsonl"}),
    ]
    return chain(name, operators, placement={"count": "lyon-1"}, pause_budget="0s", **settings)


def send(shops: Cluster, name: str, shop: str, reading: Json, times: int = 40) -> None:
    with (shops.directory / f"{name}-{shop}.jsonl").open("a") as file:
        file.write((json.dumps(reading) + "\n") * times)


def start_fridges(shops: Cluster, name: str) -> None:
    for shop in SHOPS:
        send(shops, name, shop, {"t": 9, "kwh": 2})
    shops.apply(fridges(name))


def halt_fridges(shops: Cluster, name: str) -> None:
    """Applies a revision whose sink cannot start. It returns before the rollout has halted."""
    (shops.directory / f"{name}-folder").mkdir()
    shops.apply(fridges(name, report="folder"), "--no-wait")
