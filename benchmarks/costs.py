"""The cost model under isolated queueing, where each operator and stream has a price of its own.

It shares no code with Weir, so that agreement between the two means something.
"""

import math
from dataclasses import dataclass
from typing import Any

import units
from flows import Operator, Stream, flows
from network import Hop, Network

_MINUTES_PER_MONTH = 43_200
_WEIGHTS = {"latency": 0.4, "wan": 0.2, "money": 0.2, "downtime": 0.2}
_PRICES = {"million_messages": 1.0, "million_connection_minutes": 0.08, "message_size": "5KiB"}

Resource = Hop | tuple[str, str]


@dataclass(frozen=True)
class Choice:
    """One way to place an operator or a stream. Each use is a share of what a plan may take."""

    cost: float
    uses: dict[Resource, float]
    pause: float = 0.0


class Costs:
    def __init__(self, scenario: dict[str, Any]) -> None:
        self.network = Network(scenario)
        self.flows = flows(scenario)
        self._current: dict[str, str] = scenario.get("placement", {})
        self._ceiling: float = scenario.get("max_utilisation", 0.9)
        self._prices: dict[str, Any] = _PRICES | scenario.get("prices", {})
        self._budget = math.inf
        if "pause_budget" in scenario:
            self._budget = units.duration(scenario["pause_budget"])

        work = sum(op.paths * op.cpu for op in self.flows.operators)
        scales = {
            "latency": 2 * self.network.span() * self.flows.paths + work,
            "wan": sum(stream.rate * stream.size for stream in self.flows.streams),
            "money": sum(self._bill(stream) for stream in self.flows.streams),
            "downtime": 10.0 if math.isinf(self._budget) else self._budget,
        }
        weights: dict[str, float] = scenario.get("objective", _WEIGHTS)
        self.per_unit = {
            metric: weights.get(metric, 0) / sum(weights.values()) / scale if scale else 0.0
            for metric, scale in scales.items()
        }

    def operator(self, op: Operator, name: str) -> Choice | None:
        """Running `op` on a node, or None if that breaks a constraint by itself."""
        node = self.network.nodes[name]
        if op.pin != name and (op.pin is not None or not node.schedulable):
            return None
        if op.allow is not None and name not in op.allow and node.site not in op.allow:
            return None
        service = op.cpu / (node.speed * min(1, node.cores))
        if op.rate * service >= self._ceiling or op.memory > node.memory:
            return None

        origin = self._current.get(op.name, name)
        move = self.network.route(origin, name) if origin in self.network.nodes else ()
        if move is None:
            return None
        pause = sum(hop.transfer(op.memory) + hop.latency for hop in move)
        if pause > self._budget:
            return None

        uses: dict[Resource, float] = {
            ("cpu", name): op.rate * op.cpu / (node.speed * node.cores) / self._ceiling,
            ("memory", name): op.memory / node.memory if op.memory else 0.0,
        }
        time = service / (1 - op.rate * service)
        return Choice(self.per_unit["latency"] * op.paths * time, uses, pause)

    def stream(self, stream: Stream, sender: str, receiver: str) -> Choice | None:
        """Carrying `stream` between two nodes, or None if that breaks a constraint by itself."""
        route = self.network.route(sender, receiver)
        if route is None:
            return None
        time = 0.0
        uses: dict[Resource, float] = {}
        for hop in route:
            transfer = hop.transfer(stream.size)
            load = stream.rate * transfer
            if load >= self._ceiling:
                return None
            time += transfer / (1 - load) + hop.latency
            uses[hop] = load / self._ceiling

        a, b = self.network.nodes[sender], self.network.nodes[receiver]
        cost = self.per_unit["latency"] * stream.paths * time
        if a.site != b.site:
            cost += self.per_unit["wan"] * stream.rate * stream.size
        if a.cloud != b.cloud:
            cost += self.per_unit["money"] * self._bill(stream)
        return Choice(cost, uses)

    def _bill(self, stream: Stream) -> float:
        parts = max(1, math.ceil(stream.size / units.size(self._prices["message_size"]) - 1e-9))
        messages = stream.rate * parts * 60 * float(self._prices["million_messages"])
        connection = float(self._prices["million_connection_minutes"])
        return (messages + connection) * _MINUTES_PER_MONTH / 1e6
