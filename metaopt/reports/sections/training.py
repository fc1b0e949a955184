"""Training: what the learner logged beside the score."""

from collections.abc import Sequence

from metaopt.reports import curves, plotting
from metaopt.reports.groups import Group, by_task, first_drawn
from metaopt.reports.page import Page
from metaopt.reports.section import Section
from metaopt.types import Spec

_AIS_ERRORS = {
    "reward_error": "mean reward error",
    "transition_error": "mean transition error",
}
_NOT_CURVES = {"seed", "step", "update", "nan", "episodes", *_AIS_ERRORS}


class Training(Section[None]):
    def draw_run(self, page: Page, groups: Sequence[Group], spec: Spec, details: None) -> None:
        page.heading("Training")
        _add_ais_errors(page, groups)
        _add_diagnostics(page, groups)

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        if _ais_panels(drawn := first_drawn(groups)):
            page.heading("Training")
            _add_ais_errors(page, drawn)


def _ais_panels(groups: Sequence[Group]) -> list[tuple[list[Group], str]]:
    tasks = by_task(groups)
    return [(task, name) for task in tasks for name in _AIS_ERRORS if _is_nonzero(task, name)]


def _add_ais_errors(page: Page, groups: Sequence[Group]) -> None:
    if not (shown := _ais_panels(groups)):
        return
    figure, panels = plotting.panels(len(shown), columns=2)
    for axes, (task, name) in zip(panels, shown, strict=True):
        curves.draw_metric(axes, task, name, groups)
        axes.set(title=plotting.literal(task[0].task_title), ylabel=_AIS_ERRORS[name])
        axes.set_ylim(bottom=0)
    plotting.shared_legend(figure)
    page.figure(
        "ais_errors",
        figure,
        "How well the memory predicts the reward, in the task's units, and the next observation, "
        "as the network sees it. Lower is better. These are means over the training data, whereas "
        "the value bounds need the worst cases ε and δ. "
        f"{curves.how_seeds_are_drawn(groups)}".rstrip(),
    )


def _add_diagnostics(page: Page, groups: Sequence[Group]) -> None:
    """Whatever else one run's learner logs."""
    logged = {name for group in groups for row in group.rows for name in row} - _NOT_CURVES
    if curve := curves.curve_measure(groups):
        logged.discard(curve.metric)
    names = sorted(name for name in logged if _is_nonzero(groups, name))
    if not names:
        return
    figure, panels = plotting.panels(len(names), height=2.3)
    for axes, name in zip(panels, names, strict=True):
        curves.draw_metric(axes, groups, name, groups)
        axes.set_ylabel(plotting.literal(name.replace("_", " ")))
    if len(groups) > 1:
        plotting.shared_legend(figure)
    sentences = ["The learner's other metrics, each averaged since the previous point."]
    sentences.append(curves.how_seeds_are_drawn(groups))
    if zero := sorted(logged - set(names)):
        sentences.append(f"Always zero, and left out: {', '.join(zero)}.")
    page.figure("diagnostics", figure, " ".join(filter(None, sentences)))


def _is_nonzero(groups: Sequence[Group], name: str) -> bool:
    return any(row.get(name) for group in groups for row in group.rows)
