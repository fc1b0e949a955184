"""Sort rows into subjects and episodes, and find each trial's place in its episode."""

import numpy as np
import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import cells
from metaopt.trials.reader.remarks import Remarks, counted, quoted
from metaopt.trials.reader.table import TOTAL, Table

UNNAMED_SUBJECT = "all"


def arrange_trials(table: Table) -> pd.DataFrame:
    """One row for each trial, in order within episodes, with those that the numbering skips.

    Its columns are `subject` and `episode` (names), `key` (the episode's number in the whole
    table), `trial` (as recorded), `step` (from 0), and `source` (the place in the table, or −1).
    """
    size = len(table["choice"])
    subjects = _names(table, "subject") if "subject" in table.roles else UNNAMED_SUBJECT
    rows = pd.DataFrame({"source": np.arange(size)}).assign(subject=subjects)
    rows["subject_key"] = pd.factorize(rows["subject"])[0]
    if "trial" in table.roles:
        rows["trial"] = _trial_numbers(table)
    if "episode" in table.roles:
        rows["episode"] = _names(table, "episode")
    else:
        rows["episode"] = _unmarked_episodes(rows, table)
    rows["key"] = rows.groupby(["subject_key", "episode"], sort=False).ngroup()
    if "trial" not in table.roles:
        rows["trial"] = rows.groupby("key").cumcount() + 1
        table.remarks.reading["order"] = "that of the rows, as there is no trial column"
    rows = rows.sort_values(["subject_key", "key", "trial"], kind="stable", ignore_index=True)
    _refuse_repeats(rows, table)
    absent = _absent_before(rows, table.remarks)
    _check_odd_names(rows, absent, table)
    rows = _with_absent_trials(rows, absent)
    rows["key"] = pd.factorize(rows["key"])[0]
    rows["step"] = rows.groupby("key").cumcount()
    return rows.drop(columns="subject_key")


def _names(table: Table, role: str) -> np.ndarray:
    for column in table.roles[role]:
        rule = f"Every trial needs its {role}. If cells are merged, fill them down."
        cells.refuse_first(column, column == "", rule)
    first, *others = table.roles[role]
    return (first.str.cat(others, sep=" / ") if others else first).to_numpy(object)


def _trial_numbers(table: Table) -> np.ndarray:
    column = table["trial"]
    rule = "A trial needs a whole number. To go by the order of the rows, give --column=trial=."
    values = table.numbers(column, rule)
    cells.refuse_first(column, (values != np.round(values)) | (np.abs(values) > 2**53), rule)
    return values.astype(np.int64)


def _unmarked_episodes(rows: pd.DataFrame, table: Table) -> np.ndarray | str:
    """One for each subject, unless the trials' numbers start again and again."""
    if "trial" in rows and rows.duplicated(["subject_key", "trial"]).any():
        starts = rows["trial"] == rows["trial"].min()
        number = starts.groupby(rows["subject_key"]).cumsum()
        trials = rows.groupby([rows["subject_key"], number])["trial"]
        if number.min() > 0 and trials.size().min() > 1 and not (trials.diff() <= 0).any():
            first = f"{table['trial'].name!r} is {rows['trial'].min()}"
            table.remarks.note(
                "episodes", f"there is no episode column, so one begins wherever {first}"
            )
            return number.astype(str).to_numpy(object)
    return "1"


def _refuse_repeats(rows: pd.DataFrame, table: Table) -> None:
    repeats = (rows["key"].diff() == 0) & (rows["trial"].diff() == 0)
    if repeats.any():
        place = repeats.argmax()
        first, second = table["choice"].index[rows["source"][place - 1 : place + 1]]
        unused = f" Unused columns: {quoted(table.unused, 12)}." if table.unused else ""
        raise UsageError(
            f"Rows {first} and {second} are both {describe_trial(rows.iloc[place])}. Remove the "
            "repeat, or name what tells them apart with --column=subject=NAME or "
            f"--column=episode=NAME, which may be given several times.{unused}"
        )


