"""What the figures share: their style, their panels and axes, and safe labels."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.rcsetup import cycler

from metaopt._utils.files import MARK

# Okabe and Ito's colours, which stay apart for colour-blind readers, and three more.
COLOURS: tuple[str, ...] = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
COLOURS += ("#000000", "#882255", "#999933", "#332288")
UNTRAINED = "0.55"
# Quantiles of fewer seeds say less than the seeds themselves.
SEEDS_FOR_BANDS = 5
DPI = 130
_LONGEST_LABEL = 44
_LEGEND_ROW_INCHES = 0.2
_MOST_DECADES = 7


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Draw and save within this, whatever the user's own Matplotlib settings."""
    own = {
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "font.size": 9,
        "legend.frameon": False,
        "legend.handlelength": 2.5,
        "pdf.fonttype": 42,
    }
    with matplotlib.style.context(["default", own]), warnings.catch_warnings():
        # A run's name may be in any script.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        yield


def literal(text: str) -> str:
    """A user's text as a label: one short line, with no mathtext, that a legend does not hide."""
    text = "".join(c if c.isprintable() else " " for c in text)
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[1 - _LONGEST_LABEL // 2 :]}"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def panels(count: int, height: float = 3.0, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, columns)
    rows = math.ceil(count / columns)
    size = (7.5, height + 1) if count == 1 else (10, height * rows + 0.4)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def shared_legend(figure: Figure) -> None:
    """One entry for each label in any panel."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        widths, room = [len(label) + 9 for label in entries], 14 * figure.get_figwidth()
        columns = len(widths) if sum(widths) <= room else max(1, int(room // max(widths)))
        more_rows = math.ceil(len(widths) / columns) - 1  # They must not squeeze the panels.
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * more_rows)
        figure.legend(
            list(entries.values()), list(entries), loc="outside lower center", ncols=columns
        )


def label_steps(axis: Axis) -> None:
    axis.set_label_text("environment steps")
    axis.set_major_formatter(ticker.EngFormatter(sep=""))


def scale_errors(axis: Axis, values: Any) -> None:
    """Scale an axis for `values` whose ideal is 0, such as gaps. Call it after drawing them.

    It is logarithmic if they span a factor of 10. A logarithm would hide values of 0 or less, so
    with those, or with values that are 0 but for rounding, it turns linear around 0.
    """
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    if not positive.size or positive.max() < 10 * positive.min():
        return
    set_scale = axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale
    floor = positive.max() / 10**_MOST_DECADES
    if values.min() < floor:
        smallest = max(positive[positive > floor].min(), -values.min())
        set_scale("symlog", linthresh=10 ** math.floor(math.log10(smallest)), linscale=0.7)
        axis.set_minor_locator(ticker.NullLocator())
    else:
        set_scale("log")
        label_decades(axis, positive.max() / positive.min())
    axis.axes.autoscale_view()


def label_decades(axis: Axis, ratio: float) -> None:
    """Tick a logarithmic axis whose ends have this ratio, with at least two labels."""
    axis.set_minor_formatter(ticker.NullFormatter())
    if ratio < 100:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))


def dot_size(points: np.ndarray) -> float:
    """The area for a scatter of [point, 2]: small where it is dense, so that detail shows."""
    spans = np.maximum(np.ptp(points, axis=0), 1e-12) if len(points) else 1
    places = len(np.unique(np.round(200 * points / spans), axis=0))
    return float(np.clip(2500 / max(places, 1), 0.8, 30))


def draw_dots(axes: Axes, points: np.ndarray, size: float, **look: Any) -> PathCollection:
    """Many `points` [point, 2], as a bitmap within a PDF file so that it stays small."""
    x, y = points.T
    return axes.scatter(x, y, s=size, linewidths=0, rasterized=True, **look)


def frame_the_bulk(axes: Axes, points: np.ndarray) -> None:
    """Keep a few far outliers among `points` [point, 2] from squeezing the rest into a corner."""
    points = points[np.isfinite(points).all(1)]
    for values, limits in zip(points.T, ("xlim", "ylim"), strict=True):
        low, high = np.quantile(values, (0.01, 0.99)) if values.size else (0, 0)
        if 0 < 3 * (high - low) < np.ptp(values):
            margin = 0.25 * (high - low)
            axes.set(**{limits: (low - margin, high + margin)})


def fix_layout(figure: Figure) -> None:
    """Fix the layout, and thin out any tick labels that would overlap in it."""
    if not isinstance(engine := figure.get_layout_engine(), ConstrainedLayoutEngine):
        return
    engine.execute(figure)
    figure.set_layout_engine("none")
    for axes in figure.axes:
        for axis in axes.xaxis, axes.yaxis:
            while _labels_overlap(axis):
                ticks, labels = zip(*_visible_ticks(axis)[::2], strict=True)
                axis.set_ticks(ticks, [label.get_text() for label in labels])


def _visible_ticks(axis: Axis) -> list[tuple[float, Any]]:
    low, high = sorted(axis.get_view_interval())
    pairs = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False)
    return [(tick, label) for tick, label in pairs if low <= tick <= high and label.get_text()]


def _labels_overlap(axis: Axis) -> bool:
    boxes = [label.get_window_extent().padded(3, 0) for _, label in _visible_ticks(axis)]
    return any(first.overlaps(second) for first, second in itertools.pairwise(boxes))


def as_file(figure: Figure, suffix: str) -> bytes:
    """A `png` or `pdf` file that holds no date, so that equal figures have equal bytes."""
    fix_layout(figure)
    content = io.BytesIO()
    metadata = {"Author": MARK} | ({"CreationDate": None} if suffix == "pdf" else {})
    figure.savefig(content, format=suffix, dpi=DPI, metadata=metadata)
    return content.getvalue()


def as_files(figure: Figure, name: str) -> dict[str, bytes]:
    return {f"{name}.{suffix}": as_file(figure, suffix) for suffix in ("png", "pdf")}


def has_positive(values: Any) -> bool:
    """Whether a logarithmic axis would show anything."""
    values = np.asarray(values, float)
    return bool((np.isfinite(values) & (values > 0)).any())
