"""Small pipelines between a connector and a file, and what became of them."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cluster import Cluster, Json, wait_for

_numbers = itertools.count(1)


class Flow:
    """Its name is new, so it also serves for a table or a topic."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.name = cluster, f"flow{next(_numbers)}"
        self._file("in").touch()

    def _file(self, part: str) -> Path:
        return self.cluster.work / f"{self.name}.{part}.jsonl"

    def _sink(self, part: str, node: str) -> Json:
        return {
            "name": part,
            "kind": "file-sink",
            "pin": node,
            "config": {"path": self._file(part)},
        }

    def pipeline(self, *steps: Json, **settings: object) -> Json:
        """Chains the steps. A followed file comes before them, and a file after, where needed."""
        operators = list(steps)
        if not steps[0]["kind"].endswith("-source"):
            config = {"path": self._file("in"), "follow": True}
            operators.insert(0, step("in", "file-source", config, pin="edge-1"))
        if not steps[-1]["kind"].endswith("-sink"):
            operators.append(self._sink("out", "edge-1"))
        streams = [{"from": a["name"], "to": b["name"]} for a, b in itertools.pairwise(operators)]
        return {
            "name": self.name,
            "operators": [*operators, self._sink("bad", "edge-1")],
            "streams": streams,
            "dead_letters": "bad",
            # Under the usual floor, an unoptimised worker can lack the CPU to fire a timer.
            "cpu_limit": {"min": "300m"},
            **settings,
        }

    def apply(self, *steps: Json, **settings: object) -> None:
        self.cluster.apply(self.pipeline(*steps, **settings))

    def refusal(self, *steps: Json) -> str:
        done = self.cluster.apply(self.pipeline(*steps), check=False)
        assert done.returncode, done.stdout
        return done.stderr

    def send(self, records: Iterable[Json]) -> None:
        with self._file("in").open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))

    def read(self, part: str = "out") -> list[Json]:
        lines = self._file(part).read_text().split("\n") if self._file(part).exists() else [""]
        return [json.loads(line) for line in lines[:-1]]

    def wait(self, count: int, part: str = "out") -> list[Json]:
        return wait_for(lambda: self.read(part), until=lambda found: len(found) >= count)

    def wait_until_told(self, text: str, where: str = "problems") -> None:
        wait_for(lambda: str(self.cluster.status(self.name)[where]), until=lambda own: text in own)

    def wait_until_well(self) -> None:
        wait_for(
            lambda: self.cluster.status(self.name), until=lambda own: own["state"] == "running"
        )

    def operator(self, name: str) -> Json:
        operators = self.cluster.status(self.name)["operators"]
        return next(own for own in operators if own["name"] == name)


def step(name: str, kind: str, config: Json, **keys: Any) -> Json:  # noqa: ANN401
    return {"name": name, "kind": kind, "config": config, **keys}


def numbered(start: int, end: int) -> list[Json]:
    return [{"n": number} for number in range(start, end)]
