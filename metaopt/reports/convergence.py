"""How a network's behaviour approaches the optimal agent's over training."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from metaopt.evaluation.results import CheckpointMap, Convergence, Findings
from metaopt.reports import plotting
from metaopt.reports.page import Page
from metaopt.types import Spec

_LATE_CHECKPOINTS = 5
# Checkpoints whose steps differ by less than this factor would repeat each other's row.
_DISTINCT = 1.25


def add_section(page: Page, results: Findings, spec: Spec, reference: str) -> None:
    found = results.convergence
    if found is None or len(found.steps) < 2:
        return
    page.heading("Convergence: how did it get there?")
    for number, part in enumerate(results.by_swept_value(), 1):
        name = f"convergence_{number}" if results.is_sweep else "convergence"
        _add_heat_map(page, name, part, spec, reference)
    if found.map:
        distance = "Jensen-Shannon distance" if spec.forecast else "difference in cumulative regret"
        page.figure(
            "paths",
            draw_paths(found.map, reference, "√nats" if spec.forecast else "reward"),
            f"Multidimensional scaling of the first seeds' checkpoints, by their {distance}. "
            "Points that lie close together behave alike, so a seed that learns travels to the "
            f"star. The plane keeps {found.map.kept:.1%} of the squared distances, and small "
            "distances can look shorter than they are.",
        )


def _add_heat_map(page: Page, name: str, part: Findings, spec: Spec, reference: str) -> None:
    if (found := part.convergence) is None:
        return
    values = np.asarray(found.dissimilarity, float)
    caption = (
        "The behavioural dissimilarity at each timestep of an episode"
        f"{f' with {part.swept_label}' if part.swept else ''}"
        f"{', as a median over seeds' if len(part.seeds) > 1 else ''}. Training runs upwards, on a "
        f"logarithmic axis, and darker is closer to the {reference} agent."
    )
    if values.shape[1] > spec.horizon:
        caption += " Right of the dashed line, episodes are longer than any in training."
    unit = "nats" if spec.forecast else "reward"
    if not spec.forecast and 0 < spec.discount < 1:
        weights = spec.discount ** np.arange(values.shape[1])
        # Past float32's range, the stored terms are 0 whatever the network does.
        found = found._replace(dissimilarity=values / np.where(weights > 1e-30, weights, np.nan))
        caption += " The discount is taken out, so that late timesteps compare with early ones."
    page.figure(name, draw_heat_map(found, spec.horizon, unit), caption)


def distinct_checkpoints(steps: Sequence[int]) -> list[int]:
    """The indices of those after step 0 that get a row. The last always does."""
    kept: list[int] = []
    for index in reversed(range(len(steps))):
        if steps[index] > 0 and (not kept or steps[kept[0]] >= _DISTINCT * steps[index]):
            kept.insert(0, index)
    return kept


def draw_heat_map(found: Convergence, horizon: int, unit: str) -> Figure:
    """A logarithmic axis has no place for step 0, so the untrained network has a strip below."""
    values, norm = np.asarray(found.dissimilarity, float), Normalize()
    if plotting.has_positive(values):
        positive = values[np.isfinite(values) & (values > 0)]
        lowest = max(np.quantile(positive, 0.02), positive.max() * 1e-6)
        norm = LogNorm(lowest, positive.max(), clip=True)
        values = np.maximum(values, lowest)
    rows = distinct_checkpoints(found.steps)
    logs = np.log(np.asarray(found.steps, float)[rows])
    edges = np.exp([logs[0] - 0.35, *(logs[1:] + logs[:-1]) / 2, logs[-1] + 0.12])
    times = np.arange(values.shape[1] + 1) + 0.5

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    trained, untrained = figure.subplots(2, sharex=True, height_ratios=(12, 1))
    mesh = trained.pcolormesh(times, edges, values[rows], cmap="magma", norm=norm, rasterized=True)
    untrained.pcolormesh(times, [0, 1], values[:1], cmap="magma", norm=norm, rasterized=True)
    trained.set_yscale("log")
    plotting.label_decades(trained.yaxis, edges[-1] / edges[0])
    plotting.label_steps(trained.yaxis)
    trained.tick_params(bottom=False)
    untrained.set_yticks([0.5], [f"{found.steps[0]:,}" if found.steps[0] else "untrained"])
    untrained.set_xlabel("timestep")
    untrained.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    for axes in (trained, untrained) if values.shape[1] > horizon else ():
        axes.axvline(horizon + 0.5, color="0.75", linestyle="--")
    figure.colorbar(mesh, ax=[trained, untrained], label=f"dissimilarity at this timestep ({unit})")
    return figure


def draw_paths(found: CheckpointMap, reference: str, unit: str) -> Figure:
    """The seeds' checkpoints in the plane, and a closer look at the last few."""
    paths = np.asarray(found.points)
    views = {"all checkpoints": 0}
    if paths.shape[1] >= 2 * _LATE_CHECKPOINTS:
        views[f"the last {_LATE_CHECKPOINTS}"] = -_LATE_CHECKPOINTS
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
