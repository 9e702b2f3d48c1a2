"""What the plots have in common."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Published methods are blue and Weir's defaults orange. A paper's own figures are black.
BLUES = "#b3cde3", "#6b9ecb", "#23578c"
ORANGE, RED, BLACK = "#e08214", "#a32b1c", "#111111"


def figure(title: str, width: float, height: float) -> Figure:
    # A fixed salt, so that the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "weir", "font.size": 9})
    result = Figure(figsize=(width, height), layout="constrained", facecolor="white")
    result.suptitle(title)
    return result


def save(drawn: Figure, path: Path) -> None:
    for axes in drawn.axes:
        axes.grid(axis="y", color="#e4e4e4")
        axes.set_axisbelow(True)
        axes.tick_params(which="both", length=0)
        axes.set_frame_on(False)
    drawn.savefig(path, metadata={"Date": None})


def bars(
    axes: Axes,
    series: Mapping[str, Sequence[float | None]],
    colours: Sequence[str],
    lowest: float = -math.inf,
) -> list[list[float]]:
    """Draws a group at each whole number, and returns the positions of each series' bars.

    A bar that goes below `lowest` is cut off and labelled, so that the others stay readable.
    """
    width = 0.8 / len(series)
    positions = []
    for index, ((label, values), colour) in enumerate(zip(series.items(), colours, strict=True)):
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(values))]
        heights = [value or 0.0 for value in values]
        axes.bar(places, [max(h, lowest) for h in heights], width, color=colour, label=label)
        for place, height in zip(places, heights, strict=True):
            if height < lowest:
                text = f" {height:,.0f}"
                axes.text(place, 0, text, ha="center", va="bottom", rotation=90, fontsize=7)
        positions.append(places)
    axes.axhline(0, color="#444444", linewidth=0.8)
    return positions


def legend(drawn: Figure, *sources: Axes, columns: int) -> None:
    handles: dict[str, Artist] = {}
    for axes in sources:
        handles |= {str(each.get_label()): each for each in axes.get_legend_handles_labels()[0]}
    drawn.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )
