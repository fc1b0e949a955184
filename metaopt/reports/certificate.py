"""The certificate of each checkpoint of a run on a finite MDP, as a file and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metaopt._utils.files import to_json, write_atomically
from metaopt.evaluation.results import swept_label
from metaopt.reports import outputs, plotting

_METRICS = {
    "tv": ("total variation", "#0072B2", "^-"),
    "wasserstein": ("Wasserstein", "#D55E00", "v-"),
    "mmd": ("MMD", "#CC79A7", ".-"),
}
_EPSILON, _DELTA = "ε, the worst reward error", "δ, the worst transition error"
_PLANNER = "The dynamic program's policy, which the bounds cover"
_ACTOR = "The trained actor's gap, which they do not cover"
_SHORT_NAMES = {
    _EPSILON: "ε",
    _DELTA: "δ",
    _PLANNER: "the bounds and the dynamic program's gap",
    _ACTOR: "the trained actor's gap",
}


class _Curve(NamedTuple):
    """`values` are each seed's checkpoints in turn."""

    values: list[float | None]
    label: str
    colour: str
    style: str


def write_certificate(data: dict[str, Any], folder: Path) -> None:
    """Write `certificate.json` from `certify_run`, and a plot for each swept value."""
    alike: dict[str, list[Mapping[str, Any]]] = {}
    for row in data["checkpoints"]:
        label = f", {swept_label(row['swept'])}" if "swept" in row else ""
        alike.setdefault(label, []).append(row)
    files: dict[str, bytes | str] = {"certificate.json": to_json(data, indent=1)}
    with plotting.style():
        for number, (label, rows) in enumerate(alike.items(), 1):
            figure = draw_certificate(
                data | {"experiment": data["experiment"] + label, "checkpoints": rows}
            )
            name = "certificate" if number == 1 else f"certificate_{number}"
            files |= plotting.as_files(figure, name)
    for name in files:
        outputs.check_replaceable(folder / name)
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)


def draw_certificate(data: dict[str, Any]) -> Figure:
    """ε, δ, the bounds and the true gaps over training. A panel that is always 0 is left out."""
    rows = data["checkpoints"]
    steps = sorted({row["step"] for row in rows})
    panels = _panels(rows)
    zero = [title for title, curves in panels.items() if not any(any(c.values) for c in curves)]
    shown = {title: curves for title, curves in panels.items() if title not in zero} or panels
    figure, grid = plotting.panels(len(shown), height=3.2, columns=2)
    for axes, (title, curves) in zip(grid, shown.items(), strict=True):
        for curve in curves:
            _draw_curve(axes, steps, curve)
        if title in (_PLANNER, _ACTOR):
            _draw_value_axis(axes, data["trivial_bound"])
        else:
            axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
        _draw_step_axis(axes, steps)
        axes.set_title(title, loc="left")
        if len(curves) > 1:
            axes.legend(fontsize=8)
    seeds = len(rows) // len(steps)
    lines = [data["experiment"], f"With its memory quantised to at most {data['memories']} states"]
    if seeds > 1:
        lines[1] += f": {seeds} seeds and their median"
    if zero and shown is not panels:
        lines.append(f"Always 0: {'; '.join(_SHORT_NAMES[title] for title in zero)}")
    figure.suptitle("\n".join(lines), parse_math=False)
    return figure


def _panels(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[_Curve]]:
    def by_metric(key: str, prefix: str = "") -> list[_Curve]:
        return [
            _Curve([row["bounds"][name][key] for row in rows], prefix + label, *look)
            for name, (label, *look) in _METRICS.items()
        ]

    def gap(key: str, *look: str) -> _Curve:
        return _Curve([row[key] for row in rows], *look)

    return {
        _EPSILON: [by_metric("epsilon")[0]._replace(colour="black", style="o-")],
        _DELTA: by_metric("delta"),
        _PLANNER: [*by_metric("bound", "bound, "), gap("true_gap", "true gap", "#009E73", "s--")],
        _ACTOR: [
            gap("quantised_actor_gap", "quantised memory, worst history (exact)", "#E69F00", "s--"),
            gap("actor_gap", "own memory, worst start (simulated)", "#882255", "o-"),
        ],
    }


def _draw_curve(axes: Axes, steps: Sequence[int], curve: _Curve) -> None:
    by_seed = np.array(curve.values, float).reshape(-1, len(steps))
    if len(by_seed) > 1:
        axes.plot(steps, by_seed.T, color=curve.colour, alpha=0.35, linewidth=0.7)
    median = np.median(by_seed, 0)
    axes.plot(steps, median, curve.style, color=curve.colour, label=curve.label, markersize=4)


# Both axes are logarithmic but for a linear stretch, since step 0 and a gap of 0 occur.
def _draw_value_axis(axes: Axes, trivial: float) -> None:
    axes.axhline(trivial, color="0.35", linestyle=":", label="trivial bound, span(r) / (1 − γ)")
    floor = 10 ** np.floor(np.log10(trivial or 1) - 5)
    axes.set_yscale("symlog", linthresh=floor)
    axes.set(ylim=(-floor / 2, 3 * max(floor, axes.dataLim.ymax, trivial)), ylabel="loss of value")


def _draw_step_axis(axes: Axes, steps: Sequence[int]) -> None:
    first = 10 ** np.floor(np.log10(max([1, *steps[1:2]])))
    axes.set_xscale("symlog", linthresh=first, linscale=0.4)
    axes.set_xticks([0, *(first * 10.0 ** np.arange(12))])
    axes.set_xticks([], minor=True)
    axes.set_xlim(-first / 4, 1.3 * max(first, steps[-1]))
    plotting.label_steps(axes.xaxis)
