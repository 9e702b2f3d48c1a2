"""Quantities and tables, as `weir` prints them."""

from collections.abc import Sequence


def number(value: float) -> str:
    digits = 0 if value == 0 or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{digits}f}"


def duration(millis: float) -> str:
    if millis == 0 or millis >= 1000:
        return f"{number(millis / 1000)} s"
    return f"{number(millis)} ms" if millis >= 1 else f"{number(millis * 1000)} us"


def size(count: float) -> str:
    for step, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= step:
            return f"{number(count / step)} {name}"
    return f"{count:.0f} B"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "".join(f"  {line}\n" for line in lines)
