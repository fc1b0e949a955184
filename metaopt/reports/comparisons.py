"""Runs side by side: interquartile means with their intervals, as a table and as a figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from metaopt.analysis.statistics import Estimate
from metaopt.reports import plotting, references
from metaopt.reports.groups import Group, baselines, by_task, shared_references
from metaopt.reports.page import Page, show_range

INTERVAL_METHOD = (
    "The interquartile mean is the mean of the middle half of the seeds. Its 95% interval is "
    "Student's for a trimmed mean, widened by the error of the episodes that all seeds share."
)


def add_table(page: Page, groups: Sequence[Group]) -> None:
    """Each task's runs, then its reference agents."""
    several = any(len(group.seeds) > 1 for group in groups)
    rows: list[list[Any]] = []
    for task in by_task(groups):
        title, measure = task[0].task_title, task[0].measure.label
        for group in task:
            steps, total = group.results.steps, group.results.total_steps
            progress = f"{steps:,}" + (f" of {total:,}" if steps < total else "")
            iqm, low, high, _ = group.estimate
            spread = [show_range(low, high), group.counted] if several else ["", ""]
            bounds = show_range(*group.bounds) if group.bounds else ""
            rows.append([title, group.name, measure, iqm, *spread, bounds, progress])
        for name, entry in shared_references(task).items():
            loose = entry.lower is not None and any(group.bounds for group in task)
            bounds = show_range(entry.lower, entry.upper) if loose else ""
            agent = f"({references.display_name(name)})"
            rows.append([title, agent, measure, entry.value, "", "", bounds, ""])
    header = ["task", "agent", "measure", "interquartile mean" if several else "score"]
    page.table([*header, "95% interval", "seeds", "bounds on the true gap", "steps"], rows)


def how_scores_are_drawn(groups: Sequence[Group]) -> str:
    most = max(len(group.seeds) for group in groups)
    if most == 1:
        return "Each large dot is the score of a run's only seed."
    text = "A large dot is the interquartile mean over seeds, and small marks are single seeds."
    if most >= plotting.SEEDS_FOR_BANDS:
        text += f" With {plotting.SEEDS_FOR_BANDS} or more seeds, shading shows its 95% interval."
    return text


def which_way_is_better(groups: Sequence[Group]) -> str:
    measures = {group.measure.title: group.measure.lower_is_better for group in groups}
    return " ".join(
        f"A {'lower' if lower else 'higher'} {title} is better."
        for title, lower in measures.items()
    )


def add_intervals(page: Page, groups: Sequence[Group]) -> None:
    tasks = by_task(groups)
    height = 1.0 + 0.24 * max(len(task) + len(baselines(task)) for task in tasks)
    figure, panels = plotting.panels(len(tasks), height, columns=2)
    for axes, task in zip(panels, tasks, strict=True):
        _draw_task(axes, task)
    plotting.shared_legend(figure)
    caption = f"{how_scores_are_drawn(groups)} {which_way_is_better(groups)}"
    if any(map(baselines, tasks)):
        caption += " Diamonds are reference agents."
    page.figure("comparison", figure, caption)


def _draw_task(axes: Axes, task: Sequence[Group]) -> None:
    scores, shown = baselines(task), []
    for row, group in enumerate(task):
        draw_estimate(axes, row, group.values, group.estimate, "C0")
        shown += group.values.tolist()
        if group.bounds:
            label = "bounds on the true gap"
            axes.plot(group.bounds, [row + 0.3] * 2, "k|-", linewidth=0.8, label=label)
            shown += group.bounds
    names, colours = sorted(scores, key=scores.__getitem__), references.colours(scores)
    for row, name in enumerate(names, len(task)):
        axes.plot(scores[name], row, "D", color=colours[name], markersize=5)
        axes.axvline(scores[name], color=colours[name], linestyle="--", linewidth=0.6, zorder=1)
    label_rows(axes, [group.name for group in task] + [*map(references.display_name, names)])
    for tick, name in zip(axes.get_yticklabels()[len(task) :], names, strict=True):
        tick.set_color(colours[name])
    axes.set(title=plotting.literal(task[0].task_title), xlabel=task[0].measure.label)
    if task[0].measure.name == "gap":
        plotting.scale_errors(axes.xaxis, [*shown, *scores.values()])


def draw_estimate(
    axes: Axes, row: float, values: np.ndarray, estimate: Estimate, colour: str, label: str = ""
) -> None:
    """Some seeds' values along one row, with their interquartile mean."""
    if estimate.count >= plotting.SEEDS_FOR_BANDS:
        interval = estimate.low, estimate.high
        axes.plot(interval, [row] * 2, color=colour, linewidth=6, alpha=0.3, solid_capstyle="butt")
    if estimate.count > 1:
        axes.plot(values, [row] * len(values), "|", color=colour, markersize=8)
    axes.plot(estimate.iqm, row, "o", color=colour, markersize=5.5, label=label or None)


def label_rows(axes: Axes, names: Sequence[str]) -> None:
    """Name the rows from the top down, and shade every other one."""
    axes.set_yticks(range(len(names)), [plotting.literal(name) for name in names])
    axes.tick_params(axis="y", length=0)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0)
    axes.set_ylim(len(names) - 0.5, -0.5)
