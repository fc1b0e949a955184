"""Metrics over training: each seed, or with many seeds their median within quantile bands."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metaopt._utils.files import write_atomically
from metaopt.analysis.measures import Measure
from metaopt.evaluation.results import Evaluation
from metaopt.reports import outputs, plotting, references, seeds
from metaopt.reports.groups import Group, baselines, by_task, groups_of
from metaopt.reports.page import Page
from metaopt.runs.metric_log import Row, pooled
from metaopt.runs.run import Run


def write_summary(run: Run, evaluation: Evaluation) -> Path:
    """The one picture that training ends with: the learning curve, beside the reference agents."""
    path = run.path / "summary.png"
    outputs.check_replaceable(path)
    with plotting.style():
        figure = draw_learning_curves([groups_of(run, evaluation)])
        write_atomically(path, plotting.as_file(figure, "png"))
        # A user's own PDF of that name is no reason to fail at the end of training.
        if outputs.is_replaceable(pdf := path.with_suffix(".pdf")):
            write_atomically(pdf, plotting.as_file(figure, "pdf"))
    return path


def add_learning_curves(page: Page, groups: Sequence[Group]) -> None:
    tasks = [task for task in by_task(groups) if curve_measure(task)]
    if not tasks:
        page.paragraph("There is no learning curve, as training has logged no score.")
        return
    measures = [measure for task in tasks if (measure := curve_measure(task))]
    sentences = ["Learning curves.", how_seeds_are_drawn(groups)]
    sentences += dict.fromkeys(measure.caption for measure in measures)
    if any(task[0].measure.greedy for task in tasks):
        sentences.append("Final scores use the most likely action, so they are not drawn here.")
    if any(map(_references, tasks)):
        sentences.append(references.CAPTION)
    page.figure("learning_curves", draw_learning_curves(tasks), " ".join(filter(None, sentences)))


def curve_measure(task: Sequence[Group]) -> Measure | None:
    return task[0].results.curve_measure([row for group in task for row in group.rows])


def _references(task: Sequence[Group]) -> dict[str, float]:
    """Reference agents are drawn only on an axis of their own measure."""
    measure = task[0].measure
    return baselines(task) if (curve_measure(task) or measure).shares_axis_with(measure) else {}


def draw_learning_curves(tasks: Sequence[Sequence[Group]]) -> Figure:
    """A panel for each task, with the final scores and the reference agents."""
    figure, panels = plotting.panels(len(tasks))
    everyone = [group for task in tasks for group in task]
    for axes, task in zip(panels, tasks, strict=True):
        measure = curve_measure(task) or task[0].measure
        shown = draw_metric(axes, task, measure.metric, everyone)
        axes.set_title(plotting.literal(task[0].task_title))
        for group in task:
            shown += _draw_final_scores(axes, group, measure, look(group, everyone)[0])
        if measure.name == "gap":
            plotting.scale_errors(axes.yaxis, shown)
        references.finish_score_axis(axes, measure, shown, _references(task))
    plotting.shared_legend(figure)
    return figure


def _final_scores(group: Group, measure: Measure) -> np.ndarray:
    """Each seed's, if its evaluation has the very measure of the curve."""
    if measure == group.measure:
        return group.values[~np.isnan(group.values)]
    others = [entry.others for entry in group.seeds] if measure.name == "log_loss" else []
    return np.array([numbers["log_loss"] for numbers in others if "log_loss" in numbers])


def _draw_final_scores(axes: Axes, group: Group, measure: Measure, colour: str) -> list[float]:
    """Dots where the lines end: a large one for the median, and small ones for the thin lines."""
    if not (values := _final_scores(group, measure)).size:
        return []
    step, shown = group.results.steps, values.tolist()
    if 1 < len(values) < plotting.SEEDS_FOR_BANDS:
        axes.plot([step] * len(values), values, color=colour, **seeds.SEED_DOTS)
    axes.plot(step, np.median(values), "o", color=colour, markeredgecolor="white", zorder=3)
    axes.plot([], [], "o", color="0.3", markersize=4, label="final score, on fresh episodes")
    if measure == group.measure and (bounds := group.bounds):
        axes.plot([step] * 2, bounds, "_:", color=colour, linewidth=0.8, markersize=9)
        axes.plot([], [], "_:", color="0.3", linewidth=0.8, label="bounds on the median's true gap")
        shown += bounds
    return shown


def how_seeds_are_drawn(groups: Sequence[Group]) -> str:
    counts = {len(group.seeds) for group in groups}
    sentences = ["A thick line is the median over seeds."] if max(counts) > 1 else []
    if any(1 < count < plotting.SEEDS_FOR_BANDS for count in counts):
        sentences.append("Thin lines are single seeds.")
    if max(counts) >= plotting.SEEDS_FOR_BANDS:
        sentences.append("Its dark band spans the quartiles, and its light band 5% to 95%.")
    return " ".join(sentences)


def look(group: Group, everyone: Sequence[Group]) -> tuple[str, str]:
    """A colour and a dash pattern, which a run keeps from panel to panel."""
    names = list(dict.fromkeys(one.name for one in everyone))
    turn, index = divmod(names.index(group.name), len(plotting.COLOURS))
    return plotting.COLOURS[index], ("-", "-.", ":")[turn % 3]


def draw_metric(
    axes: Axes, groups: Sequence[Group], name: str, everyone: Sequence[Group]
) -> list[float]:
    """Returns the values that were drawn."""
    shown = []
    for group in groups:
        steps, by_seed = seed_curves(group.rows, name)
        if steps.size:
            shown += draw_group(axes, group, everyone, steps, by_seed)
    plotting.label_steps(axes.xaxis)
    axes.locator_params(axis="x", nbins=5)
    return shown


def draw_group(
    axes: Axes, group: Group, everyone: Sequence[Group], x: np.ndarray, by_seed: np.ndarray
) -> list[float]:
    """One group's curves [seed, x]. Returns the values that were drawn."""
    colour, dashes = look(group, everyone)
    low, lower, median, upper, high = np.nanquantile(by_seed, (0.05, 0.25, 0.5, 0.75, 0.95), 0)
    label, style = plotting.literal(group.name), "x" if len(x) == 1 else dashes
    axes.plot(x, median, style, color=colour, linewidth=1.6, label=label)
    if len(by_seed) >= plotting.SEEDS_FOR_BANDS:
        axes.fill_between(x, lower, upper, color=colour, alpha=0.22, linewidth=0)
        axes.fill_between(x, low, high, color=colour, alpha=0.1, linewidth=0)
    elif len(by_seed) > 1:
        axes.plot(x, by_seed.T, color=colour, linewidth=0.7, alpha=0.45)
    return by_seed.ravel().tolist()


def seed_curves(rows: Sequence[Row], name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which any seed logged a metric, and every seed's values there [seed, step].

    A seed has no row where none of its episodes ended. It is interpolated across such a step, as
    a median of the others alone would jump, and is NaN before its first row and after its last.
    """
    by_seed: dict[int, dict[int, float]] = {}
    for row in pooled(rows, name):
        by_seed.setdefault(row["seed"], {})[row["step"]] = row[name]
    steps = np.array(sorted({step for curve in by_seed.values() for step in curve}))
    values = [
        np.interp(steps, list(curve), list(curve.values()), left=np.nan, right=np.nan)
        for curve in by_seed.values()
    ]
    return steps, np.array(values)
