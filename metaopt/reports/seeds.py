"""How the seeds of each group are summarised, in a table's columns and in a figure's rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D

from metaopt.analysis import statistics
from metaopt.evaluation.results import STAGES
from metaopt.reports import plotting
from metaopt.reports.groups import Group, distinct_names
from metaopt.reports.page import Page, show, show_range
from metaopt.reports.plotting import SEEDS_FOR_BANDS

STAGE_LABELS = dict(zip(STAGES, ("untrained", "trained"), strict=True))
INTERVAL = "interval"  # The id of such a line in a figure.
SEED_DOTS: dict[str, Any] = {
    "marker": "o",
    "linestyle": "",
    "markersize": 3,
    "markeredgewidth": 0,
    "alpha": 0.55,
}
_BESIDE = 0.2  # Of a row's height.


class SeedColumns:
    """The columns that suit the largest of some groups of seeds."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self.most = max(len(group.seeds) for group in groups)

    def header(self, name: str) -> list[str]:
        if self.most == 1:
            return [name]
        others = ["each seed"] if self.most < SEEDS_FOR_BANDS else ["mean", "5% to 95%"]
        return [f"{name}: median", *others]

    def cells(self, values: Sequence[float] | np.ndarray) -> list[Any]:
        spread = statistics.spread(values)
        if self.most == 1:
            return [spread.median]
        if self.most < SEEDS_FOR_BANDS:
            return [spread.median, "; ".join(show(float(value)) for value in values)]
        return [spread.median, spread.mean, show_range(spread.low, spread.high)]

    def single(self, value: float) -> list[Any]:
        """For an agent that has no seeds."""
        return [value] + [""] * (len(self.header("")) - 1)

    def count(self, counted: str) -> str:
        return counted if self.most > 1 else ""


def add_stage_table(
    page: Page, groups: Sequence[Group], labels: Mapping[str, str], folded: str = ""
) -> None:
    """The numbers `init.NAME` and `final.NAME` side by side, for each name that has a label."""
    columns, rows = SeedColumns(groups), []
    for run, group in zip(distinct_names(groups), groups, strict=True):
        for name, label in labels.items():
            before, after = (group.numbers(f"{stage}.{name}") for stage in STAGES)
            count, seeds = int(np.sum(~np.isnan(before + after))), len(group.seeds)
            counted = columns.count(str(count) if count == seeds else f"{count} of {seeds}")
            cells = [*columns.cells(before), *columns.cells(after), counted]
            rows.append([run if len(groups) > 1 else "", label, *cells])
    header = [name for stage in STAGE_LABELS.values() for name in columns.header(stage)]
    page.table(["run", "measure", *header, "seeds"], rows, folded)


def draw_stages(
    axes: Axes,
    groups: Sequence[Group],
    path: str,
    summary: Callable[[np.ndarray], statistics.Estimate | statistics.Spread],
) -> None:
    """A row for each group, with an error before and after training. `path` has `{stage}` in it."""
    shown = []
    for row, group in enumerate(groups):
        for stage, colour, shift in ("init", plotting.UNTRAINED, -0.18), ("final", "C0", 0.18):
            values = group.numbers(path.format(stage=stage))
            draw_seeds(axes, row + shift, values, summary(values), colour, STAGE_LABELS[stage])
            shown += values.tolist()
    frame_intervals(axes.xaxis, shown, is_error=True)


def draw_seeds(
    axes: Axes,
    row: float,
    values: np.ndarray,
    summary: statistics.Estimate | statistics.Spread,
    colour: str,
    label: str = "",
) -> None:
    """Some seeds' values along one row, with their interquartile mean or their median."""
    is_estimate = isinstance(summary, statistics.Estimate)
    has_quantiles = not is_estimate and summary.count >= SEEDS_FOR_BANDS
    if summary.count > 1 and not has_quantiles:
        # The seeds keep off the row's line, so that none looks like the end of an interval.
        axes.plot(values, [row + _BESIDE] * len(values), color=colour, **SEED_DOTS)
    if is_estimate or has_quantiles:
        draw_interval(axes, "x", row, summary.low, summary.high, colour)
    axes.plot(summary[0], row, "o", color=colour, markersize=5.5, label=label or None)


def draw_interval(
    axes: Axes, along: str, place: float, low: float, high: float, colour: str
) -> None:
    """A bar with caps. It leaves the limits alone: `frame_intervals` makes room for it."""
    if not np.isfinite([low, high]).all():
        return
    points = ([low, high], [place] * 2) if along == "x" else ([place] * 2, [low, high])
    cap = "|" if along == "x" else "_"
    axes.add_artist(Line2D(*points, color=colour, linewidth=1.3, marker=cap, gid=INTERVAL))


def frame_intervals(axis: Axis, values: Sequence[float], is_error: bool) -> list[float]:
    """Scale an axis for the seeds' `values` and the intervals, and return all that it then holds.

    An error's interval may reach below 0, where no logarithm can follow. Its bar then runs off the
    axis with no cap.
    """
    axes, along = axis.axes, int(axis is axis.axes.yaxis)
    bars = [line.get_xydata() for line in axes.lines if line.get_gid() == INTERVAL]
    points = np.array(bars, float).reshape(-1, 2)
    present = np.array([x for x in values if np.isfinite(x)])
    if is_error and present.size:
        plotting.scale_errors(axis, present)
        lowest = present.min() / 3 if axis.get_scale() == "log" else min(present.min(), 0)
        points[:, along] = np.maximum(points[:, along], lowest)
    axes.update_datalim(points)
    axes.autoscale_view()
    return [*present, *points[:, along]]


def label_rows(axes: Axes, names: Sequence[str]) -> None:
    """Name the rows from the top down, and shade every other one."""
    axes.set_yticks(range(len(names)), [plotting.literal(name) for name in names])
    axes.tick_params(axis="y", length=0)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0)
    axes.set_ylim(len(names) - 0.5, -0.5)


def how_scores_are_drawn(groups: Sequence[Group]) -> str:
    most = max(len(group.seeds) for group in groups)
    if most == 1:
        return "Each large dot is the score of a run's only seed."
    return (
        "A large dot is the interquartile mean over seeds, and its bar the 95% interval, which has "
        "no cap where it runs off the axis. Small dots are single seeds."
    )


def which_way_is_better(groups: Sequence[Group]) -> str:
    measures = {group.measure.title: group.measure.lower_is_better for group in groups}
    return " ".join(
        f"A {'lower' if lower else 'higher'} {title} is better."
        for title, lower in measures.items()
    )
