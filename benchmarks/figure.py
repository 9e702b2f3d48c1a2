"""A measurement beside its target."""

import statistics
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


def compare(pairs: list[tuple[float, float]], unit: str) -> tuple[float, str]:
    """The median ratio of some rounds, and a text with its range and each side's median."""
    ratios = sorted(own / other for own, other in pairs)
    own, other = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio, spread = statistics.median(ratios), f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    digits = 1 if own < 100 else 0
    return ratio, f"{ratio:.2f} ({spread}): {own:,.{digits}f} and {other:,.{digits}f}{unit}"


def report(coming: Iterable[Figure]) -> int:
    """Prints each as it comes, and then all as a table. Returns the exit status."""
    figures = []
    for figure in coming:
        print(f"{figure.what}: {figure.measured}", file=sys.stderr)
        figures.append(figure)
    rows = [[f.what, f.measured, f.target + ("" if f.met else ", missed")] for f in figures]
    print(table(["figure", "measured", "target"], rows, labels=3))
    return int(not all(figure.met for figure in figures))
