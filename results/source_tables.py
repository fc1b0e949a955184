"""The tables of docs/sources.md."""

from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.tables import markdown
from metaopt.reports.groups import Group
from results.records import groups

_STUDY = "sources"


def _number(value: float) -> str:
    return np.format_float_positional(float(f"{value:.2g}"), trim="-")


def _median_and_range(values: Iterable[float]) -> str:
    values = list(values)
    return f"**{_number(np.median(values))}** ({_number(min(values))} to {_number(max(values))})"


def _untrained_gap(group: Group) -> float:
    return float(np.median([row["gap"] for row in group.rows if row["step"] == 0]))


def gaps() -> str:
    references = ("counting", "window")
    rows = [
        [
            f"`{group.task}`",
            f"{group.experiment.steps / 1e6:g} million",
            _median_and_range(group.values),
            _number(_untrained_gap(group)),
            f"{_number(100 * np.median(group.values) / _untrained_gap(group))}%",
            *(_number(group.results.references[name].value) for name in references),
        ]
        for group in groups(_STUDY)
    ]
    header = ["Task", "Steps", "Trained", "Untrained", "Ratio", "`counting`", "`window`"]
    return markdown(header, rows)


def probes() -> str:
    rows = [
        [
            f"`{group.task}`",
            *(_median_and_range(group.numbers(f"probe.{stage}")) for stage in ("final", "init")),
            f"{np.median(group.numbers('probe.shuffled')):.2f}",
        ]
        for group in groups(_STUDY)
    ]
    return markdown(["Task", "Trained", "Untrained", "Shuffled"], rows)


TABLES: dict[str, Callable[[], str]] = {"source_gaps": gaps, "source_probes": probes}
