"""From a file or a DataFrame to one tidy row for each trial. Nothing here needs JAX."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import coding, columns, episodes, rewards, table
from metaopt.trials.reader.layout import Layout
from metaopt.trials.reader.remarks import Remarks, counted, some


def read(
    source: Any, layout: Layout, priors: Sequence[Any], binary: bool, remarks: Remarks
) -> pd.DataFrame:
    """The columns of `episodes.arrange`, with `row`, `choice`, `arm`, `reward` and `status`.

    Args:
        priors: Those of the task's arms.
        binary: Whether the task's rewards are wins and losses.
    """
    given = columns.requested(layout.columns)
    if layout.forced:  # The user has said which trials were forced, so no column is suspected.
        given = given | {"free": given.get("free", [])}
    if isinstance(source, pd.DataFrame):
        return _tidy(table.from_frame(source, given, remarks), layout, priors, binary, remarks)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"trials must be a path or a pandas DataFrame, got {source!r:.100}.")
    path = table.checked_path(source)
    try:
        cells = table.from_file(path, given, layout.encoding, remarks)
        return _tidy(cells, layout, priors, binary, remarks)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _tidy(
    cells: table.Table, layout: Layout, priors: Sequence[Any], binary: bool, remarks: Remarks
) -> pd.DataFrame:
    cells = dataclasses.replace(cells, notation=cells.notation._replace(decimal=layout.decimal))
    trials = episodes.arrange(cells, remarks)
    source = trials.pop("source").to_numpy()
    recorded = source >= 0

    def by_trial(values: Any, if_absent: Any) -> np.ndarray:
        return np.where(recorded, np.asarray(values)[source], if_absent)

    by_row = trials[recorded].iloc[np.argsort(source[recorded])]
    keys, subjects = by_row["key"].to_numpy(), by_row["subject"].to_numpy()
    labels = coding.choices(cells, layout, len(priors), remarks)
    arms = coding.arms(labels, keys, priors, layout.arms, remarks)
    trials["row"] = pd.arrays.IntegerArray(by_trial(labels.index, 0), ~recorded)
    trials["choice"] = by_trial(cells["choice"], "")
    trials["arm"] = by_trial(arms, coding.NO_ARM)
    paid = rewards.read(cells, arms != coding.NO_ARM, subjects, layout, binary, remarks)
    trials["reward"] = by_trial(paid, np.nan)
    forced = by_trial(coding.forced(cells, labels, remarks), False)
    forced |= trials["step"].to_numpy() < layout.forced
    status = np.select([trials["arm"] == coding.NO_ARM, forced], [2, 1], 0)
    trials["status"] = pd.Categorical.from_codes(status, ["scored", "forced", "missed"])
    _describe(trials, remarks)
    return trials


def _describe(trials: pd.DataFrame, remarks: Remarks) -> None:
    tally = trials["status"].value_counts()
    if not tally["scored"]:
        raise UsageError("Every trial is forced or missed, so there is nothing to score.")
    subjects, count = trials["subject"].nunique(), trials["key"].iloc[-1] + 1
    remarks.reading["trials"] = (
        f"{tally['scored']:,} scored, {tally['forced']:,} forced and {tally['missed']:,} missed, "
        f"in {counted(count, 'episode')} of {counted(subjects, 'subject')}"
    )
    if not tally["forced"]:
        remarks.reading["forced"] = "none; --forced=N marks the first N trials of each episode"
    if count == len(trials) > 1:
        remarks.doubt(
            "single_trials",
            f"Every episode has one trial, with {remarks.reading['columns']}. Name other columns "
            "with --column=subject=NAME or --column=episode=NAME, or rule one out with no NAME.",
        )
    missed = trials["status"] == "missed"
    unpaid = trials["reward"].isna() & ~missed
    for where, what in (missed, "with no choice, not scored"), (unpaid, "with no reward"):
        if total := int(where.sum()):
            named = some((_place(row) for _, row in trials[where].iterrows()), 5, total)
            remarks.warnings.append(
                f"{counted(total, 'trial')} {what}: {named}. Such a trial uses up its turn and "
                "shows nothing."
            )


def _place(trial: pd.Series) -> str:
    row = "no row" if pd.isna(trial["row"]) else f"row {trial['row']}"
    return f"{episodes.describe(trial)} ({row})"
