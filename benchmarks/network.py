"""A scenario's nodes, and the hops between any two of them."""

import heapq
from dataclasses import dataclass
from typing import Any

import units


@dataclass(frozen=True)
class Hop:
    """One direction of a link. Nodes and sites share a namespace, so the ends identify it."""

    start: str
    end: str
    latency: float
    bandwidth: float

    def transfer(self, size: float) -> float:
        return 8 * size / self.bandwidth


Route = tuple[Hop, ...]


@dataclass(frozen=True)
class Node:
    site: str
    cloud: bool
    cores: float
    speed: float
    memory: float
    schedulable: bool
    up: Hop
    down: Hop


class Network:
    def __init__(self, scenario: dict[str, Any]) -> None:
        sites = {site["name"]: site for site in scenario["sites"]}
        self.nodes = {node["name"]: _node(node, sites[node["site"]]) for node in scenario["nodes"]}
        leaving: dict[str, list[Hop]] = {name: [] for name in sites}
        for link in scenario.get("links", []):
            a, b = link["between"]
            leaving[a].append(_hop(a, b, link))
            leaving[b].append(_hop(b, a, link))
        self._wan = {name: _routes_from(name, leaving) for name in sites}

    def route(self, sender: str, receiver: str) -> Route | None:
        if sender == receiver:
            return ()
        a, b = self.nodes[sender], self.nodes[receiver]
        wan = self._wan[a.site].get(b.site)
        return None if wan is None else (a.up, *wan, b.down)

    def span(self) -> float:
        routes = (route for routes in self._wan.values() for route in routes.values())
        longest = max(sum(hop.latency for hop in route) for route in routes)
        return longest + 2 * max(node.up.latency for node in self.nodes.values())


def _hop(start: str, end: str, link: dict[str, Any]) -> Hop:
    return Hop(start, end, units.duration(link["latency"]), units.bandwidth(link["bandwidth"]))


def _node(node: dict[str, Any], site: dict[str, Any]) -> Node:
    lan = site["lan"] | node.get("lan", {})
    return Node(
        site=site["name"],
        cloud=site["kind"] == "cloud",
        cores=node.get("cores", 1),
        speed=node.get("speed", 1),
        memory=units.size(node["memory"]),
        schedulable=node.get("schedulable", True),
        up=_hop(node["name"], site["name"], lan),
        down=_hop(site["name"], node["name"], lan),
    )


def _routes_from(origin: str, leaving: dict[str, list[Hop]]) -> dict[str, Route]:
    """Dijkstra on whole nanoseconds, with ties going to the widest narrowest link."""
    routes: dict[str, Route] = {}
    # The site it came from ends every tie, so that routes are never compared.
    queue: list[tuple[int, float, str, str, Route]] = [(0, -float("inf"), origin, origin, ())]
    while queue:
        nanos, narrowness, site, _, route = heapq.heappop(queue)
        if site in routes:
            continue
        routes[site] = route
        for hop in leaving[site]:
            rank = nanos + round(hop.latency * 1e9), max(narrowness, -hop.bandwidth)
            heapq.heappush(queue, (*rank, hop.end, site, (*route, hop)))
    return routes
