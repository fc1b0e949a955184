"""The linear probe: how well the optimal agent's belief can be read from a network's memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from metaopt._utils.checks import UsageError
from metaopt.analysis import statistics
from metaopt.analysis.probe import (
    Probe,
    at_decisions,
    check_numbers,
    default_episodes,
    linear_probe,
)
from metaopt.analysis.projection import memory_size
from metaopt.bayes.optimum import optimum_of
from metaopt.evaluation.results import Evaluation, Json
from metaopt.evaluation.scored_run import MAX_HORIZON, ScoredRun
from metaopt.reports import plotting, seeds
from metaopt.reports.groups import Group, by_task, distinct_names, first_drawn
from metaopt.reports.page import Page, show_range
from metaopt.reports.section import Depth, Measured, Section, Table
from metaopt.types import Spec

_HEADING = "Beliefs: what does its memory hold?"
_METHOD = (
    "The belief is what the optimal agent knows about the task's hidden state or parameters. A "
    "linear probe is a ridge regression from the network's memory to that belief. Its error is "
    "1 − R² on held-out episodes, so 0 is perfect, and 1 is no better than guessing the mean. An "
    "untrained network can also remember its inputs, so compare with that. The control pairs "
    "memories with beliefs at random, and should score about 1."
)
_ERROR = "probe error, 1 − R²"
_ERRORS = {
    "probe.final": "trained",
    "probe.init": "untrained",
    "probe.shuffled": "shuffled control",
}
_CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])
_CORNER_COLOURS = np.array([[0.0, 0.35, 0.85], [0.9, 0.2, 0.0], [0.0, 0.7, 0.25]])
_FLAT = 1e-4  # A principal component with less of the variance holds only rounding.


class ProbeErrors(NamedTuple):
    """Held-out errors of the linear probe, as shares of the belief's variance: 1 − R².

    Attributes:
        init, final: Of the untrained and of the trained network.
        shuffled: Of the trained network, with states and beliefs paired at random.
    """

    init: float
    final: float
    shuffled: float

    def __repr__(self) -> str:
        return "ProbeErrors(init={:.3g}, final={:.3g}, shuffled={:.3g})".format(*self)


class Decoded(NamedTuple):
    """The first seed's probes, by stage."""

    seed: int
    probes: Mapping[str, Probe]
    on_simplex: bool


