"""Finds, reads and writes scenario files."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    """A scenario and the answers in its NAME.expected.json."""

    path: Path
    current: float | None  # None when the current placement is infeasible
    best: float
    proven: bool

    @property
    def name(self) -> str:
        return self.path.stem


def find(folder: Path, pattern: str) -> list[Path]:
    paths = folder.glob(f"{pattern}.json")
    return sorted(path for path in paths if not path.name.endswith(".expected.json"))


def cases(folder: Path, pattern: str) -> list[Case]:
    found = []
    for path in find(folder, pattern):
        if (answers := path.with_suffix(".expected.json")).exists():
            expected = read(answers)
            best = expected["best"]
            found.append(
                Case(path, expected["current"]["cost"], best["cost"], best["proven_optimal"])
            )
    return found


def read(path: Path) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    return document


@contextmanager
def placed(path: Path, placement: dict[str, str] | None) -> Iterator[Path]:
    """A temporary copy of a scenario with another placement, or with none."""
    scenario = read(path)
    scenario.pop("placement", None)
    if placement is not None:
        scenario["placement"] = placement
    with written(scenario, path.name) as copy:
        yield copy


@contextmanager
def written(scenario: dict[str, Any], name: str = "scenario.json") -> Iterator[Path]:
    """A scenario as a file, alone in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / name
        path.write_text(json.dumps(scenario), encoding="utf-8")
        yield path
