"""A scenario's operator graph, with the rates, sizes and path counts that no placement changes."""

from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import units


@dataclass(frozen=True)
class Operator:
    name: str
    rate: float
    cpu: float
    memory: float  # code and state
    paths: int
    pin: str | None
    allow: list[str] | None


@dataclass(frozen=True)
class Stream:
    sender: str
    receiver: str
    rate: float
    size: float
    paths: int


@dataclass(frozen=True)
class Flows:
    operators: list[Operator]
    streams: list[Stream]
    paths: int


def flows(scenario: dict[str, Any]) -> Flows:
    specs = {spec["name"]: spec for spec in scenario["operators"]}
    outputs: dict[str, list[dict[str, Any]]] = {name: [] for name in specs}
    senders: dict[str, list[str]] = {name: [] for name in specs}
    for stream in scenario.get("streams", []):
        outputs[stream["from"]].append(stream)
        senders[stream["to"]].append(stream["from"])
    order = list(TopologicalSorter(senders).static_order())

    above: dict[str, int] = {}
    for name in order:
        above[name] = sum(above[sender] for sender in senders[name]) or 1
    below: dict[str, int] = {}
    for name in reversed(order):
        below[name] = sum(below[stream["to"]] for stream in outputs[name]) or 1

    operators: list[Operator] = []
    streams: list[Stream] = []
    for name in order:
        spec = specs[name]
        if inputs := [stream for stream in streams if stream.receiver == name]:
            rate = sum(stream.rate for stream in inputs)
            size = sum(stream.rate * stream.size for stream in inputs) / rate if rate else 0.0
        else:
            rate, size = spec["rate"], units.size(spec["event_size"])
        state = units.size(spec["state"]) if "state" in spec else spec.get("window", 0) * size
        operators.append(
            Operator(
                name=name,
                rate=rate,
                cpu=units.duration(spec.get("cpu", 0)),
                memory=units.size(spec.get("memory", 0)) + state,
                paths=above[name] * below[name],
                pin=spec.get("pin"),
                allow=spec.get("allow"),
            )
        )
        streams.extend(
            Stream(
                sender=name,
                receiver=stream["to"],
                rate=rate * spec.get("selectivity", 1) * stream.get("share", 1),
                size=size * spec.get("size_ratio", 1),
                paths=above[name] * below[stream["to"]],
            )
            for stream in outputs[name]
        )
    return Flows(operators, streams, sum(below[name] for name in specs if not senders[name]))
