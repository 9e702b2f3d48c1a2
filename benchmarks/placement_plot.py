"""Draws the placement experiment: a row for each metric, and a column for each start."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import plot
import published
from placement import ALGORITHMS, METRICS, STARTS, WEIGHTS, Results

_NAMES = {"wan": "WAN traffic"}
_LOWEST = -50.0


def draw(results: Results) -> Figure:
    title = (
        f"Placement on {len(results.rates)} generated graphs: "
        "Weir's runs as bars, beside the figures in the text of Veith et al."
    )
    figure = plot.figure(title, 10, 8.5)
    grid = figure.subplots(len(METRICS), len(STARTS), sharex=True, sharey="row")
    for column, start in enumerate(STARTS):
        grid[0, column].set_title(f"from {start}")
        for row, metric in enumerate(METRICS):
            _panel(grid[row, column], results, start, metric)
            grid[row, 0].set_ylabel(f"{_NAMES.get(metric, metric)} saved (%)")
        ticks = ["/".join(f"{weight:g}".lstrip("0") or "0" for weight in of) for of in WEIGHTS]
        grid[-1, column].set_xticks(range(len(WEIGHTS)), ticks, fontsize=8)
        grid[-1, column].set_xlabel("weights of latency/WAN/money/downtime")
    plot.legend(figure, grid[0, 0], columns=len(ALGORITHMS) + 1)
    return figure


def _panel(axes: Axes, results: Results, start: str, metric: str) -> None:
    saved = {
        algorithm: [results.saved(start, weights, algorithm, metric) for weights in WEIGHTS]
        for algorithm in ALGORITHMS
    }
    plot.bars(axes, saved, [*plot.BLUES, plot.ORANGE], _LOWEST)
    for group, weights in enumerate(WEIGHTS):
        if claim := published.PLACEMENT[start].get(weights, {}).get(metric):
            label = "the paper's figure, where it gives one"
            axes.hlines(claim.percent, group - 0.45, group + 0.45, plot.BLACK, label=label)
            axes.annotate(
                str(claim),
                (group, claim.percent),
                xytext=(0, 2),
                textcoords="offset points",
                ha="center",
                va="bottom",
                fontsize=8,
                bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5},
            )
    axes.use_sticky_edges = False
    axes.margins(y=0.12)
