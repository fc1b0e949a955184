"""Read which arm each trial pulled, and whether the choice was forced."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import cells
from metaopt.trials.reader.remarks import Remarks, abridged, counted, quoted
from metaopt.trials.reader.table import Table

NO_ARM = -1
_NO_CHOICE = cells.MISSING | {"miss", "missed", "missing", "timeout", "no response", "no_response"}
_FORCING = cells.TRUTH | {"forced": 1, "instructed": 1, "free": 0}


def read_labels(table: Table, count: int) -> pd.Series:
    """Each row's choice among `count` arms in one spelling, or "" if none was made."""
    layout, remarks = table.layout, table.remarks
    labels = cells.map_distinct(table["choice"], cells.label)
    is_missed = labels.isin(_NO_CHOICE | set(_labels(layout.missed)))
    # A code such as 0 or 99 shows itself by never having a reward.
    unpaid = cells.map_distinct(table["reward"], cells.folded).isin(cells.MISSING)
    never_paid = unpaid.groupby(labels).transform("all") & ~is_missed
    if layout.arms is not None:
        never_paid &= ~labels.isin(_labels(layout.arms))
    paid, codes = labels[~is_missed & ~never_paid].nunique(), quoted(labels[never_paid].unique())
    if codes and (paid == count or (paid and layout.arms is not None)):
        remarks.note("missed", f"the choice {codes}, which is no arm and never has a reward")
        is_missed |= never_paid
    elif codes and paid and layout.empty_reward is None:
        remarks.refuse_unless_accepted(
            "unseen_rewards",
            f"The choice {codes} never has a reward, as in row {never_paid.idxmax()}. Give "
            "--missed=CODE if it marks a missed trial, or --empty_reward=0 if it paid nothing.",
        )
    if is_missed.all():
        raise UsageError(f"The column {labels.name!r} holds no choice.")
    return labels.where(~is_missed, "")


def _labels(names: Sequence[Any]) -> list[str]:
    return [cells.label(str(name).strip()) for name in names]


def read_arms(
    table: Table, labels: pd.Series, episodes: np.ndarray, priors: Sequence[Any]
) -> np.ndarray:
    """The task's arm for each row's label, or `NO_ARM`."""
    given, remarks = table.layout.arms, table.remarks
    seen = sorted(set(labels.unique()) - {""}, key=_natural_order)
    alike = len(set(priors)) == 1
    if given is not None:
        names, how = _given_names(labels, given, len(priors)), "as given"
    elif len(seen) > len(priors):
        return _arms_by_episode(labels, episodes, len(priors), alike, remarks)
    else:
        names, how = _usual_names(seen, len(priors), alike)
    pairs = [f"{name[:40]!r} is arm {arm}" for arm, name in enumerate(names)]
    remarks.reading["arms"] = f"{how}: {abridged(pairs, 12)}"
    if len(seen) < len(priors):
        remarks.warnings.append(
            f"The task has {len(priors)} arms, but only {quoted(seen)} was ever chosen."
        )
    return pd.Index(names).get_indexer(labels)


def _natural_order(label: str) -> tuple[int, str]:
    return (int(label), "") if label.removeprefix("-").isdecimal() else (0, label)


def _given_names(labels: pd.Series, given: Sequence[Any], count: int) -> list[str]:
    names = _labels(given)
    if len(names) != count or len(set(names) - {""}) != count:
        raise UsageError(f"arms must name each of the task's {count} arms once: {quoted(names)}.")
    rule = f"The arms are {quoted(names)}. If this marks a missed trial, give --missed=CODE."
    cells.refuse_first(labels, ~labels.isin(["", *names]), rule)
    return names


