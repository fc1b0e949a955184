"""Metric rows: summed between milestones, then written as JSON Lines and for TensorBoard."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._utils.files import to_json, write_atomically
from metaopt.runs import tensorboard

FILE = "metrics.jsonl"
Row = dict[str, Any]
INDEX = ("seed", "step", "update")
MONITORED = ("gap", "discounted_return")  # Measured at a row's own step, on held-out episodes.
_SHORT_INTERVAL = 0.25  # As a share of the interval before it.


class Sums:
    """Each seed's totals since the last row.

    Updates are added one by one, so that the bits do not depend on where chunks ended.
    """

    def __init__(self, totals: dict[str, Any] | None = None) -> None:
        self._totals = {name: np.array(x, np.float64) for name, x in (totals or {}).items()}

    def add(self, updates: dict[str, np.ndarray]) -> None:
        for name, values in updates.items():
            before = self._totals.get(name, np.zeros(values[:, 0].shape))
            running = np.concatenate([before[:, None], values], axis=1, dtype=np.float64)
            self._totals[name] = running.cumsum(axis=1)[:, -1]

    def values(self, index: int) -> Row:
        """One seed's tallies and averages. An average of nothing is left out."""
        totals = {name: x[index].tolist() for name, x in sorted(self._totals.items())}
        return {
            name: total / weight[0] if weight else total
            for name, (total, *weight) in totals.items()
            if weight != [0]
        }

    def as_lists(self) -> dict[str, Any]:
        return {name: x.tolist() for name, x in self._totals.items()}


def read_rows(path: Path) -> list[Row]:
    """The whole rows of a file that may be being written, or was cut off by a crash."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and row.keys() >= set(INDEX):
            rows.append(row)
    return rows


def place(row: Row) -> tuple[int, int]:
    """What orders rows, and tells them apart."""
    return row["update"], row["seed"]


def missing(rows: list[Row], wanted: list[Row]) -> list[Row]:
    present = set(map(place, rows))
    return [row for row in wanted if place(row) not in present]


def has_holes(rows: list[Row], seeds: list[int], steps: list[int]) -> bool:
    """Whether a seed lacks a row at one of `steps`, other than by having turned NaN."""
    present = {(row["seed"], row["step"]) for row in rows}
    ended = {row["seed"] for row in rows if row.get("nan")}
    return any((seed, step) not in present for seed in set(seeds) - ended for step in steps)


def rewrite(run: Path, rows: list[Row]) -> None:
    """Make these the only rows of a run folder."""
    write_atomically(run / FILE, _lines(rows))
    tensorboard.rewrite(run, rows)


def append(run: Path, rows: list[Row]) -> None:
    """A crash may lose these, which is harmless: checkpoints hold every row up to them."""
    try:
        with (run / FILE).open("a", encoding="utf-8") as file:
            file.write(_lines(rows))
        tensorboard.append(run, rows)
    except OSError as error:
        raise OSError(
            f"Could not write metrics in {run}: {error.strerror}. The checkpoints are intact."
        ) from error


def pooled(rows: Iterable[Row], name: str) -> list[Row]:
    """The rows of a curve: `seed`, `step` and the metric `name`, where it was logged.

    A snapshot just after an evenly spaced row makes a row of very few episodes, which would show
    as a spike. Such a row is pooled with the one before: returns by their episodes, counts by
    adding them, and other metrics by their steps. Monitored values are left as they are.
    """
    curves: dict[int, list[Row]] = {}
    reached: dict[int, int] = {}
    for row in rows:
        seed, step = row["seed"], row["step"]
        span, reached[seed] = step - reached.get(seed, 0), step
        if row.get(name) is None:
            continue
        weight = row.get("episodes", span) if name == "return" else span
        point = {"seed": seed, "step": step, "value": row[name], "weight": weight, "span": span}
        curve = curves.setdefault(seed, [])
        if curve and name not in MONITORED and span < _SHORT_INTERVAL * curve[-1]["span"]:
            point = _joined(curve.pop(), point, add=name in ("episodes", "diverged"))
        curve.append(point)
    return [
        {"seed": point["seed"], "step": point["step"], name: point["value"]}
        for curve in curves.values()
        for point in curve
    ]


def _joined(earlier: Row, later: Row, add: bool) -> Row:
    weight = earlier["weight"] + later["weight"]
    shares = [1 if add else point["weight"] / (weight or 1) for point in (earlier, later)]
    value = shares[0] * earlier["value"] + shares[1] * later["value"]
    return later | {"value": value, "weight": weight, "span": earlier["span"]}


def _lines(rows: Iterable[Row]) -> str:
    return "".join(to_json(row) + "\n" for row in rows)
