"""A running count with a chosen number of keys, fed from a file."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from cluster import Cluster, Json


@dataclass(frozen=True)
class Counter:
    cluster: Cluster
    name: str
    nodes: tuple[str, str]
    key_bytes: int = 8

    def apply(self, rate: float | None, **settings: object) -> None:
        """With a rate, it reads on through the rows that were sent. Without, it follows them."""
        source: Json = {"path": f"{self.name}.in", "format": "jsonl"}
        sink: Json = {"path": f"{self.name}.out", "format": "csv", "columns": ["id", "count"]}
        source |= {"rate": rate} if rate else {"follow": True}
        # The key is padded on its way, so that the files stay small beside the state.
        padded = {"set": {"key": f"'{'k' * (self.key_bytes - 8)}' + id"}}
        steps: list[Json] = [
            {"name": "in", "kind": "file-source", "pin": self.nodes[0], "config": source},
            {"name": "pad", "kind": "map", "pin": self.nodes[0], "config": padded},
            {"name": "count", "kind": "running-count", "config": {"key": "key"}},
            {"name": "out", "kind": "file-sink", "pin": self.nodes[1], "config": sink},
        ]
        names = [step["name"] for step in steps]
        streams = [{"from": a, "to": b} for a, b in pairwise(names)]
        self.send([])
        flow = {"name": self.name, "mode": "advise", "operators": steps, "streams": streams}
        self.cluster.apply(flow | settings)

    def send(self, keys: Iterable[int]) -> None:
        with (self.cluster.folder / f"{self.name}.in").open("a") as rows:
            rows.writelines(f'{{"id":"k{key:07}"}}\n' for key in keys)

    def status(self, operator: str) -> Json:
        operators: list[Json] = self.cluster.pipelines()[self.name]["operators"]
        return next(own for own in operators if own["name"] == operator)

    def wait_for(self, events: int) -> None:
        while (self.status("out")["events_in"] or 0) < events:
            time.sleep(0.2)

    def fill(self, keys: int, **settings: object) -> None:
        self.apply(None, **settings)
        self.send(range(keys))
        self.wait_for(keys)

    def play(self, keys: Iterable[int], rate: float, **settings: object) -> None:
        """Stops following the file first, so that no row is read before its time."""
        self.apply(rate, **settings)
        self.send(keys)
        self.apply(rate * 1.0001, **settings)

    def is_right(self) -> bool:
        """Whether the output so far is what a count of the input gives."""
        counts: dict[str, int] = {}
        with (
            (self.cluster.folder / f"{self.name}.in").open() as rows,
            (self.cluster.folder / f"{self.name}.out").open() as lines,
        ):
            next(lines)
            for line, row in zip(lines, rows, strict=False):
                key = row.split('"')[3]
                counts[key] = counts.get(key, 0) + 1
                if line.endswith("\n") and line != f"{key},{counts[key]}\n":
                    return False
        return bool(counts)