def _usual_names(seen: list[str], count: int, alike: bool) -> tuple[list, str]:
    numberings = {first: [str(first + arm) for arm in range(count)] for first in (1, 0)}
    fitting = [first for first, names in numberings.items() if set(seen) <= set(names)]
    if len(fitting) != 1 and not alike:
        raise UsageError(
            f"The arms have different priors, and the choices {quoted(seen)} do not say which arm "
            "is which. Give their labels in the task's order: --arms=A,B."
        )
    if fitting:
        return numberings[fitting[0]], f"numbered from {fitting[0]}"
    return seen, "labelled, in sorted order"


def _arms_by_episode(
    labels: pd.Series, episodes: np.ndarray, count: int, alike: bool, remarks: Remarks
) -> np.ndarray:
    """Some designs show new labels in each episode. If the arms are alike, any order will do."""
    chosen = (labels != "").to_numpy()
    codes = pd.Series(np.where(chosen, pd.factorize(labels, sort=True)[0], np.nan))
    ranks = codes.groupby(episodes).rank(method="dense").fillna(0).to_numpy(int)
    tally = labels[chosen].value_counts()
    times = [f"{label[:40]!r} in {counted(n, 'row')}" for label, n in tally.iloc[:8].items()]
    rule = (
        f"The task has {count} arms, but there are {len(tally)} choices: "
        f"{abridged(times, 8, len(tally))}. Give the number of arms, as in --set=arms="
        f"{max(ranks.max(), count + 1)}, or the code of a missed trial, as in --missed=CODE."
    )
    is_rarest = labels == tally.index[-1]
    if ranks.max() > count or not alike:
        cells.refuse_first(labels, is_rarest, rule)
    # Labels that come in fixed sets are each episode's own. Any other may be a slip or a code.
    sets = {frozenset(x) for x in labels[chosen].groupby(episodes[chosen]).unique()}
    full = [one for one in sets if len(one) == count]
    if sum(map(len, full)) != len(tally) or not all(any(x <= one for one in full) for x in sets):
        remarks.refuse_unless_accepted(
            "own_labels", f"Row {is_rarest.idxmax()} has the rarest choice. {rule}"
        )
    remarks.reading["arms"] = f"labelled anew in each episode: {quoted(tally.index)}"
    return ranks - 1


def read_forced(table: Table, labels: pd.Series) -> np.ndarray:
    """Whether each row's choice was dictated."""
    found, chosen = np.zeros(len(labels), bool), (labels != "").to_numpy()
    if (column := table.get("forced")) is not None:
        as_arm = f"If it holds the arm that was forced, give --column=forced_arm={column.name}."
        rule = "It must be 1, true or forced on a forced trial, and else 0, false, free or empty."
        values = _flags(table, column, f"{rule} {as_arm}", _FORCING)
        is_zero = cells.map_distinct(column, cells.label) == "0"
        if (np.isnan(values) & chosen).any() and is_zero.any():
            cause = f"The column {column.name!r} has both empty cells and zeros, as in row"
            table.remarks.refuse_unless_accepted(
                "empty_is_free", f"{cause} {is_zero.idxmax()}. {as_arm}"
            )
        found |= values == 1
    if (column := table.get("free")) is not None:
        rule = "It must be 1, true or free on a free trial, and else 0, false, forced or empty."
        found |= _flags(table, column, rule, cells.TRUTH | {"free": 1, "forced": 0}) != 1
    if (column := table.get("forced_arm")) is not None:
        named = cells.map_distinct(column, cells.label)
        is_forced = ~named.isin(cells.MISSING) & chosen
        followed = labels.where(is_forced).groupby(named).transform("first")
        rule = "That came with another choice before. The cell must be empty on a free trial."
        cells.refuse_first(column, is_forced & (labels != followed), rule)
        found |= is_forced.to_numpy()
    return found


def _flags(table: Table, column: pd.Series, rule: str, words: dict[str, int]) -> np.ndarray:
    values = table.numbers(column, rule, words)
    cells.refuse_first(column, ~np.isin(values, (0, 1)) & ~np.isnan(values), rule)
    return values
