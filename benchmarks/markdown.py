"""Markdown tables."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text; the rest are figures, aligned right."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
