"""Draws the paper's experiment: a row for each metric, and a column for each start."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiment import ALGORITHMS, OBJECTIVES, WEIGHTS, Outcome

_METRICS = {
    "latency": "latency saved (%)",
    "wan": "WAN traffic saved (%)",
    "money": "money saved (%)",
    "downtime": "downtime (ms)",
}
# Shades of one hue for the published algorithms, so that the default stands apart.
_COLOURS = "#b3cde3", "#6b9ecb", "#23578c", "#e08214"
_WIDTH = 0.2
# A bar that goes lower is cut off and labelled, so that the others stay readable.
_LOWEST = -50.0


def draw(outcomes: dict[str, Outcome], path: Path) -> None:
    # A fixed salt and no date, so that the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "weir", "font.size": 9})
    figure = Figure(figsize=(9, 7.5), layout="constrained", facecolor="white")
    grid = figure.subplots(len(_METRICS), len(outcomes), sharex=True, sharey="row", squeeze=False)
    for column, (start, outcome) in enumerate(outcomes.items()):
        grid[0, column].set_title(f"from {start}")
        for row, (metric, title) in enumerate(_METRICS.items()):
            _bars(grid[row, column], outcome, metric)
            grid[row, 0].set_ylabel(title)
        ticks = ["\n".join(f"{weight:g}" for weight in weights) for weights in WEIGHTS]
        grid[-1, column].set_xticks(range(len(WEIGHTS)), ticks, linespacing=1.2)
    grid[-1, 0].annotate(
        "\n".join(f"{name} weight" for name in OBJECTIVES),
        (0, 0),
        xycoords="axes fraction",
        xytext=(0, -3.5),
        textcoords="offset points",
        ha="right",
        va="top",
        linespacing=1.2,
    )
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=len(ALGORITHMS),
        frameon=False,
        title="Medians over the scenarios, against the starting placement",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def _bars(axes: Axes, outcome: Outcome, metric: str) -> None:
    for index, (algorithm, colour) in enumerate(zip(ALGORITHMS, _COLOURS, strict=True)):
        offset = (index - (len(ALGORITHMS) - 1) / 2) * _WIDTH
        heights = [getattr(outcome.medians[weights, algorithm], metric) for weights in WEIGHTS]
        positions = [group + offset for group in range(len(WEIGHTS))]
        axes.bar(
            positions, [max(h, _LOWEST) for h in heights], _WIDTH, color=colour, label=algorithm
        )
        for position, height in zip(positions, heights, strict=True):
            if height < _LOWEST:
                axes.text(position + _WIDTH, _LOWEST, f"{height:,.0f}", va="bottom")
    axes.axhline(0, color="#444444", linewidth=0.8)
    axes.grid(axis="y", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.set_frame_on(False)
