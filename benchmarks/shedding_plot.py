"""Draws the study of shedding: lateness and loss against load, and a passing overload."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import plot
import shedding
from shedding import INTERVAL_SECONDS, POLICIES, SURGE, SURGE_ENDS, SURGE_STARTS, Results
from simulated import PRIORITIES, late_by_priority

# Policies often have the same figures, so each line is thinner than the one that it may cover.
_STYLES: dict[str, dict[str, Any]] = {
    name: {"label": name, "color": colour, "linewidth": width}
    for name, colour, width in zip(
        POLICIES,
        (plot.BLUES[0], plot.BLUES[2], plot.ORANGE, plot.RED),
        (7, 4.5, 2.8, 1.2),
        strict=True,
    )
}
_LOAD = "offered load / capacity"


def draw(results: Results) -> Figure:
    title = f"Priorities and shedding, simulated: {results.minutes} minutes at each load"
    figure = plot.figure(title, 10, 6.5)
    panels = figure.subplot_mosaic([list(PRIORITIES), ["shed", "passing", "passing"]])
    for index, priority in enumerate(PRIORITIES):
        axes = panels[priority]
        for name, style in _STYLES.items():
            late = [late_by_priority(of[name])[index] for of in results.lasting.values()]
            axes.plot(list(results.lasting), late, **style)
        axes.set(title=f"{priority} priority", xlabel=_LOAD, ylim=(-4, 104))
    panels[PRIORITIES[0]].set_ylabel("late intervals (%)")
    _shed(panels["shed"], results)
    _passing(panels["passing"], results)
    plot.legend(figure, panels["passing"], panels["shed"], columns=len(POLICIES) + 1)
    return figure


def _shed(axes: Axes, results: Results) -> None:
    *_, name = POLICIES
    loads = list(results.lasting)
    shed = [shedding.shed(of[name]) for of in results.lasting.values()]
    axes.plot(loads, shed, marker="o", markersize=3, **_STYLES[name])
    excess = [shedding.excess(load) for load in loads]
    axes.plot(loads, excess, ":", color=plot.BLACK, label="events beyond the capacity")
    axes.set(title="what shedding costs", xlabel=_LOAD, ylabel="events shed (%)")


def _passing(axes: Axes, results: Results) -> None:
    axes.axvspan(SURGE_STARTS, SURGE_ENDS, color="#f0f0f0")
    for name, style in _STYLES.items():
        series = shedding.intervals(results.passing[name][0])
        minutes = [(index + 1) * INTERVAL_SECONDS / 60 for index in range(len(series))]
        axes.plot(minutes, [(each["p95_ms"] or math.nan) / 1e3 for each in series], **style)
    axes.axhline(0.2, color=plot.BLACK, linewidth=0.8)
    axes.annotate("objective", (0, 0.2), xytext=(0, 3), textcoords="offset points")
    axes.set(
        title=f"a passing overload of {SURGE:g} times the capacity (shaded), first seed",
        xlabel="minutes",
        ylabel="p95 of the slowest priority (s)",
        yscale="log",
    )
    axes.yaxis.set_major_formatter("{x:g}")
