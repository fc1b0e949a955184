"""Figure 7 and Table 2 of the supplement of Mikulik et al. (2020), from our runs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metaopt.analysis import statistics
from metaopt.evaluation.results import COMPARISONS, STAGES, spread_of
from metaopt.reports import comparisons, plotting
from metaopt.reports.groups import Group, distinct_names
from metaopt.reports.page import Page
from metaopt.reports.seed_tables import SeedColumns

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
DISSIMILARITIES = [name for name in COMPARISONS if name != "explained_variance"]
_STAGE_LABELS = ("untrained", "trained")


def _values(group: Group, stage: str, name: str) -> np.ndarray:
    return np.array([entry.comparisons[stage][name] for entry in group.seeds if entry.comparisons])


def add_table(page: Page, groups: Sequence[Group], names: Sequence[str], folded: str = "") -> None:
    """Some of `COMPARISONS` over seeds, before and after training."""
    columns, rows = SeedColumns(groups), []
    for label, group in zip(distinct_names(groups), groups, strict=True):
        for name in names:
            before, after = (_values(group, stage, name) for stage in STAGES)
            count, seeds = int(np.sum(~np.isnan(before + after))), len(group.seeds)
            counted = columns.count(str(count) if count == seeds else f"{count} of {seeds}")
            cells = [*columns.cells(before), *columns.cells(after), counted]
            rows.append([label if len(groups) > 1 else "", COMPARISONS[name], *cells])
    header = [name for stage in _STAGE_LABELS for name in columns.header(stage)]
    page.table(["run", "measure", *header, "seeds"], rows, folded)


def add_explained_variance(page: Page, groups: Sequence[Group]) -> None:
    text = (
        "The explained variance is the share of the variance of the network's state that lies in "
        "its first principal components, as many as the optimal agent's state needs. An untrained "
        "network's is often high too, so it is no evidence of learning."
    )
    if any(len(group.seeds) > 1 for group in groups):
        text += " The table has medians over seeds."
    rows = []
    for label, group in zip(distinct_names(groups), groups, strict=True):
        ours = [spread_of(group.seeds, stage, "explained_variance").median for stage in STAGES]
        paper = PAPER_EXPLAINED_VARIANCE.get(group.task, ()) if not group.experiment.env else ()
        shares = [None if np.isnan(x) else f"{x:.2f}" for x in (*ours, *paper)]
        rows.append([label, *shares, *([] if paper else ["", ""])])
    if any(row[-1] for row in rows):
        text += " The paper is Mikulik et al., Table 2, with LSTMs of width 32, or 256 on bandits."
    page.paragraph(text)
    page.table(["run", *_STAGE_LABELS, "paper: untrained", "paper: trained"], rows)


def add_figure(page: Page, groups: Sequence[Group]) -> None:
    values = {
        name: np.concatenate([_values(g, stage, name) for g in groups for stage in STAGES])
        for name in DISSIMILARITIES
    }
    if not (names := [name for name in values if plotting.has_positive(values[name])]):
        return
    figure = Figure(figsize=(10, 1.7 + 0.38 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    units = " or ".join(sorted({group.measure.unit for group in groups}))
    looks = list(zip(STAGES, _STAGE_LABELS, (plotting.UNTRAINED, "C0"), (-0.18, 0.18), strict=True))
    for axes, name in zip(panels, names, strict=True):
        for row, group in enumerate(groups):
            for stage, label, colour, shift in looks:
                _draw_seeds(axes, row + shift, _values(group, stage, name), colour, label)
        comparisons.label_rows(axes, distinct_names(groups))
        plotting.scale_errors(axes.xaxis, values[name])
        axes.set_title(COMPARISONS[name].replace(" ", "\n", 1))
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


def _draw_seeds(axes: Axes, row: float, values: np.ndarray, colour: str, label: str) -> None:
    spread = statistics.spread(values)
    if spread.count >= plotting.SEEDS_FOR_BANDS:
        axes.plot([spread.low, spread.high], [row] * 2, color=colour)
    elif spread.count > 1:
        axes.plot(values, [row] * len(values), "|", color=colour, markersize=7)
    axes.plot(spread.median, row, "o", color=colour, markersize=5, label=label)
