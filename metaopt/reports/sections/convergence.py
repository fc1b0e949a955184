"""How a network's behaviour approaches the optimal agent's over training."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from metaopt.analysis import behaviour, convergence
from metaopt.evaluation.results import Evaluation, Json
from metaopt.evaluation.scored_run import ScoredRun
from metaopt.reports import plotting
from metaopt.reports.groups import Group
from metaopt.reports.page import Page
from metaopt.reports.references import display_name
from metaopt.reports.section import Measured, Section
from metaopt.types import Policy, Spec

_MAX_SNAPSHOTS = 20
_MAPPED_SEEDS = 3
_LATE_SNAPSHOTS = 5
# Snapshots whose steps differ by less than this factor would repeat each other's row.
_DISTINCT = 1.25


class SnapshotMap(NamedTuple):
    """Snapshots as `points` [seed, snapshot, 2], which keep that share of their distances."""

    seeds: list[int]
    points: np.ndarray
    kept: float


class Snapshots(NamedTuple):
    """`by_seed` has each seed's dissimilarity [snapshot, time], at the snapshots' `steps`."""

    steps: list[int]
    by_seed: Mapping[int, np.ndarray]
    map: SnapshotMap | None
    is_sweep: bool

    def median(self, results: Evaluation) -> np.ndarray | None:
        """Over those seeds of `results` that were followed, if any was."""
        own = [self.by_seed[entry.seed] for entry in results.seeds if entry.seed in self.by_seed]
        return np.median(own, axis=0) if own else None


class Convergence(Section[Snapshots]):
    def measure(self, scored: ScoredRun) -> Measured[Snapshots]:
        if not (optimal := scored.reference):
            return Measured()
        env, seeds, steps = scored.env, scored.seeds, scored.spaced_steps(_MAX_SNAPSHOTS)
        left_out, mapped = [], []
        logging.getLogger(__name__).info("Following %d snapshots.", len(steps))
        longer, reference = convergence.extended(env)
        if longer is env and env.spec.horizon > 1:
            left_out.append(
                "Convergence is not shown past the trained horizon, where this optimal agent ends."
            )

        def snapshots() -> Iterator[Policy]:  # One snapshot is in memory at a time.
            for step in steps:
                policies = scored.policies(step)
                mapped.append(policies[:_MAPPED_SEEDS])
                yield from policies

        terms = behaviour.shortfalls(longer, reference, snapshots(), scored.key, scored.episodes)
        each = np.abs(terms).reshape(len(steps), len(seeds), -1).swapaxes(0, 1)

        agents = [optimal.policy, *(one for path in zip(*mapped, strict=True) for one in path)]
        distances, plane = convergence.distances(env, agents, scored.key, scored.episodes), None
        if np.isfinite(distances).all():
            points, kept = convergence.scale_to_plane(distances)
            paths = points[1:].reshape(-1, len(steps), 2)
            plane = SnapshotMap(seeds[:_MAPPED_SEEDS], paths, kept)
        else:
            left_out.append("There is no map of snapshots: some outputs are not finite.")
        by_seed = dict(zip(seeds, each, strict=True))
        found = Snapshots(steps, by_seed, plane, scored.scores.is_sweep)
        return Measured(details=found, left_out=left_out)

    def draw_run(
        self, page: Page, groups: Sequence[Group], spec: Spec, details: Snapshots | None
    ) -> None:
        if details is None or len(details.steps) < 2:
            return
        page.heading("Convergence: how did it get there?")
        reference = display_name(groups[0].results.compared_with or "")
        _add_heat_maps(page, details, groups, spec, reference)
        if details.map:
            _add_paths(page, details.map, spec, reference)

    def summarise(self, results: Evaluation, details: Snapshots | None) -> Json:
        """A sweep has a dissimilarity for each of its settings, and one map for them all."""
        if details is None or (median := details.median(results)) is None:
            return {}
        is_part = details.is_sweep and not results.is_sweep
        plane = details.map._asdict() if details.map and not is_part else None
        median = None if results.is_sweep else median
        return {"convergence": {"steps": details.steps, "dissimilarity": median, "map": plane}}


def _add_paths(page: Page, found: SnapshotMap, spec: Spec, reference: str) -> None:
    distance = "Jensen-Shannon distance" if spec.forecast else "difference in cumulative regret"
    page.figure(
        "paths",
        draw_paths(found, reference, "√nats" if spec.forecast else "reward"),
        f"Multidimensional scaling of the first seeds' snapshots, by their {distance}. "
        "Points that lie close together behave alike, so a seed that learns travels to the "
        f"star. The plane keeps {found.kept:.1%} of the squared distances, and small "
        "distances can look shorter than they are.",
    )


def _add_heat_maps(
    page: Page, found: Snapshots, groups: Sequence[Group], spec: Spec, reference: str
) -> None:
    """One for each setting of a sweep. They share their colours, so that they can be compared."""
    times = np.arange(next(iter(found.by_seed.values())).shape[1])
    weights, remarks = np.ones(len(times)), ""
    if len(times) > spec.horizon:
        remarks += " Right of the dashed line, episodes are longer than any in training."
    if not spec.forecast and 0 < spec.discount < 1:
        # Past float32's range, the stored terms are 0 whatever the network does.
        weights = np.where(spec.discount**times > 1e-30, spec.discount**times, np.nan)
        remarks += " The discount is taken out, so that late timesteps compare with early ones."
    medians = {n: found.median(group.results) for n, group in enumerate(groups, 1)}
    maps = {number: median / weights for number, median in medians.items() if median is not None}
    norm, unit = _norm(np.array([*maps.values()])), "nats" if spec.forecast else "reward"
    for number, values in maps.items():
        part = groups[number - 1].results
        page.figure(
            f"convergence_{number}" if found.is_sweep else "convergence",
            draw_heat_map(found.steps, values, norm, spec.horizon, unit, part.swept_label),
            "The behavioural dissimilarity at each timestep of an episode"
            f"{f' with {part.swept_label}' if part.swept else ''}"
            f"{', as a median over seeds' if len(part.seeds) > 1 else ''}. Training runs upwards, "
            f"on a logarithmic axis, and darker is closer to the {reference} agent.{remarks}",
        )


def _norm(values: np.ndarray) -> Normalize:
    positive = values[np.isfinite(values) & (values > 0)]
    if not positive.size:
        return Normalize()
    lowest = max(np.quantile(positive, 0.02), positive.max() * 1e-6)
    return LogNorm(lowest, positive.max(), clip=True)


def distinct_snapshots(steps: Sequence[int]) -> list[int]:
    """The indices of those after step 0 that get a row. The last always does."""
    kept: list[int] = []
    for index in reversed(range(len(steps))):
        if steps[index] > 0 and (not kept or steps[kept[0]] >= _DISTINCT * steps[index]):
            kept.insert(0, index)
    return kept


def draw_heat_map(
    steps: Sequence[int], values: np.ndarray, norm: Normalize, horizon: int, unit: str, title: str
) -> Figure:
    """A logarithmic axis has no place for step 0, so the untrained network has a strip below."""
    values = np.maximum(values, norm.vmin or 0)
    rows = distinct_snapshots(steps)
    logs = np.log(np.asarray(steps, float)[rows])
    edges = np.exp([logs[0] - 0.35, *(logs[1:] + logs[:-1]) / 2, logs[-1] + 0.12])
    times = np.arange(values.shape[1] + 1) + 0.5

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    trained, untrained = figure.subplots(2, sharex=True, height_ratios=(12, 1))
    mesh = trained.pcolormesh(times, edges, values[rows], cmap="magma", norm=norm, rasterized=True)
    untrained.pcolormesh(times, [0, 1], values[:1], cmap="magma", norm=norm, rasterized=True)
    trained.set(yscale="log", title=plotting.literal(title))
    plotting.label_decades(trained.yaxis, edges[-1] / edges[0])
    plotting.label_steps(trained.yaxis)
    trained.tick_params(bottom=False)
    untrained.set_yticks([0.5], [f"{steps[0]:,}" if steps[0] else "untrained"])
    untrained.set_xlabel("timestep")
    untrained.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    for axes in (trained, untrained) if values.shape[1] > horizon else ():
        axes.axvline(horizon + 0.5, color="0.75", linestyle="--")
    figure.colorbar(mesh, ax=[trained, untrained], label=f"dissimilarity at this timestep ({unit})")
    return figure


def draw_paths(found: SnapshotMap, reference: str, unit: str) -> Figure:
    """The seeds' snapshots in the plane, and a closer look at the last few."""
    paths = np.asarray(found.points)
    views = {"all snapshots": 0}
    if paths.shape[1] >= 2 * _LATE_SNAPSHOTS:
        views[f"the last {_LATE_SNAPSHOTS}"] = -_LATE_SNAPSHOTS
    figure, panels = plotting.panels(len(views), height=3.5)
    for axes, (title, first) in zip(panels, views.items(), strict=True):
        for index, (seed, path) in enumerate(zip(found.seeds, paths, strict=True)):
            colour = f"C{index}"
            axes.plot(*path[first:].T, ".-", color=colour, linewidth=1, label=f"seed {seed}")
            axes.plot(*path[-1], "D", color=colour, markeredgecolor="white", markersize=7)
            if first == 0:
                axes.plot(*path[0], "o", color=colour, markerfacecolor="white", markersize=7)
        axes.plot([], [], "o", color="0.3", markerfacecolor="white", label="untrained")
        axes.plot([], [], "D", color="0.3", label="latest")
        axes.plot(0, 0, "k*", markersize=13, label=f"{reference} agent", zorder=1)
        axes.set(xlabel=f"first coordinate ({unit})", ylabel=f"second coordinate ({unit})")
        axes.set_title(title)
        axes.set_aspect("equal", "datalim")
        axes.locator_params(nbins=6)
    plotting.shared_legend(figure)
    return figure
