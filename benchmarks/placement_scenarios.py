"""Draws scenarios as section 4.1 and Table 2 of Veith et al. (ICPP 2019) describe them."""

import random
from collections import Counter
from itertools import combinations
from typing import Any

Json = dict[str, Any]

# The paper has eleven graphs but does not give their orders, so these are our choice.
ORDERS = range(8, 29, 2)
# The smallest graphs have a single path. A longer chain would filter away nearly every event.
_LONGEST_CHAIN = 10
_EDGE_SITES = "edge-a", "edge-b"
_PIS = {f"{site}-pi-{number}": site for site in _EDGE_SITES for number in range(20)}
_SERVERS = "server-0", "server-1"
# The paper prints 4,74 and 304,51 MIPS, which suit these processors only as thousands.
_PI_SPEED, _SERVER_SPEED = 4.74, 304.51
_STATEFUL = 0.2


def generate(rng: random.Random, order: int) -> Json:
    """An undeployed scenario with so many operators, counting its sources and sinks."""
    return {
        "prices": {"tariff": "azure-iot-hub"},
        "routing": "chosen",
        "queueing": "isolated",
        "max_utilisation": 1,
        # This is also downtime's scale. Under the default of 10 s its weight would hardly count.
        "pause_budget": "250ms",
        **_fleet(rng),
        **_application(rng, order),
    }


def _fleet(rng: random.Random) -> Json:
    def lan() -> Json:
        return {"latency": f"{rng.uniform(0.015, 0.8):.4f}ms", "bandwidth": "100Mbps"}

    sites: list[Json] = [{"name": name, "kind": "edge", "lan": lan()} for name in _EDGE_SITES]
    # The paper describes only the edge's LANs, so the cloud's is as wide as its WAN.
    sites.append({"name": "cloud", "kind": "cloud", "lan": lan() | {"bandwidth": "1Gbps"}})
    links = [
        {"between": pair, "latency": f"{rng.uniform(65, 85):.2f}ms", "bandwidth": "1Gbps"}
        for pair in combinations((site["name"] for site in sites), 2)
    ]
    nodes = [
        {"name": name, "site": site, "speed": _PI_SPEED, "memory": "1GB", "lan": lan()}
        for name, site in _PIS.items()
    ]
    nodes += [
        {"name": name, "site": "cloud", "speed": _SERVER_SPEED, "memory": "1TB"}
        for name in _SERVERS
    ]
    return {"sites": sites, "links": links, "nodes": nodes}


def _application(rng: random.Random, order: int) -> Json:
    inputs = _graph(rng, order)
    outputs = Counter(sender for senders in inputs for sender in senders)
    inner = [index for index in range(order) if inputs[index] and outputs[index]]
    stateful = rng.sample(inner, round(_STATEFUL * order))
    depths: list[int] = []
    for senders in inputs:
        depths.append(1 + max((depths[sender] for sender in senders), default=0))
    # The path with the most operators stands for the paper's critical path.
    critical_sink = depths.index(max(depths))

    operators = []
    for index in range(order):
        operator: Json = {"name": f"op-{index}"}
        if index in inner:
            operator |= _behaviour(rng)
        else:
            operator["pin"] = rng.choice(_SERVERS if index == critical_sink else list(_PIS))
        if index in stateful:
            operator["window"] = rng.randint(1, 100)
        if not inputs[index]:
            # Table 2 gives the size in bits a second, which is no size, so we read it as bytes.
            operator |= {"rate": rng.randint(1000, 10_000), "event_size": rng.randint(100, 2500)}
        operators.append(operator)
    streams = [
        {"from": f"op-{sender}", "to": f"op-{index}", "share": 1 / outputs[sender]}
        for index, senders in enumerate(inputs)
        for sender in senders
    ]
    return {"operators": operators, "streams": streams}


def _behaviour(rng: random.Random) -> Json:
    return {
        # An instruction takes a nanosecond on the reference core.
        "cpu": f"{rng.randint(1000, 10_000)}ns",
        "memory": rng.randint(100, 7500),
        "selectivity": rng.randint(10, 100) / 100,
        "size_ratio": rng.randint(10, 100) / 100,
    }


def _graph(rng: random.Random, order: int) -> list[list[int]]:
    """The senders of each operator. They all come before it, so there is no cycle."""
    if order <= _LONGEST_CHAIN:
        return [[], *([index] for index in range(order - 1))]
    sources, sinks = 1 + order // 14, 1 + order // 8
    # The first operator joins the sources, so that the graph is in one piece.
    inputs: list[list[int]] = [[] for _ in range(sources)] + [list(range(sources))]
    for index in range(sources + 1, order - sinks):
        inputs.append([rng.randrange(index)])
    inner = range(sources, order - sinks)
    ends = [index for index in inner if not any(index in senders for senders in inputs)]
    ends += rng.choices(inner, k=max(0, sinks - len(ends)))
    return inputs + [ends[sink::sinks] for sink in range(sinks)]
