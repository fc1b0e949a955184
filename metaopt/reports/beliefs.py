"""The linear probe: how well the optimal agent's belief can be read from a network's memory."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from metaopt.analysis import statistics
from metaopt.evaluation.results import Pictures
from metaopt.reports import comparisons, plotting
from metaopt.reports.groups import Group, by_task, distinct_names
from metaopt.reports.page import Page, show_range
from metaopt.reports.seed_tables import SeedColumns

_HEADING = "Beliefs: what does its memory hold?"
_METHOD = (
    "The belief is what the optimal agent knows about the task's hidden state or parameters. A "
    "linear probe is a ridge regression from the network's memory to that belief. Its error is "
    "1 − R² on held-out episodes, so 0 is perfect, and 1 is no better than guessing the mean. An "
    "untrained network can also remember its inputs, so compare with that. The control pairs "
    "memories with beliefs at random, and should score about 1."
)
_ERROR = "probe error, 1 − R²"
_STAGES = {"final": "trained", "init": "untrained"}
_CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])
_CORNER_COLOURS = np.array([[0.0, 0.35, 0.85], [0.9, 0.2, 0.0], [0.0, 0.7, 0.25]])
_FLAT = 1e-4  # A principal component with less of the variance holds only rounding.


def _errors(group: Group, name: str) -> np.ndarray:
    return np.array([getattr(entry.probe, name) for entry in group.seeds if entry.probe])


def _probed(groups: Sequence[Group]) -> list[Group]:
    """A belief that never varies leaves nothing to decode."""
    return [group for group in groups if np.isfinite(_errors(group, "final")).any()]


def add_run(page: Page, groups: Sequence[Group], pictures: Pictures | None) -> None:
    if not (groups := _probed(groups)):
        return
    page.heading(_HEADING)
    page.paragraph(_METHOD)
    columns = SeedColumns(groups)
    rows = [
        [group.name if len(groups) > 1 else "", label, *columns.cells(_errors(group, name))]
        for group in groups
        for name, label in (_STAGES | {"shuffled": "shuffled control"}).items()
    ]
    page.table(["run", "network", *columns.header(_ERROR)], rows)
    if pictures and pictures.probes:
        figure, reading = draw_beliefs(pictures)
        page.figure(
            "beliefs",
            figure,
            f"True and decoded beliefs of seed {pictures.seed}, with a dot for each step of the "
            f"held-out episodes. {reading}",
        )


def add_comparison(page: Page, groups: Sequence[Group]) -> None:
    if not (groups := _probed(groups)):
        return
    page.heading(_HEADING)
    page.paragraph(_METHOD)
    several, rows = any(len(group.seeds) > 1 for group in groups), []
    for name, group in zip(distinct_names(groups), groups, strict=True):
        after, before, control = (
            statistics.interquartile_mean(_errors(group, one)) for one in (*_STAGES, "shuffled")
        )
        interval = show_range(after.low, after.high) if several else ""
        rows.append([name, after.iqm, interval, before.iqm, control.iqm])
    trained = "trained: interquartile mean" if several else "trained"
    page.table(["run", trained, "95% interval", "untrained", "shuffled control"], rows)
    add_figure(page, groups)


def add_figure(page: Page, groups: Sequence[Group], most: int = 30) -> None:
    tasks = [task[:most] for task in by_task(_probed(groups))[:most]]
    figure, panels = plotting.panels(len(tasks), 1.0 + 0.38 * max(map(len, tasks)), columns=2)
    looks = ("init", plotting.UNTRAINED, -0.18), ("final", "C0", 0.18)
    for axes, task in zip(panels, tasks, strict=True):
        shown = []
        for row, group in enumerate(task):
            for stage, colour, shift in looks:
                errors = _errors(group, stage)
                estimate = statistics.interquartile_mean(errors)
                comparisons.draw_estimate(
                    axes, row + shift, errors, estimate, colour, _STAGES[stage]
                )
                shown += errors.tolist()
        comparisons.label_rows(axes, [group.name for group in task])
        axes.set(title=plotting.literal(task[0].task_title), xlabel=_ERROR)
        plotting.scale_errors(axes.xaxis, shown)
    plotting.shared_legend(figure)
    caption = "Further left, the memory holds the belief more exactly."
    page.figure("probes", figure, f"{caption} {comparisons.how_scores_are_drawn(groups)}")


def draw_beliefs(pictures: Pictures) -> tuple[Figure, str]:
    """The picture that suits the belief's size, and a sentence or two on how to read it."""
    true = np.asarray(pictures.probes["final"].true, float)
    decoded = {
        f"decoded from the {label} network\nerror {pictures.probes[stage].error:.2g}": (
            pictures.probes[stage].decoded
        )
        for stage, label in _STAGES.items()
    }
    if pictures.on_simplex and true.shape[1] == 3:
        return _draw_simplices(true, decoded), (
            "A corner of the simplex is certainty of one state. A dot has the colour of its true "
            "belief in every panel, so a perfect probe repeats the left one."
        )
    variances, directions = _principal_components(true)
    if variances[1:].sum() < _FLAT:
        return _draw_against_truth(true, decoded, pictures.on_simplex), (
            "The belief has one degree of freedom, and a perfect probe lies on the diagonal."
        )
    return _draw_projections(true, decoded, directions[:2]), (
        f"The belief's {true.shape[1]} numbers are projected on its first two principal "
        f"components, which hold {variances[:2].sum():.0%} of its variance. A dot has the colour "
        "of its true belief in every panel, so a perfect probe repeats the left one."
    )


