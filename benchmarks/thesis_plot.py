"""Draws the thesis's experiments, with its own figures as marks on the simulator's bars."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import plot
import published
from simulated import PRIORITIES, late_by_priority
from thesis import BASELINES, BATCHES, BO, SCHEDULERS, STRATEGIES, Results

_LOWEST = -50.0


def draw(results: Results) -> Figure:
    title = "CPU limits and priorities: simulated runs as bars, beside the figures of Shahid (2023)"
    figure = plot.figure(title, 10, 7.5)
    above, below = figure.subfigures(2, 1, squeeze=False).flat
    static = above.subplots(1, len(SCHEDULERS), sharey=True)
    above.suptitle(f"Static load, {results.static_minutes} minutes")
    static[0].set_ylabel("late intervals (%)")
    for axes, scheduler in zip(static, SCHEDULERS, strict=True):
        _static(axes, results, scheduler)

    *improvements, batches = below.subplots(1, len(published.IMPROVEMENT) + 1, sharey=True)
    below.suptitle(f"Dynamic load, {results.dynamic_minutes:,} minutes")
    improvements[0].set_ylabel(f"fewer late intervals under {BO} (%)")
    for axes, scheduler in zip(improvements, published.IMPROVEMENT, strict=True):
        _improvement(axes, results, scheduler)
    _batches(batches, results)
    plot.legend(figure, static[0], improvements[0], columns=5)
    return figure


def _static(axes: Axes, results: Results, scheduler: str) -> None:
    late = [late_by_priority(results.static[scheduler][name]) for name in STRATEGIES]
    by_priority = dict(zip(PRIORITIES, zip(*late, strict=True), strict=True))
    positions = plot.bars(axes, by_priority, plot.BLUES)
    table = published.BY_PRIORITY.get(scheduler)
    for name, figures in table.by_strategy.items() if table else ():
        _marks(axes, [places[STRATEGIES.index(name)] for places in positions], figures)
    axes.set_title(f"{scheduler} (Table {table.number})" if table else f"{scheduler} (Weir only)")
    _name_groups(axes, STRATEGIES)


def _improvement(axes: Axes, results: Results, scheduler: str) -> None:
    gains = [results.improvement(scheduler, name) for name in BASELINES]
    plot.bars(axes, {"all priorities": gains}, ["#bbbbbb"], _LOWEST)
    table = published.IMPROVEMENT[scheduler]
    for group, name in enumerate(BASELINES):
        _marks(axes, [group - 0.15, group + 0.15], table.by_strategy[name])
    axes.set_title(f"{scheduler}, against each baseline\n(Table {table.number}: explore, exploit)")
    _name_groups(axes, BASELINES)


def _batches(axes: Axes, results: Results) -> None:
    gains = [max(gain or 0.0, _LOWEST) for gain in results.small_batches_gain()]
    axes.bar(range(len(PRIORITIES)), gains, 0.6, color=plot.BLUES)
    axes.axhline(0, color="#444444", linewidth=0.8)
    for name, claim in published.SMALL_BATCHES.items():
        _marks(axes, [PRIORITIES.index(name)], [claim.percent])
    axes.set_title(f"batches of {BATCHES[0]}, against {BATCHES[-1]}\n(the thesis's text)")
    _name_groups(axes, PRIORITIES)


def _marks(axes: Axes, places: Sequence[float], figures: Sequence[float]) -> None:
    label = "the thesis's figure"
    axes.plot(places, figures, "D", color=plot.BLACK, mec="white", ms=6, label=label, clip_on=False)


def _name_groups(axes: Axes, names: Sequence[str]) -> None:
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