class Beliefs(Section[Decoded]):
    depth = Depth.STUDY

    def measure(self, scored: ScoredRun) -> Measured[Decoded]:
        """Probe each seed, if the task has a belief. All are shown the same episodes."""
        if not scored.seeds or scored.scores.optimum is None:
            return Measured()
        env, horizon = scored.env, scored.env.spec.horizon
        if horizon > MAX_HORIZON or (optimal := optimum_of(env).policy) is None:
            return Measured()
        stages = {"init": scored.policies(0), "final": scored.policies(scored.run.steps)}
        if not (size := memory_size(stages["final"][0])):
            return Measured(left_out=["There is no belief probe: the agent has no memory."])
        episodes = default_episodes(horizon, max(size, memory_size(optimal)))
        errors, decoded = {}, None
        try:
            check_numbers(episodes, horizon, size)
            shown = at_decisions(env, episodes, scored.run.experiment.seed)
            for index, seed in enumerate(scored.seeds):
                states = {s: shown.states_of(policies[index]) for s, policies in stages.items()}
                if not all(np.isfinite(x[shown.mask]).all() for x in states.values()):
                    continue
                probes = {s: linear_probe(x, shown.beliefs, shown.mask) for s, x in states.items()}
                errors[seed] = {f"probe.{stage}": probe.error for stage, probe in probes.items()}
                errors[seed]["probe.shuffled"] = probes["final"].shuffled_error
                if index == 0:
                    decoded = Decoded(seed, probes, shown.on_simplex)
        except UsageError as error:
            return Measured(left_out=[f"There is no belief probe. {error}"])
        return Measured(errors, decoded)

    def draw_run(
        self, page: Page, groups: Sequence[Group], spec: Spec, details: Decoded | None
    ) -> None:
        if not (groups := _probed(groups)):
            return
        page.heading(_HEADING)
        page.paragraph(_METHOD)
        columns = seeds.SeedColumns(groups)
        rows = [
            [group.name if len(groups) > 1 else "", label, *columns.cells(group.numbers(path))]
            for group in groups
            for path, label in _ERRORS.items()
        ]
        page.table(["run", "network", *columns.header(_ERROR)], rows)
        if details:
            figure, reading = draw_beliefs(details)
            page.figure(
                "beliefs",
                figure,
                f"True and decoded beliefs of seed {details.seed}, with a dot for each step of the "
                f"held-out episodes. {reading}",
            )

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        if not (groups := _probed(groups)):
            return
        page.heading(_HEADING)
        page.paragraph(_METHOD)
        several, rows = any(len(group.seeds) > 1 for group in groups), []
        for name, group in zip(distinct_names(groups), groups, strict=True):
            after, before, control = map(statistics.interquartile_mean, map(group.numbers, _ERRORS))
            interval = show_range(after.low, after.high) if several else ""
            rows.append([name, after.iqm, interval, before.iqm, control.iqm])
        trained = "trained: interquartile mean" if several else "trained"
        page.table(["run", trained, "95% interval", "untrained", "shuffled control"], rows)
        caption = "Further left, the memory holds the belief more exactly."
        figure = _draw_errors(by_task(first_drawn(groups)))
        page.figure("probes", figure, f"{caption} {seeds.how_scores_are_drawn(groups)}")

    def summarise(self, results: Evaluation, details: Decoded | None) -> Json:
        return {} if probe_errors(results) else {"probe": None}

    def tabulate(self, results: Evaluation) -> Table | None:
        if not (errors := probe_errors(results)):
            return None
        return Table(["untrained", "trained", "shuffled"], [["belief probe, 1 - R²", *errors]])


def probe_errors(results: Evaluation) -> ProbeErrors | None:
    """The medians over seeds, if they were probed and trained alike."""
    if results.is_sweep or "probe.final" not in (medians := results.medians()):
        return None
    return ProbeErrors(*(medians[f"probe.{name}"] for name in ProbeErrors._fields))


def _probed(groups: Sequence[Group]) -> list[Group]:
    """A belief that never varies leaves nothing to decode."""
    return [group for group in groups if np.isfinite(group.numbers("probe.final")).any()]


def _draw_errors(tasks: Sequence[Sequence[Group]]) -> Figure:
    figure, panels = plotting.panels(len(tasks), 1.0 + 0.38 * max(map(len, tasks)), columns=2)
    for axes, task in zip(panels, tasks, strict=True):
        seeds.draw_stages(axes, task, "probe.{stage}", statistics.interquartile_mean)
        seeds.label_rows(axes, [group.name for group in task])
        axes.set(title=plotting.literal(task[0].task_title), xlabel=_ERROR)
    plotting.shared_legend(figure)
    return figure


def draw_beliefs(found: Decoded) -> tuple[Figure, str]:
    """The picture that suits the belief's size, and a sentence or two on how to read it."""
    true = np.asarray(found.probes["final"].true, float)
    decoded = {
        f"decoded from the {label} network\nerror {probe.error:.2g}": probe.decoded
        for label, probe in (
            ("trained", found.probes["final"]),
            ("untrained", found.probes["init"]),
        )
    }
    if found.on_simplex and true.shape[1] == 3:
        return _draw_simplices(true, decoded), (
            "A corner of the simplex is certainty of one state. A dot has the colour of its true "
            "belief in every panel, so a perfect probe repeats the left one."
        )
    variances, directions = _principal_components(true)
    if variances[1:].sum() < _FLAT:
        return _draw_against_truth(true, decoded, found.on_simplex), (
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