def _principal_components(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their shares of the variance, and their directions [component, size]."""
    sample = points[:: max(1, len(points) // 2000)]
    _, singular, directions = np.linalg.svd(sample - sample.mean(0), full_matrices=False)
    return singular**2 / max((singular**2).sum(), 1e-300), directions


def _draw_simplices(true: np.ndarray, decoded: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(10, 4.1), layout="constrained")
    colours = np.clip(true @ _CORNER_COLOURS, 0, 1)
    views = {"true belief\n": true} | decoded
    size = plotting.dot_size(true @ _CORNERS) / 2  # Small enough to resolve a fractal.
    for axes, (title, beliefs) in zip(figure.subplots(1, 3), views.items(), strict=True):
        axes.fill(*_CORNERS.T, fill=False, edgecolor="0.6", linewidth=0.8)
        plotting.draw_dots(axes, beliefs @ _CORNERS, size, c=colours)
        for state, (x, y) in enumerate(_CORNERS):
            place = (x + 0.2, y) if y else (x, -0.13)  # Clear of the dots that overshoot a corner.
            axes.annotate(f"state {state}", place, horizontalalignment="center")
        axes.set(title=title, aspect="equal", xlim=(-0.1, 1.1), ylim=(-0.15, 1.02))
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure


def _draw_against_truth(true: np.ndarray, decoded: dict[str, np.ndarray], simplex: bool) -> Figure:
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    entry = int(true.var(0).round(6).argmax())
    name = f"probability of state {entry}" if simplex else f"entry {entry} of the belief"
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, beliefs) in zip(panels, decoded.items(), strict=True):
        points = np.stack([true[:, entry], beliefs[:, entry]], 1)
        ends = true[:, entry].min(), true[:, entry].max()
        axes.plot(ends, ends, color="0.6", linewidth=0.8, zorder=0)
        plotting.draw_dots(axes, points, max(4, plotting.dot_size(points)), alpha=0.4)
        axes.set(title=title, xlabel=f"true {name}")
    panels[0].set_ylabel(f"decoded {name}")
    return figure


def _draw_projections(
    true: np.ndarray, decoded: dict[str, np.ndarray], directions: np.ndarray
) -> Figure:
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    views = {"true belief\n": true} | decoded
    projected = {title: (beliefs - true.mean(0)) @ directions.T for title, beliefs in views.items()}
    places = next(iter(projected.values()))
    low, high = np.quantile(places, (0.01, 0.99), axis=0)
    x, y = np.clip((places - low) / np.maximum(high - low, 1e-12), 0, 1).T
    colours = np.stack([0.9 * x, 0.1 + 0.65 * y, 0.85 * (1 - x)], 1)
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, points) in zip(panels, projected.items(), strict=True):
        plotting.draw_dots(axes, points, max(2, plotting.dot_size(points)), c=colours)
        axes.set(title=title, xlabel="principal component 1")
    panels[0].set_ylabel("principal component 2")
    plotting.frame_the_bulk(panels[0], np.concatenate(list(projected.values())))
    return figure
