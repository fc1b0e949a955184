"""Read what each trial paid, in the task's units."""

import numpy as np
import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import cells
from metaopt.trials.reader.remarks import Remarks, abridged, counted
from metaopt.trials.reader.table import Table

_SHARE_OF_LOSSES = 0.1  # Fewer empty amounts than this are lapses, and not every loss.


def read_rewards(
    table: Table, chosen: np.ndarray, subjects: np.ndarray, binary: bool
) -> np.ndarray:
    """For each row, with NaN where no reward or no choice was recorded."""
    layout, remarks = table.layout, table.remarks
    column = table["reward"].where(chosen, "")
    rule = "A reward must be a finite number or empty. With thousands separators, give --decimal."
    values = table.numbers(column, rule, cells.OUTCOMES if binary else None)
    is_empty = np.isnan(values) & chosen
    if layout.empty_reward is not None:
        values = np.where(is_empty, layout.empty_reward, values)
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if not levels.size:
        raise UsageError(f"The column {column.name!r} holds no reward.")
    if layout.empty_reward is None and is_empty.any():
        after_choices = pd.Series(values, column.index)[chosen]
        _check_empty_cells(after_choices, subjects[chosen], binary, remarks)
    if not binary:
        if layout.win is not None:
            raise UsageError("win is for a Bernoulli task, and this one's rewards are Gaussian.")
        cells.refuse_first(column, np.abs(values) > 1e15, "Rewards must lie within ±1e15.")
        remarks.reading["rewards"] = f"as they stand, from {levels[0]:g} to {levels[-1]:g}"
        return values
    if len(levels) > 2:
        rule = (
            f"A Bernoulli task pays two values, but the rewards take {len(levels):,}: "
            f"{_listed(levels)}. For amounts, use a Gaussian task."
        )
        cells.refuse_first(column, values == levels[counts.argmin()], rule)
    is_win = _wins(levels, layout.win)
    said = (f"{x:g} is a {'win' if win else 'loss'}" for x, win in zip(levels, is_win, strict=True))
    remarks.reading["rewards"] = " and ".join(said)
    if not set(levels) <= {0, 1}:
        remarks.note("rewards", "gaps count a win as 1 and a loss as 0")
    return np.where(np.isnan(values), np.nan, np.isin(values, levels[is_win]))


def _check_empty_cells(
    values: pd.Series, subjects: np.ndarray, binary: bool, remarks: Remarks
) -> None:
    """Where no loss, or no win, is ever written down, the empty cells may stand for them."""
    for own in values, *(own for _, own in values.groupby(subjects) if own.isna().sum() > 2):
        if binary:
            is_one_sided = own.nunique() < 2
        else:
            is_one_sided = not (own <= 0).any() and own.isna().mean() >= _SHARE_OF_LOSSES
        if is_one_sided:
            remarks.refuse_unless_accepted(
                "unseen_rewards",
                f"The reward is empty after {counted(own.isna().sum(), 'choice')}, first in row "
                f"{own.isna().idxmax()}, and the others are only "
                f"{_listed(np.unique(own.dropna())) or 'empty'}. If an empty cell is a loss, give "
                "its value, as in --empty_reward=0.",
            )


def _wins(levels: np.ndarray, win: float | None) -> np.ndarray:
    if win is not None:
        if len(levels) == 2 and win not in levels:
            raise UsageError(f"win is {win:g}, but the rewards are {_listed(levels)}.")
        return levels == win
    if levels[0] > 0 and list(levels) != [1]:
        raise UsageError(
            f"The rewards are {_listed(levels)}, which may be codes or amounts. Say which is the "
            f"win, as in --win={levels[0]:g}."
        )
    return levels > (levels[0] if len(levels) == 2 else 0)


def _listed(levels: np.ndarray) -> str:
    return abridged((f"{level:g}" for level in levels), total=len(levels))
