"""The score as settings vary: a curve over one setting, and a heat map over two."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.transforms import offset_copy

from metaopt.reports import plotting, references, seeds
from metaopt.reports.groups import MAX_DRAWN, Group, baselines, by_task, show_setting
from metaopt.reports.page import Page, show

_MAX_NUMBERED_SIDE = 10


def add_figures(page: Page, groups: Sequence[Group]) -> None:
    planes = [plane for task in by_task(groups) for plane in _planes(task)]
    _add_heat_maps(page, planes[:MAX_DRAWN])
    mapped = {id(group) for plane in planes for group in plane}
    _add_curves(page, [group for group in groups if id(group) not in mapped])


def _values(groups: Sequence[Group], path: str) -> list[Any]:
    """In rising order if they are numbers, and otherwise as the grid lists them."""
    values = list(dict.fromkeys(_value(group, path) for group in groups if path in group.grid))
    return sorted(values) if _are_numbers(values) else values


def _value(group: Group, path: str) -> Any:
    value = group.grid[path]
    return value if _are_numbers([value]) else show_setting(path, value)


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in values)


def _varied(groups: Sequence[Group]) -> list[str]:
    """Settings of the grid that vary, those with the most values first."""
    counts = {path: len(_values(groups, path)) for path in groups[0].grid}
    return sorted((path for path in counts if counts[path] > 1), key=lambda path: -counts[path])


def _planes(task: Sequence[Group]) -> list[list[Group]]:
    """Sets of runs that differ in just two settings. Two that advance together are no grid."""
    grids: dict[tuple, list[Group]] = {}
    for group in task:
        grids.setdefault((group.label, *group.grid), []).append(group)
    planes: dict[tuple, list[Group]] = {}
    for key, grid in grids.items():
        axes = _varied(grid)[:2]
        for group in grid if len(axes) == 2 else ():
            planes.setdefault((key, group.name_without(*axes)), []).append(group)
    return [
        plane
        for plane in planes.values()
        if len(paths := _varied(plane)) == 2 and len(plane) > len(_values(plane, paths[0]))
    ]


def _add_heat_maps(page: Page, planes: Sequence[Sequence[Group]]) -> None:
    if not planes:
        return
    figure, panels = plotting.panels(len(planes), height=3.2, columns=2)
    for axes, plane in zip(panels, planes, strict=True):
        alike = [g for other in planes for g in other if g.task == plane[0].task]
        _draw_heat_map(axes, plane, _norm(alike))
    groups = [group for plane in planes for group in plane]
    score = "interquartile mean over seeds" if any(len(g.seeds) > 1 for g in groups) else "score"
    page.figure(
        "grid",
        figure,
        f"The {score} for each pair of values. Lighter is better, and a frame marks each map's "
        "best cell. A cell with no score is blank.",
    )


def _norm(groups: Sequence[Group]) -> Normalize:
    """The maps of one task share their colours."""
    scores = np.array([group.estimate.iqm for group in groups])
    scores = scores[np.isfinite(scores)]
    if not scores.size:
        return Normalize(0, 1)
    is_wide = groups[0].measure.name == "gap" and 0 < 10 * scores.min() < scores.max()
    return (LogNorm if is_wide else Normalize)(scores.min(), scores.max())


def _draw_heat_map(axes: Axes, plane: Sequence[Group], norm: Normalize) -> None:
    across, up = _varied(plane)
    columns, rows, measure = _values(plane, across), _values(plane, up), plane[0].measure
    scores = np.full((len(rows), len(columns)), np.nan)
    for group in plane:
        place = rows.index(_value(group, up)), columns.index(_value(group, across))
        scores[place] = group.estimate.iqm
    colours = "viridis_r" if measure.lower_is_better else "viridis"
    image = axes.imshow(scores, colours, norm, aspect="auto", origin="lower")
    axes.figure.colorbar(image, label=measure.label)
    if max(scores.shape) <= _MAX_NUMBERED_SIDE:
        for row, column in np.argwhere(np.isfinite(scores)):
            score = float(scores[row, column])
            ink = "black" if image.to_rgba(np.array(score))[1] > 0.55 else "white"
            size = min(9, 48 / len(columns))
            axes.text(column, row, show(score), color=ink, size=size, ha="center", va="center")
    if np.isfinite(scores).any():
        best = np.nanargmin(scores if measure.lower_is_better else -scores)
        row, column = np.unravel_index(best, scores.shape)
        axes.bar(column, 0.96, 0.97, row - 0.48, fill=False, edgecolor="black", linewidth=1.5)
    for axis, path, values in (axes.xaxis, across, columns), (axes.yaxis, up, rows):
        axis.set_ticks(
            range(len(values)), [plotting.literal(show_setting(path, x)) for x in values]
        )
        axis.set_label_text(plotting.literal(path))
    names = plane[0].task_title, plane[0].name_without(across, up)
    axes.set_title("\n".join(map(plotting.literal, names)))
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))


def _add_curves(page: Page, groups: Sequence[Group]) -> None:
    """A figure for each numeric setting that varies within a task."""
    numbering = itertools.count(1)
    for path in dict.fromkeys(path for group in groups for path in group.grid):
        tasks = [
            task
            for task in by_task(groups)
            if _are_numbers(values := _values(task, path)) and len(values) > 1
        ][:MAX_DRAWN]
        if not tasks:
            continue
        figure, panels = plotting.panels(len(tasks))
        colours: dict[str, str] = {}
        for axes, task in zip(panels, tasks, strict=True):
            _draw_curves(axes, task, path, colours)
        plotting.shared_legend(figure)
        shown = [group for task in tasks for group in task]
        sentences = [f"The score as {path} varies.", seeds.how_scores_are_drawn(shown)]
        if any(path not in group.grid for group in shown):
            sentences.append(
                "A solid level line is a run that lacks this setting. Thin lines beside it are its "
                "seeds, and a band is its interval."
            )
        if any(map(baselines, tasks)):
            sentences.append(references.CAPTION)
        sentences.append(seeds.which_way_is_better(shown))
        page.figure(f"sweep_{next(numbering)}", figure, " ".join(sentences))


def _draw_curves(axes: Axes, task: Sequence[Group], path: str, colours: dict[str, str]) -> None:
    series: dict[tuple[str, bool], list[Group]] = {}
    for group in task:
        series.setdefault((group.name_without(path), path in group.grid), []).append(group)
    for (name, varied), members in series.items():
        colour, label = colours.setdefault(name, f"C{len(colours)}"), plotting.literal(name)
        if varied:
            _draw_curve(axes, sorted(members, key=lambda g: g.grid[path]), path, colour, label)
        else:
            _draw_level(axes, members[0], colour, label)
    values = _values(task, path)
    axes.margins(x=0.09)  # Room for the last value's seeds.
    if values[0] > 0 and values[-1] >= 8 * values[0]:
        axes.set_xscale("log")
    if len(values) <= _MAX_NUMBERED_SIDE:
        axes.set_xticks(values, [show_setting(path, value) for value in values])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set(title=plotting.literal(task[0].task_title), xlabel=plotting.literal(path))
    shown = [value for group in task for value in group.values]
    shown = seeds.frame_intervals(axes.yaxis, shown, task[0].measure.name == "gap")
    references.finish_score_axis(axes, task[0].measure, shown, baselines(task))


def _draw_curve(axes: Axes, members: Sequence[Group], path: str, colour: str, label: str) -> None:
    x = [group.grid[path] for group in members]
    axes.plot(x, [g.estimate.iqm for g in members], "o-", color=colour, markersize=4.5, label=label)
    beside = offset_copy(axes.transData, axes.figure, x=6, units="points")  # type: ignore[arg-type]
    for place, group in zip(x, members, strict=True):
        seeds.draw_interval(axes, "y", place, group.estimate.low, group.estimate.high, colour)
        if len(group.seeds) > 1:
            points = np.column_stack([[place] * len(group.seeds), group.values])
            axes.update_datalim(points)
            axes.plot(*points.T, color=colour, transform=beside, **seeds.SEED_DOTS)


def _draw_level(axes: Axes, group: Group, colour: str, label: str) -> None:
    iqm, low, high, count = group.estimate
    if not np.isfinite(iqm):
        return
    axes.axhline(iqm, color=colour, label=label)
    if count >= plotting.SEEDS_FOR_BANDS:
        axes.axhspan(low, high, color=colour, alpha=0.2, linewidth=0)
    elif count > 1:
        for value in group.values[np.isfinite(group.values)]:
            axes.axhline(value, color=colour, linewidth=0.6, alpha=0.45)
