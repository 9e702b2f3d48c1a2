"""Pipelines for the default fleet of `weir up`."""

from itertools import pairwise


def chain(name, *middle, source=None, **settings):
    """Readings on edge-1 go through the operators in `middle`, to a file on cloud-1."""
    config = {"path": "readings.jsonl", "loop": True, **(source or {"rate": 100})}
    operators = [
        {"name": "in", "kind": "file-source", "pin": "edge-1", "config": config},
        *middle,
        {"name": "out", "kind": "file-sink", "pin": "cloud-1", "config": {"path": f"{name}.jsonl"}},
    ]
    streams = [{"from": one["name"], "to": other["name"]} for one, other in pairwise(operators)]
    objective = {"p95_seconds": 1}
    return {"name": name, "slo": objective, "operators": operators, "streams": streams, **settings}


def counting(name):
    count = {"name": "count", "kind": "running-count", "config": {"key": "sensor", "into": "n"}}
    return chain(name, count, placement={"count": "edge-1"})
