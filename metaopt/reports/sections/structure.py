"""Structure: each agent's state mapped onto the other's, as in Mikulik et al. (2020).

These are Figures 5 and 7 and Table 2 of their paper and its supplement, from our runs.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure

from metaopt.analysis import statistics, structure
from metaopt.analysis.components import Plan
from metaopt.analysis.projection import memory_size
from metaopt.analysis.structure import View
from metaopt.config import settings
from metaopt.evaluation.results import STAGES, Evaluation, Json
from metaopt.evaluation.scored_run import ScoredRun
from metaopt.reports import plotting, seeds
from metaopt.reports.groups import MAX_DRAWN, Group, distinct_names
from metaopt.reports.page import Page
from metaopt.reports.references import display_name
from metaopt.reports.section import Depth, Measured, Section, Table
from metaopt.reports.sections import behaviour
from metaopt.types import Spec

# Table 2 of the supplement: the explained variance at initialisation, and after training.
PAPER_EXPLAINED_VARIANCE = {
    "bernoulli_uniform": (0.98, 0.94),
    "bernoulli_jeffreys": (0.98, 0.92),
    "bernoulli_skewed": (0.98, 0.96),
    "categorical_uniform": (0.93, 0.95),
    "categorical_jeffreys": (0.93, 0.96),
    "categorical_skewed": (0.94, 0.96),
    "exponential_broad": (0.95, 0.97),
    "exponential_peaked": (0.97, 0.96),
    "gaussian_standard": (0.95, 0.88),
    "gaussian_precise": (0.97, 0.94),
    "bandit_bernoulli_uniform": (0.97, 0.96),
    "bandit_bernoulli_skewed": (0.98, 0.97),
    "bandit_gaussian_wide": (0.94, 0.92),
    "bandit_gaussian_narrow": (0.95, 0.90),
}
# By their paths in the JSON, under `init` and `final`.
_MAP_ERRORS = {
    "rnn_to_opt.state": "state, network → optimal",
    "rnn_to_opt.output": "output, network → optimal",
    "opt_to_rnn.state": "state, optimal → network",
    "opt_to_rnn.output": "output, optimal → network",
}
_DISSIMILARITIES = behaviour.LABELS | _MAP_ERRORS
COMPARISONS = _DISSIMILARITIES | {"explained_variance": "explained variance"}
_MAX_DOTS = 6000
# Longer paths, or paths that leap across the map, would hide the dots.
_PATH_STEPS, _LONGEST_PATH = 20, 6.0


class States(NamedTuple):
    """The first seed's comparisons, by stage."""

    seed: int
    stages: Mapping[str, structure.Structure]
    plan: Plan