def describe_trial(row: pd.Series) -> str:
    return f"trial {row['trial']} of episode {row['episode']!r} of subject {row['subject']!r}"


def _absent_before(rows: pd.DataFrame, remarks: Remarks) -> np.ndarray:
    """How many trials of its episode the numbering skips just before each row."""
    scope = None
    if rows["trial"].is_unique:
        scope = ["trial"]
    elif not rows.duplicated(["subject_key", "trial"]).any() and (
        rows["key"].nunique() > rows["subject_key"].nunique()
    ):
        scope = ["subject_key", "trial"]
    if scope:  # The numbers run on across episodes, which may be interleaved.
        ordered = rows.sort_values(scope)
        skips = (ordered["trial"].diff() - 1).where(ordered["key"].diff() == 0, 0).sort_index()
    else:
        previous = rows.groupby("key")["trial"].shift(fill_value=rows["trial"].min() - 1)
        skips = rows["trial"] - previous - 1
    if skips.sum() > len(rows) / 2:
        if rows.groupby("key")["trial"].diff().nunique() > 1:  # Not 10, 20, 30.
            remarks.refuse_unless_accepted(
                "skips",
                f"The trials' numbers skip {counted(int(skips.sum()), 'value')}, which is too many "
                "to take for missed trials. If they were missed, give each a row.",
            )
        remarks.reading["order"] = "that of the trials' numbers, whose gaps are no missed trials"
        return np.zeros(len(rows), int)
    return skips.to_numpy(int)


def _check_odd_names(rows: pd.DataFrame, absent: np.ndarray, table: Table) -> None:
    """A name such as NA, Total, or Ann beside ann, must show that its episodes are its own."""
    by_episode = rows.assign(absent=absent).groupby("key")
    is_alone = (sizes := by_episode["trial"].transform("size")) == 1
    is_broken = by_episode["absent"].transform("any") | (is_alone & (sizes.max() > 1))
    is_late = by_episode["trial"].transform("min") > rows["trial"].min()
    is_late |= "trial" not in table.roles  # Nothing then shows where an episode begins.
    is_unproven, is_stray = is_broken | is_late, is_alone & is_broken & is_late

    def check(column: pd.Series, odd: pd.Series, is_suspect: pd.Series, suspicion: str) -> None:
        suspects = column.iloc[rows["source"][is_suspect]] if len(odd) else column[:0]
        if len(found := suspects[suspects.isin(odd)]):
            table.remarks.refuse_unless_accepted(
                "names",
                f"In row {found.index[0]}, the column {column.name!r} holds {found.iloc[0]!r}, "
                f"which {suspicion}. Mend or remove such rows.",
            )

    for role in "subject", "episode":
        for column in table.roles.get(role, ()):
            names = pd.Series(column.unique(), dtype=object)
            meanings = names.map(cells.label)
            is_void = meanings.isin(cells.MISSING) | meanings.str.fullmatch("#.*[!?]")
            is_twin, is_total = meanings.duplicated(keep=False), names.str.fullmatch(TOTAL)
            twins = f"may be spelt in two ways: {quoted(names[is_twin])}"
            void = f"may mark a missing {role}"
            check(column, names[is_void], is_unproven | (role == "episode"), void)
            check(column, names[is_twin], is_unproven, twins)
            check(column, names[is_total], is_stray, "may mark a total")


def _with_absent_trials(rows: pd.DataFrame, absent: np.ndarray) -> pd.DataFrame:
    rows = rows.loc[rows.index.repeat(absent + 1)]
    back = rows.groupby(level=0).cumcount(ascending=False).to_numpy()
    rows = rows.assign(trial=rows["trial"] - back, source=np.where(back > 0, -1, rows["source"]))
    return rows.reset_index(drop=True)
