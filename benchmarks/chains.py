"""Chains of operators on one node, and the rows that they read."""

import json
import random
from itertools import pairwise

from cluster import Json

NODE = "gw"
Step = tuple[str, Json]

FILTER: Step = ("filter", {"expression": "heat > 10 && state == 'on'"})
MAP: Step = ("map", {"set": {"fahrenheit": "heat * 1.8 + 32"}})
COUNT: Step = ("running-count", {"key": "sensor"})
WINDOW: Step = (
    "time-window",
    {"key": "sensor", "size": "10s", "aggregates": {"n": "count", "mean": "mean(heat)"}},
)


def chain(name: str, source: Json, *steps: Step, **settings: object) -> Json:
    """Reads the file `NAME.in` and writes `NAME.out`."""
    first: Step = ("file-source", {"path": f"{name}.in", **source})
    last: Step = ("file-sink", {"path": f"{name}.out"})
    operators = [
        {"name": f"{kind}-{index}", "kind": kind, "pin": NODE, "config": config}
        for index, (kind, config) in enumerate([first, *steps, last])
    ]
    streams = [{"from": a["name"], "to": b["name"]} for a, b in pairwise(operators)]
    return {"name": name, "operators": operators, "streams": streams, **settings}


def rows(count: int) -> str:
    """Eight fields from each of 1,000 sensors, once in each second of their own time."""
    rng = random.Random(1)

    def row(index: int) -> Json:
        return {
            "sensor": f"s{index % 1000}",
            "timestamp": 1767225600000 + index,
            "site": f"plant-{index % 7}",
            "state": "on" if rng.random() < 0.9 else "off",
            "heat": round(rng.uniform(0, 100), 2),
            "damp": round(rng.uniform(0, 100), 1),
            "light": rng.randrange(5000),
            "ok": rng.random() < 0.99,
        }

    return "".join(json.dumps(row(index), separators=(",", ":")) + "\n" for index in range(count))