class Structure(Section[States]):
    depth = Depth.ANALYSED_STUDY

    def measure(self, scored: ScoredRun) -> Measured[States]:
        if not (reference := scored.reference):
            return Measured()
        logging.getLogger(__name__).info("Comparing states with the %s agent's.", reference.name)
        trained, count = scored.policies(scored.run.steps), len(scored.seeds)
        agents = reference.policy, scored.policies(0) + trained
        try:
            found = structure.compare_states(
                scored.env, *agents, scored.key, scored.episodes, drivers=trained * 2
            )
        except structure.NoMemoryError as error:
            paths = [f"{s}.{name}" for s in STAGES for name in (*_MAP_ERRORS, "explained_variance")]
            blank = dict.fromkeys(scored.seeds, dict.fromkeys(paths, np.nan))
            return Measured(blank, left_out=[f"There is no comparison of states. {error}"])
        numbers = {
            seed: _numbers("init", found[index]) | _numbers("final", found[count + index])
            for index, seed in enumerate(scored.seeds)
        }
        plan, left_out = Plan.of(scored.env.spec.horizon, reference.policy, trained), []
        if plan.sampled:
            size = max(memory_size(trained[0]), memory_size(reference.policy))
            left_out.append(
                f"A memory of {size:,} numbers is large, so states are compared in "
                f"{plan.components:,} principal components, whose span comes from a sample of "
                f"states. The maps are fitted on {plan.episodes} episodes and measured on "
                f"{plan.held_out(scored.episodes):,}."
            )
        stages = {"final": found[count], "init": found[0]}
        return Measured(numbers, States(scored.seeds[0], stages, plan), left_out)

    def draw_run(
        self, page: Page, groups: Sequence[Group], spec: Spec, details: States | None
    ) -> None:
        if not details:
            return
        groups, results = behaviour.compared(groups), groups[0].results
        held_out = details.plan.held_out(results.analysis_episodes or 0)
        page.heading("Structure: does it compute the same thing?")
        page.paragraph(
            "A small MLP maps each agent's state to the other's, and the result replaces that "
            "other agent's memory. The state error is the map's mean squared error, where always "
            "guessing the mean scores 1. The output error is the behavioural dissimilarity between "
            "the first agent's own decisions and those that the mapped state gives. The maps "
            f"are fitted on {details.plan.episodes} episodes and measured on "
            f"{held_out:,} others. An untrained network can also remember its "
            "inputs, so compare with that."
        )
        if spec.family.positive:
            page.paragraph(
                "The optimal state holds the sum of the observations. Where that has a heavy tail, "
                "a few episodes set its whitened scale, and these errors stay large for a good "
                "network."
            )
        seeds.add_stage_table(page, groups, _MAP_ERRORS)
        for stage, found in details.stages.items():
            label = seeds.STAGE_LABELS[stage]
            page.figure(
                f"states_{label}",
                draw_states(found, spec, display_name(results.compared_with or "")),
                f"The {label} network of seed {details.seed}. Each dot is a state, in whitened "
                "principal components, coloured by the output that it gives. Lines follow the "
                "first steps of a few episodes. If (ii) looks like (i), and (iii) like (iv), each "
                "agent's state can be recovered from the other's. If the colours agree too, the "
                "agents also use their states alike.",
            )
        _add_explained_variance(page, groups)

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        if not (groups := behaviour.compared(groups)):
            return
        page.heading("Behaviour and structure")
        episodes = max(group.results.analysis_episodes or 0 for group in groups)
        text = (
            f"These compare each network with the optimal agent, on {episodes:,} held-out "
            "episodes: in its outputs, and in how well each agent's state can be mapped to the "
            "other's."
        )
        if any(group.results.compared_with == "gittins" for group in groups):
            text += (
                " As in Mikulik et al., the Gittins agent counts as optimal on bandits that have "
                "one."
            )
        page.paragraph(text)
        add_dissimilarities(page, groups[: 4 * MAX_DRAWN])
        seeds.add_stage_table(page, groups, _DISSIMILARITIES, "The numbers")
        _add_explained_variance(page, groups)

    def summarise(self, results: Evaluation, details: States | None) -> Json:
        data: Json = dict.fromkeys(STAGES)
        if not results.compared_with:
            return data
        data["spread"] = dict.fromkeys(STAGES)
        for stage in () if results.is_sweep else STAGES:
            each = _spreads(results, stage)
            data[stage] = settings.merged({}, {name: x.median for name, x in each.items()})
            data["spread"][stage] = settings.merged({}, {n: x._asdict() for n, x in each.items()})
        return data

    def tabulate(self, results: Evaluation) -> Table | None:
        if not results.compared_with:
            return None
        before, after = (_spreads(results, stage) for stage in STAGES)
        rows = [[text, before[n].median, after[n].median] for n, text in COMPARISONS.items()]
        return Table([*seeds.STAGE_LABELS.values()], rows)


def _numbers(stage: str, found: structure.Structure) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, way in ("rnn_to_opt", found.to_reference), ("opt_to_rnn", found.from_reference):
        numbers |= {f"{stage}.{name}.state": way.state, f"{stage}.{name}.output": way.output}
    return numbers | {f"{stage}.explained_variance": found.explained_variance}


def _spreads(results: Evaluation, stage: str) -> dict[str, statistics.Spread]:
    return {name: statistics.spread(results.numbers(f"{stage}.{name}")) for name in COMPARISONS}


def _add_explained_variance(page: Page, groups: Sequence[Group]) -> None:
    text = (
        "The explained variance is the share of the variance of the network's state that lies in "
        "its first principal components, as many as the optimal agent's state needs. An untrained "
        "network's is often high too, so it is no evidence of learning."
    )
    if any(len(group.seeds) > 1 for group in groups):
        text += " The table has medians over seeds."
    rows = []
    for label, group in zip(distinct_names(groups), groups, strict=True):
        ours = [group.results.medians()[f"{stage}.explained_variance"] for stage in STAGES]
        paper = PAPER_EXPLAINED_VARIANCE.get(group.task, ()) if not group.experiment.env else ()
        shares = [None if np.isnan(x) else f"{x:.2f}" for x in (*ours, *paper)]
        rows.append([label, *shares, *([] if paper else ["", ""])])
    if any(row[-1] for row in rows):
        text += " The paper is Mikulik et al., Table 2, with LSTMs of width 32, or 256 on bandits."
    page.paragraph(text)
    page.table(["run", *seeds.STAGE_LABELS.values(), "paper: untrained", "paper: trained"], rows)


