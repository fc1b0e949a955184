"""Out of distribution: the runs' scores under each test condition, and the gap at each step."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from metaopt.evaluation.results import ConditionEvaluation, Entry, Evaluation, Json
from metaopt.reports import curves, plotting, references, scores
from metaopt.reports.groups import Group, by_task, by_test, first_drawn, shared_references
from metaopt.reports.page import Page
from metaopt.reports.section import Depth, Section, Table
from metaopt.types import Spec

_BELIEVER = "training_optimal"
_METHOD = (
    "Each trained agent plays a changed task, with no further training. A gap is measured against "
    "the optimal agent of that task, and is summed over an episode, so it grows with the horizon. "
    "A transformer or a window sees as many steps as it did in training."
)


class OutOfDistribution(Section[None]):
    """It draws `Evaluation.tests`, which are scores like any other, with their reference agents."""

    depth = Depth.COMPARISON

    def draw_run(self, page: Page, groups: Sequence[Group], spec: Spec, details: None) -> None:
        self.draw_study(page, groups)

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        for number, (name, tested) in enumerate(by_test(groups).items()):
            found = _results(tested[0])
            page.heading(f"Out of distribution: {name} ({found.condition_label})")
            if number == 0:
                page.paragraph(_METHOD)
            _add_remarks(page, tested)
            scores.add_table(page, tested)
            scores.add_intervals(page, first_drawn(tested), f"test_scores_{name}")
            _add_steps(page, first_drawn(tested), f"test_steps_{name}")

    def summarise(self, results: Evaluation, details: None) -> Json:
        if not results.tests:
            return {}
        estimates = {name: one.estimate._asdict() for name, one in results.tests.items()}
        return {"test_scores": None if results.is_sweep else estimates}

    def tabulate(self, results: Evaluation) -> Table | None:
        rows = [
            [f"test {name}: {one.measure.label}", one.median, *one.estimate[:3]]
            for name, one in results.tests.items()
            if one.measure
        ]
        return Table(["median", "interquartile mean", "2.5%", "97.5%"], rows) if rows else None


def _results(group: Group) -> ConditionEvaluation:
    assert isinstance(group.results, ConditionEvaluation)
    return group.results


def _add_remarks(page: Page, groups: Sequence[Group]) -> None:
    sentences = [scores.how_many_episodes(groups)]
    if any(group.measure.name != "gap" for group in groups):
        sentences.append("With no optimal agent for the changed task, there is no gap.")
    if any(_BELIEVER in shared_references(task) for task in by_task(groups)):
        sentences.append(
            "The “training optimal” agent is the Bayes agent that believes the training prior, so "
            "its gap is the price of that prior alone."
        )
    page.paragraph(" ".join(sentences))
    for note in dict.fromkeys(note for group in groups for note in group.results.notes):
        page.notice(note)


def _add_steps(page: Page, groups: Sequence[Group], name: str) -> None:
    tasks = [task for task in by_task(groups) if any(_gaps(group).size for group in task)]
    if not tasks:
        return
    figure, panels = plotting.panels(len(tasks))
    for axes, task in zip(panels, tasks, strict=True):
        _draw_steps(axes, task, groups)
    plotting.shared_legend(figure)
    sentences = ["The gap at each timestep of an episode.", curves.how_seeds_are_drawn(groups)]
    if any(_results(group).training_horizon < _results(group).horizon for group in groups):
        sentences.append("Right of a dotted line, episodes are longer than any in training.")
    if any(0 < _results(group).discount < 1 for group in groups):
        sentences.append("The discount is taken out, so that late steps compare with early ones.")
    page.figure(name, figure, " ".join(filter(None, sentences)))


def _undiscounted(entry: Entry, found: ConditionEvaluation) -> np.ndarray:
    weights = (found.discount or 1.0) ** np.arange(found.horizon)
    # Past float32's range, the stored terms are 0 whatever the network does.
    return np.asarray(entry.gap_per_step) / np.where(weights > 1e-30, weights, np.nan)


def _gaps(group: Group) -> np.ndarray:
    """[seed, time], of the seeds that have a gap."""
    found = _results(group)
    return np.array([_undiscounted(e, found) for e in found.seeds if e.gap_per_step is not None])


def _draw_steps(axes: Axes, task: Sequence[Group], everyone: Sequence[Group]) -> None:
    shown, medians = [], []
    for group in task:
        if (gaps := _gaps(group)).size:
            times = np.flatnonzero(~np.isnan(gaps).all(0))
            shown += curves.draw_group(axes, group, everyone, times + 1, gaps[:, times])
            medians += np.nanmedian(gaps[:, times], axis=0).tolist()
    found, believer = _results(task[0]), shared_references(task).get(_BELIEVER)
    # Under the training prior it is the optimal agent, whose gap is 0 but for rounding.
    if believer and believer.gap_per_step is not None and believer.value > 1e-6 * found.horizon:
        gaps, label = _undiscounted(believer, found), references.display_name(_BELIEVER)
        axes.plot(np.arange(found.horizon) + 1, gaps, "--", color="0.3", linewidth=1, label=label)
        shown += gaps.tolist()
        medians.append(np.nanmin(gaps))
    for horizon in {_results(group).training_horizon for group in task}:
        if horizon <= max(_results(group).horizon for group in task):
            axes.axvline(horizon, color="0.3", linestyle=":", label="training horizon")
    axes.set(title=plotting.literal(task[0].task_title), xlabel="timestep")
    axes.set_ylabel(f"gap at this timestep ({task[0].measure.unit})")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    plotting.scale_errors(axes.yaxis, shown)
    if axes.get_yscale() == "log":  # One seed's dip towards 0 would take most of the axis.
        axes.set_ylim(bottom=max(min(medians) / 2, axes.get_ylim()[0]))
