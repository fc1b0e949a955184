"""Pictures of what a probe decodes, beside the truth."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from metaopt.analysis.ridge import Probe
from metaopt.reports import plotting

_CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])
_CORNER_COLOURS = np.array([[0.0, 0.35, 0.85], [0.9, 0.2, 0.0], [0.0, 0.7, 0.25]])
_FLAT = 1e-4  # A principal component with less of the variance holds only rounding.


class Decoded(NamedTuple):
    """One seed's probes of one target, by stage. `noun` is what the target is called."""

    seed: int
    probes: Mapping[str, Probe]
    on_simplex: bool
    noun: str = "belief"


def draw_beliefs(found: Decoded) -> tuple[Figure, str]:
    """The picture that suits the belief's size, and a sentence or two on how to read it."""
    true, noun = np.asarray(found.probes["final"].true, float), found.noun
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
        return _draw_against_truth(true, decoded, found), (
            f"The {noun} has one degree of freedom, and a perfect probe lies on the diagonal."
        )
    return _draw_projections(true, decoded, directions[:2], noun), (
        f"The {noun}'s {true.shape[1]} numbers are projected on its first two principal "
        f"components, which hold {variances[:2].sum():.0%} of its variance. A dot has the colour "
        f"of its true {noun} in every panel, so a perfect probe repeats the left one."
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


def _draw_against_truth(true: np.ndarray, decoded: dict[str, np.ndarray], found: Decoded) -> Figure:
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    entry = int(true.var(0).round(6).argmax())
    name = f"entry {entry} of the {found.noun}"
    if found.on_simplex:
        name = f"probability of state {entry}"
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
    true: np.ndarray, decoded: dict[str, np.ndarray], directions: np.ndarray, noun: str
) -> Figure:
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    views = {f"true {noun}\n": true} | decoded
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