def add_dissimilarities(page: Page, groups: Sequence[Group]) -> None:
    names = [
        name
        for name in _DISSIMILARITIES
        if any(plotting.has_positive(g.numbers(f"{s}.{name}")) for g in groups for s in STAGES)
    ]
    if not names:
        return
    figure = Figure(figsize=(10, 1.7 + 0.38 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    units = " or ".join(sorted({group.measure.unit for group in groups}))
    for axes, name in zip(panels, names, strict=True):
        seeds.draw_stages(axes, groups, "{stage}." + name, statistics.spread)
        seeds.label_rows(axes, distinct_names(groups))
        axes.set_title(_DISSIMILARITIES[name].replace(" ", "\n", 1))
        axes.set_xlabel("whitened squared error" if name.endswith("state") else units)
    plotting.shared_legend(figure)
    counts = {len(group.seeds) for group in groups}
    sentences = [
        "As in Figure 7 of Mikulik et al., further left is more like the optimal agent, so "
        "training shows as blue to the left of grey."
    ]
    if max(counts) > 1:
        sentences.append("Dots are medians over seeds.")
    if max(counts) >= plotting.SEEDS_FOR_BANDS:
        sentences.append("Bars run from the 5% to the 95% quantile.")
    if any(1 < count < plotting.SEEDS_FOR_BANDS for count in counts):
        sentences.append("Small marks are single seeds.")
    sentences.append("Outputs differ in nats on prediction tasks, and else in discounted reward.")
    page.figure("dissimilarities", figure, " ".join(sentences))


def draw_states(found: structure.Structure, spec: Spec, reference: str) -> Figure:
    """Each row is in one agent's components, and each column comes from one agent's states."""
    forth, back = found.to_reference, found.from_reference
    views = {
        f"(i) {reference} agent's state": back.source,
        f"(ii) network → {reference}, error {forth.state:.2g}": forth.implanted,
        f"(iii) {reference} → network, error {back.state:.2g}": back.implanted,
        "(iv) network's state": forth.source,
    }
    look, bar = _colouring(back.source, spec)
    figure = Figure(figsize=(8.5, 6.8), layout="constrained")
    grid = figure.subplots(2, 2, sharex="row", sharey="row", gridspec_kw={"hspace": 0.07})
    titles, path_steps = list(views), _path_steps(back.source)
    for row, (owner, own) in enumerate([(reference, back.source), ("network", forth.source)]):
        flat = _is_flat(own)
        planes = []
        for axes, title in zip(grid[row], titles[2 * row :], strict=False):
            points = _plane(views[title], flat)
            dots = _draw_dots(axes, points, _colours(views[title], spec), look)
            _draw_paths(axes, points[:3, :path_steps])
            ylabel = "timestep" if flat else f"{owner}, component 2"
            axes.set(title=title, xlabel=f"{owner}, component 1", ylabel=ylabel)
            planes.append(points.reshape(-1, 2))
        plotting.frame_the_bulk(grid[row, 0], np.concatenate(planes))
    figure.colorbar(dots, ax=grid, shrink=0.7, **bar)
    return figure


def _is_flat(view: View) -> bool:
    """Whether the state has just one dimension, which is then drawn against time."""
    coordinates = np.asarray(view.coordinates)
    return coordinates.shape[-1] < 2 or not np.nanstd(coordinates[..., 1]) > 1e-3


def _plane(view: View, flat: bool) -> np.ndarray:
    """[episode, time, 2], and NaN after an episode's end."""
    coordinates = np.asarray(view.coordinates, float)
    if not flat:
        return coordinates[..., :2]
    time = np.arange(1, coordinates.shape[1] + 1)
    return np.stack(np.broadcast_arrays(coordinates[..., 0], time), -1)


def _path_steps(view: View) -> int:
    points = _plane(view, _is_flat(view))[:3, :_PATH_STEPS]
    moves = np.linalg.norm(np.diff(points[..., : 1 if _is_flat(view) else 2], axis=1), axis=-1)
    travelled = np.nan_to_num(moves).mean(0).cumsum()
    return max(3, 1 + int((travelled <= _LONGEST_PATH).sum()))


def _draw_dots(axes: Axes, points: np.ndarray, colours: np.ndarray, look: dict[str, Any]) -> Any:
    points, colours = points.reshape(-1, 2), colours.ravel()
    kept = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(points).all(1)))
    kept = kept[:_MAX_DOTS]
    size = max(3, plotting.dot_size(points[kept]))
    return plotting.draw_dots(axes, points[kept], size, c=colours[kept], **look)


def _draw_paths(axes: Axes, paths: np.ndarray) -> None:
    halo = [patheffects.withStroke(linewidth=1.8, foreground="white", alpha=0.6)]
    for path, dashes in zip(paths, ("-", "--", ":"), strict=False):
        axes.plot(*path.T, dashes, color="black", linewidth=0.8, path_effects=halo)


def _by_action(view: View, spec: Spec) -> bool:
    return not spec.forecast and 2 < np.asarray(view.outputs).shape[-1] <= len(plotting.COLOURS)


def _colours(view: View, spec: Spec) -> np.ndarray:
    outputs = np.asarray(view.outputs)
    if _by_action(view, spec):
        return outputs.argmax(-1)
    return outputs[..., 1 if spec.family.has_quartiles else 0]


def _colouring(view: View, spec: Spec) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the dots, and those of their colour bar."""
    if _by_action(view, spec):
        count = np.asarray(view.outputs).shape[-1]
        colours, norm = ListedColormap(plotting.COLOURS[:count]), Normalize(-0.5, count - 0.5)
        bar = {"label": "most likely action", "ticks": range(count)}
        return {"cmap": colours, "norm": norm}, bar
    norm = Normalize(0, 1)
    if spec.family.has_quartiles:
        low, high = np.nanquantile(_colours(view, spec), (0.02, 0.98))
        norm = (LogNorm if spec.family.positive else Normalize)(low, high, clip=True)
    return {"norm": norm}, {"label": spec.family.label}
