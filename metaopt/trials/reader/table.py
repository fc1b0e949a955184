"""Read the cells of a file or a DataFrame as text, keeping the columns that play a role."""

import codecs
import csv
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import open_text
from metaopt.trials.reader import cells, columns, delimited
from metaopt.trials.reader.columns import Given, Named, Places
from metaopt.trials.reader.remarks import DOUBTS, Remarks, abridged, counted, quoted

MAX_ROWS = 20_000_000
TOTAL = r"(?i)(grand )?(totals?|sum|mean|average):?"
_NO_TRIALS = "There are no trials below the header."
_OTHER_FORMATS = ".xlsx .xlsm .xls .ods .numbers .mat .parquet .json .jsonl .pkl .npz .gz .zip"
_FORCING_NAME = re.compile(r"forced|instructed|(?<![a-z])free(?![a-z])|freechoice|isfree", re.I)
_FORCING_CELL = re.compile(r"forced|instructed|free([ _-]?(choice|trial))?$", re.I)
_MAX_KINDS_OF_TRIAL = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """What the user says about their table. `score_trials` describes the fields."""

    columns: Given | None = None
    arms: Sequence[Any] | None = None
    missed: Sequence[Any] = ()
    forced: int = 0
    encoding: str | None = None
    decimal: str | None = None
    win: float | None = None
    empty_reward: float | None = None
    accept: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.count(0, forced=self.forced)
        for name, value in ("missed", self.missed), ("accept", self.accept):
            if np.ndim(value) == 0:
                object.__setattr__(self, name, list(value) if isinstance(value, set) else [value])
        for doubt in self.accept:
            checks.choice("value of accept", doubt, DOUBTS)
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        numbers = {"win": self.win, "empty_reward": self.empty_reward}
        checks.finite(**{name: value for name, value in numbers.items() if value is not None})
        if self.arms is not None and np.ndim(self.arms) != 1:
            raise UsageError(f"arms must be a list of labels, got {self.arms!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise UsageError(f"Unknown encoding {self.encoding!r}. Try cp1252.") from error

    @property
    def named_columns(self) -> Named:
        named = columns.requested(self.columns)
        # Once the user has said which trials were forced, no column is suspected of marking them.
        return {"free": []} | named if self.forced else named


@dataclasses.dataclass(frozen=True)
class Table:
    """Each column is text with no spaces around it, and is indexed by the rows' numbers.

    Attributes:
        roles: The columns of each role that was found.
        unused: The names of the other columns.
        separator: That of the file, or None for a DataFrame.
    """

    roles: Mapping[str, list[pd.Series]]
    unused: list[str]
    separator: str | None
    layout: Layout
    remarks: Remarks

    def get(self, role: str) -> pd.Series | None:
        return self.roles[role][0] if role in self.roles else None

    def __getitem__(self, role: str) -> pd.Series:
        return self.roles[role][0]

    def numbers(
        self, column: pd.Series, rule: str, words: Mapping[str, int] | None = None
    ) -> np.ndarray:
        """A column in this table's notation. `words` stand for numbers too."""
        values, mark = cells.numbers(column, rule, words or {}, self.separator, self.layout.decimal)
        if mark == ",":
            self.remarks.reading["numbers"] = "commas mark decimals"
        return values


def from_frame(frame: pd.DataFrame, layout: Layout, remarks: Remarks) -> Table:
    """Rows are numbered by position, from 0."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = (frame.reset_index(levels) if levels else frame).reset_index(drop=True)
    header = [cells.clean(str(name)) for name in frame.columns]
    remarks.reading["table"] = "a DataFrame, whose rows are counted from 0"
    step = delimited.CELLS_AT_ONCE // max(len(header), 1)
    chunks = (frame.iloc[i : i + step] for i in range(0, len(frame), step))
    texts = (chunk.astype(str).where(chunk.notna(), "") for chunk in chunks)
    return _from_chunks(header, texts, None, layout, remarks)


def from_file(path: Path, layout: Layout, remarks: Remarks) -> Table:
    """Rows are numbered as a spreadsheet shows them."""
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise UsageError(
            f"{path.suffix} files are not read. Save it as CSV, or load it with pandas and "
            "pass the DataFrame to metaopt.score_trials."
        )
    with open_text(path, layout.encoding) as file, delimited.long_cells():
        try:
            header = delimited.find_header(file, layout.named_columns)
            separated = f"separated by {delimited.SEPARATORS[header.separator]}"
            remarks.reading["table"] = f"{separated}, with the header in row {header.row}"
            chunks = delimited.chunks_below(header, file, layout.named_columns, remarks)
            return _from_chunks(header.names, chunks, header.separator, layout, remarks)
        except UnicodeError as error:
            raise UsageError(
                f"It is not text in the encoding {file.encoding}. Save it as CSV UTF-8, or name "
                "its encoding, such as --encoding=cp1252 for a Western European Excel."
            ) from error
        except csv.Error as error:
            raise UsageError(f"It is not a well-formed table: {str(error).strip()}") from error


def _from_chunks(
    header: list[str],
    chunks: Iterable[pd.DataFrame],
    separator: str | None,
    layout: Layout,
    remarks: Remarks,
) -> Table:
    """Keep the columns that play a role, and the rows that hold a trial."""
    places = columns.assign_roles(header, layout.named_columns)
    used = sorted({place for each in places.values() for place in each})
    forcing_is_known = bool((layout.named_columns.keys() | places.keys()) & {*columns.FORCING})
    # With nothing to say whose trial it is, a missed one is a row of empty cells.
    is_anonymous = not places.keys() & {"subject", "episode", "trial"}
    kept, rows, blank_lines = [], 0, []
    for chunk in chunks:
        chunk = chunk.set_axis(range(len(header)), axis=1)
        has_cells, chunk = chunk[1].notna(), chunk.where(chunk.notna(), "")
        if not forcing_is_known:
            _refuse_signs_of_forcing(header, chunk.drop(columns=used))
        texts = pd.DataFrame({p: cells.map_distinct(chunk[p], cells.clean) for p in {0, *used}})
        is_empty = (texts == "").all(axis=1)
        is_empty[is_empty] = chunk[is_empty].map(str.strip).eq("").all(axis=1).to_numpy(bool)
        is_blank = is_empty & ~(has_cells & is_anonymous)
        kept.append(texts.assign(is_empty=is_empty)[~is_blank])
        blank_lines += list(texts.index[is_blank & is_anonymous])
        if (rows := rows + len(chunk)) > MAX_ROWS:
            raise UsageError(f"It has over {MAX_ROWS:,} rows. Score the subjects in groups.")
    if all(chunk["is_empty"].all() for chunk in kept):
        raise UsageError(_NO_TRIALS)

    texts = pd.concat(kept)
    no_trial = _hold_no_trial(header, places, texts)
    if separator is not None:
        no_trial |= _padding(texts["is_empty"], remarks)
    if no_trial.all():
        raise UsageError(_NO_TRIALS)
    roles = {
        role: [texts.loc[~no_trial, p].rename(header[p]) for p in each]
        for role, each in places.items()
    }
    unused = [name for place, name in enumerate(header) if name and place not in used]
    table = Table(roles, unused, separator, layout, remarks)
    skipped = [*texts.index[no_trial], *(row for row in blank_lines if row < texts.index[-1])]
    _remark_on_table(table, sorted(skipped))
    return table


def _hold_no_trial(header: list[str], places: Places, texts: pd.DataFrame) -> pd.Series:
    """Which rows repeat the header, or hold a comment, a total or the like."""
    content = [place for role in ("trial", "choice", "reward") for place in places.get(role, ())]
    is_header = (texts[content] == [header[place] for place in content]).all(axis=1)
    has_no_content = (texts[[place for place in content if place]] == "").all(axis=1)
    starts = pd.Series(texts[0].unique(), dtype=object)
    is_comment = texts[0].isin(starts[starts.str.startswith(("#", "```"))]) & has_no_content
    is_comment &= ~texts[0].isin(texts[0][~has_no_content].unique())  # Or a subject such as #1.
    is_total = texts[0].isin(starts[starts.str.fullmatch(TOTAL)])
    if is_total.any():
        is_total &= ~texts[0].isin(texts[0][_could_be_trials(places, texts, is_total)].unique())
    # With no trial numbers, a row with no choice and no reward can be a missed trial.
    is_instruction = (texts[content] == "").all(axis=1) & ("trial" in places)
    return is_header | is_total | is_comment | is_instruction


def _could_be_trials(places: Places, texts: pd.DataFrame, is_total: pd.Series) -> pd.Series:
    """Of the rows that begin as a total does, those that may be a subject's, named Sum or so."""
    (choice,), first = places["choice"], texts[0]
    if choice == 0 or [0] in (places["reward"], places.get("trial")):
        return is_total & (choice == 0) & first.duplicated(keep=False)
    labels = cells.map_distinct(texts[choice], cells.label)
    usual = set(labels[~is_total].unique()) - cells.MISSING
    is_alone = (first != first.shift(1)) & (first != first.shift(-1))
    is_sum = pd.to_numeric(labels.where(is_total), errors="coerce").notna() & ~labels.isin(usual)
    is_numbered = (texts[places.get("trial", [])] != "").any(axis=1)
    is_missed = (labels == "") & (texts[places["reward"][0]] == "") & is_numbered
    return is_total & (is_missed | ((labels != "") & ~(is_sum & is_alone & (len(usual) > 1))))


def _padding(is_empty: pd.Series, remarks: Remarks) -> pd.Series:
    """Rows of empty cells at either end, as a spreadsheet leaves them."""
    at_an_end = is_empty.cummin() | is_empty[::-1].cummin()[::-1]
    if at_an_end.any():
        remarks.refuse_unless_accepted(
            "padding",
            f"Row {abridged(is_empty.index[at_an_end])} has only empty cells. If such rows are "
            "missed trials, write NA as their choice.",
        )
    return at_an_end


def _refuse_signs_of_forcing(header: list[str], unused: pd.DataFrame) -> None:
    for place, column in unused.items():
        name, texts = header[place], column.unique()
        if len(texts) > _MAX_KINDS_OF_TRIAL or max(map(len, texts)) > 30 or not any(texts):
            continue
        marks = len(texts) > 1 and any(_FORCING_CELL.match(text.strip()) for text in texts)
        if marks or _FORCING_NAME.search(name):
            raise UsageError(
                f"The column {name!r} may mark forced trials. Give --column=forced={name} if it "
                f"is true or says 'forced' on those, --column=free={name} if it is true on the "
                "others, --forced=N if each episode began with N, or --column=forced= if none was "
                "forced."
            )


def _remark_on_table(table: Table, skipped: list[int]) -> None:
    found = (
        f"{role} from {quoted(str(column.name) for column in each)}"
        for role, each in table.roles.items()
    )
    unused = f"; not used: {quoted(table.unused, 12)}" if table.unused else ""
    table.remarks.reading["columns"] = "; ".join(found) + unused
    if skipped:
        table.remarks.note(
            "table",
            f"{counted(len(skipped), 'row')} with no trial left out (totals, comments, repeated "
            f"headers, blank lines): row {abridged(skipped, 20)}",
        )
