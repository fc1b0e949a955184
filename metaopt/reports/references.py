"""The reference agents in a figure: a coloured line for each, with its name beside it."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes

from metaopt.analysis.measures import Measure
from metaopt.reports import plotting

# Dark enough for text, and apart from the first colours of the runs' own curves.
_COLOURS = ("#882255", "#117733", "#997700", "#332288", "#AA4499", "#2A8C84", "#A03A12")
_UNINFORMED = ("random", "prior")
_NAMES = {"gittins": "Gittins", "thompson": "Thompson", "ucb": "UCB", "qmdp": "QMDP"}
_LINE_POINTS = 12


def display_name(name: str) -> str:
    return _NAMES.get(name, name.replace("_", " "))


def colours(names: Iterable[str]) -> dict[str, str]:
    informed = sorted(set(names) - set(_UNINFORMED))
    coloured = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(informed)}
    return coloured | dict.fromkeys(_UNINFORMED, "0.35")


def finish_score_axis(
    axes: Axes, measure: Measure, shown: Iterable[float], scores: Mapping[str, float]
) -> None:
    """Scale and label the y axis for the values `shown`, and add the reference agents' `scores`.

    Call this last, since the names' places depend on the limits of that axis.
    """
    axes.set_ylabel(measure.label)
    if measure.name == "gap":
        plotting.scale_errors(axes.yaxis, [*shown, *scores.values()])
    if not scores:
        return
    names, colour_of = sorted(scores, key=scores.__getitem__), colours(scores)
    for name in names:
        axes.axhline(scores[name], color=colour_of[name], linestyle="--", linewidth=0.9, zorder=1)
    axes.autoscale_view()
    scaled = axes.yaxis.get_transform().transform
    low, high = scaled(np.array(axes.get_ylim()))
    heights = (scaled(np.array([scores[name] for name in names])) - low) / (high - low)
    points = 72 * axes.get_position().height * axes.figure.get_figheight()  # type: ignore[union-attr]
    for name, height in zip(names, _spread(heights, _LINE_POINTS / points), strict=True):
        axes.annotate(
            display_name(name),
            (1, scores[name]),
            (1.03, height),
            xycoords=("axes fraction", "data"),
            textcoords="axes fraction",
            color=colour_of[name],
            fontsize=8,
            verticalalignment="center",
            parse_math=False,
            arrowprops={
                "arrowstyle": "-",
                "color": colour_of[name],
                "linewidth": 0.6,
                "relpos": (0, 0.5),
                "shrinkA": 0,
                "shrinkB": 0,
            },
        )


def _spread(heights: np.ndarray, spacing: float) -> np.ndarray:
    """Move rising heights at least `spacing` apart, and keep them within the panel."""
    stacked = spacing * np.arange(len(heights))
    pushed_up = np.maximum.accumulate(heights - stacked)
    pushed_down = np.minimum.accumulate((heights - stacked)[::-1])[::-1]
    return np.clip((pushed_up + pushed_down) / 2, 0, 1 - stacked[-1]) + stacked
