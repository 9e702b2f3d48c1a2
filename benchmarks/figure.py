"""A measurement beside its target."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from markdown import table


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    target: str = ""
    met: bool = True


def report(coming: Iterable[Figure]) -> int:
    """Prints each as it comes, and then all as a table. Returns the exit status."""
    figures = []
    for figure in coming:
        print(f"{figure.what}: {figure.measured}", file=sys.stderr)
        figures.append(figure)
    rows = [[f.what, f.measured, f.target + ("" if f.met else ", missed")] for f in figures]
    print(table(["figure", "measured", "target"], rows, labels=3))
    return int(not all(figure.met for figure in figures))
