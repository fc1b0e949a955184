"""From a table as people save it to one tidy row for each trial. Nothing here needs JAX.

`table` reads the cells as text: `delimited` splits a file, and `columns` finds each role's column.
`episodes` puts the rows in order, and `choices` and `rewards` read them with the parsers in
`cells`. Each step says in `remarks` how it read the data.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt._utils.files import user_file
from metaopt.trials.reader import choices, episodes, rewards
from metaopt.trials.reader.choices import NO_ARM
from metaopt.trials.reader.remarks import Remarks, abridged, counted
from metaopt.trials.reader.table import Layout, Table, from_file, from_frame


def read_trials(
    source: Any, layout: Layout, priors: Sequence[Any], binary: bool, remarks: Remarks
) -> pd.DataFrame:
    """The columns of `episodes.arrange_trials`, with `row`, `choice`, `arm`, `reward`, `status`.

    Args:
        source: A path or a DataFrame.
        priors: Those of the task's arms.
        binary: Whether the task's rewards are wins and losses.
    """
    if isinstance(source, pd.DataFrame):
        return _trials_of(from_frame(source, layout, remarks), priors, binary)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"trials must be a path or a pandas DataFrame, got {source!r:.100}.")
    with user_file("file of trials", source) as path:
        return _trials_of(from_file(path, layout, remarks), priors, binary)


def _trials_of(table: Table, priors: Sequence[Any], binary: bool) -> pd.DataFrame:
    trials = episodes.arrange_trials(table)
    source = trials.pop("source").to_numpy()
    recorded = source >= 0

    def by_trial(values: Any, if_absent: Any) -> np.ndarray:
        return np.where(recorded, np.asarray(values)[source], if_absent)

    by_row = trials[recorded].iloc[np.argsort(source[recorded])]
    labels = choices.read_labels(table, len(priors))
    arms = choices.read_arms(table, labels, by_row["key"].to_numpy(), priors)
    paid = rewards.read_rewards(table, arms != NO_ARM, by_row["subject"].to_numpy(), binary)
    trials["row"] = pd.arrays.IntegerArray(by_trial(labels.index, 0), ~recorded)
    trials["choice"] = by_trial(table["choice"], "")
    trials["arm"] = by_trial(arms, NO_ARM)
    trials["reward"] = by_trial(paid, np.nan)
    forced = by_trial(choices.read_forced(table, labels), False)
    forced |= trials["step"].to_numpy() < table.layout.forced
    status = np.select([trials["arm"] == NO_ARM, forced], [2, 1], 0)
    trials["status"] = pd.Categorical.from_codes(status, ["scored", "forced", "missed"])
    _remark_on_trials(trials, table.remarks)
    return trials


def _remark_on_trials(trials: pd.DataFrame, remarks: Remarks) -> None:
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
        remarks.refuse_unless_accepted(
            "single_trials",
            f"Every episode has one trial, with {remarks.reading['columns']}. Name other columns "
            "with --column=subject=NAME or --column=episode=NAME, or rule one out with no NAME.",
        )
    missed = trials["status"] == "missed"
    unpaid = trials["reward"].isna() & ~missed
    for where, what in (missed, "with no choice, not scored"), (unpaid, "with no reward"):
        if total := int(where.sum()):
            named = abridged((_place(row) for _, row in trials[where].iterrows()), 5, total)
            remarks.warnings.append(
                f"{counted(total, 'trial')} {what}: {named}. Such a trial uses up its turn and "
                "shows nothing."
            )


def _place(trial: pd.Series) -> str:
    row = "no row" if pd.isna(trial["row"]) else f"row {trial['row']}"
    return f"{episodes.describe_trial(trial)} ({row})"
