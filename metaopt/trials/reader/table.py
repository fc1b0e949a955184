"""Read the cells of a file or a DataFrame as text, keeping the columns that play a role."""

import csv
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import cells, columns, delimited
from metaopt.trials.reader.delimited import Given
from metaopt.trials.reader.remarks import Remarks, counted, quoted, some

MAX_ROWS = 20_000_000
TOTAL = r"(?i)(grand )?(totals?|sum|mean|average):?"
_OTHER_FORMATS = ".xlsx .xlsm .xls .ods .numbers .mat .parquet .json .jsonl .pkl .npz .gz .zip"
_FORCING_NAME = re.compile(r"forced|instructed|(?<![a-z])free(?![a-z])|freechoice|isfree", re.I)
_FORCING_CELL = re.compile(r"forced|instructed|free([ _-]?(choice|trial))?$", re.I)
_MAX_KINDS_OF_TRIAL = 12


@dataclasses.dataclass(frozen=True)
class Table:
    """Each column is text with no spaces around it, and is indexed by the rows' numbers.

    Attributes:
        roles: The columns of each role that was found.
        unused: The names of the other columns.
    """

    roles: Mapping[str, list[pd.Series]]
    unused: list[str]
    notation: cells.Notation = dataclasses.field(default_factory=cells.Notation)

    def get(self, role: str) -> pd.Series | None:
        return self.roles[role][0] if role in self.roles else None

    def __getitem__(self, role: str) -> pd.Series:
        return self.roles[role][0]


def from_frame(frame: pd.DataFrame, given: Given, remarks: Remarks) -> Table:
    """Rows are numbered by position, from 0."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = (frame.reset_index(levels) if levels else frame).reset_index(drop=True)
    header = [cells.clean(str(name)) for name in frame.columns]
    remarks.reading["table"] = "a DataFrame, whose rows are counted from 0"
    step = delimited.CELLS_AT_ONCE // max(len(header), 1)
    parts = (frame.iloc[i : i + step] for i in range(0, len(frame), step))
    texts = (part.astype(str).where(part.notna(), "") for part in parts)
    return _collect(header, texts, given, remarks)


def from_file(path: Path, given: Given, encoding: str | None, remarks: Remarks) -> Table:
    """Rows are numbered as a spreadsheet shows them."""
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise UsageError(
            f"{path.suffix} files are not read. Save it as CSV, or load it with pandas and "
            "pass the DataFrame to metaopt.score_trials."
        )
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))  # UTF-8, -16 or -32.
    try:
        with path.open(encoding=encoding) as file, delimited.long_cells():
            header = delimited.find_header(file, given)
            separated = f"separated by {delimited.SEPARATORS[header.separator]}"
            remarks.reading["table"] = f"{separated}, with the header in row {header.row}"
            parts = delimited.parts_below(header, file, given, remarks)
            table = _collect(header.names, parts, given, remarks, may_be_padded=True)
    except UnicodeError as error:
        raise UsageError(
            f"It is not text in the encoding {encoding}. Save it as CSV UTF-8, or name its "
            "encoding, such as --encoding=cp1252 for a Western European Excel."
        ) from error
    except csv.Error as error:
        raise UsageError(f"It is not a well-formed table: {str(error).strip()}") from error
    return dataclasses.replace(table, notation=cells.Notation(header.separator))


def checked_path(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise UsageError(f"There is no file of trials at {path}.")
    return path


def _collect(
    header: list[str],
    parts: Iterable[pd.DataFrame],
    given: Given,
    remarks: Remarks,
    may_be_padded: bool = False,
) -> Table:
    places = columns.assign(header, given)
    used = sorted({place for each in places.values() for place in each})
    # With nothing to say whose trial it is, a missed one is a row of empty cells.
    is_bare = not places.keys() & {"subject", "episode", "trial"}
    kept, rows, blank_lines = [], 0, []
    for part in parts:
        part = part.set_axis(range(len(header)), axis=1)
        has_cells, part = part[1].notna(), part.where(part.notna(), "")
        if not (given.keys() | places.keys()) & {*columns.FORCING}:
            _refuse_signs_of_forcing(header, part.drop(columns=used))
        texts = pd.DataFrame({p: cells.mapped(part[p], cells.clean) for p in {0, *used}})
        is_empty = (texts == "").all(axis=1)
        is_empty[is_empty] = part[is_empty].map(str.strip).eq("").all(axis=1).to_numpy(bool)
        is_blank = is_empty & ~(has_cells & is_bare)
        kept.append(texts.assign(is_empty=is_empty)[~is_blank])
        blank_lines += list(texts.index[is_blank & is_bare])
        if (rows := rows + len(part)) > MAX_ROWS:
            raise UsageError(f"It has over {MAX_ROWS:,} rows. Score the subjects in groups.")
    if all(part["is_empty"].all() for part in kept):
        raise UsageError("There are no trials below the header.")
    texts = pd.concat(kept)
    is_other = _hold_no_trial(header, places, texts)
    if may_be_padded:
        is_other |= _padding(texts["is_empty"], remarks)
    if is_other.all():
        raise UsageError("There are no trials below the header.")
    skipped = sorted([*texts.index[is_other], *(r for r in blank_lines if r < texts.index[-1])])
    roles = {
        role: [texts.loc[~is_other, p].rename(header[p]) for p in each]
        for role, each in places.items()
    }
    table = Table(roles, [name for place, name in enumerate(header) if name and place not in used])
    _describe(table, skipped, remarks)
    return table


def _hold_no_trial(
    header: list[str], places: Mapping[str, list[int]], texts: pd.DataFrame
) -> pd.Series:
    """Which rows repeat the header, or hold a comment, a total or the like."""
    telling = [place for role in ("trial", "choice", "reward") for place in places.get(role, ())]
    is_header = (texts[telling] == [header[place] for place in telling]).all(axis=1)
    is_silent = (texts[[place for place in telling if place]] == "").all(axis=1)
    starts = pd.Series(texts[0].unique(), dtype=object)
    is_comment = texts[0].isin(starts[starts.str.startswith(("#", "```"))]) & is_silent
    is_comment &= ~texts[0].isin(texts[0][~is_silent].unique())  # Or a subject such as #1.
    is_total = texts[0].isin(starts[starts.str.fullmatch(TOTAL)])
    if is_total.any():
        is_total &= ~texts[0].isin(texts[0][_could_be_trials(places, texts, is_total)].unique())
    # With no trial numbers, a row with no choice and no reward can be a missed trial.
    is_interlude = (texts[telling] == "").all(axis=1) & ("trial" in places)
    return is_header | is_total | is_comment | is_interlude


def _could_be_trials(
    places: Mapping[str, list[int]], texts: pd.DataFrame, is_total: pd.Series
) -> pd.Series:
    """Of the rows that begin as a total does, those that may be a subject's, named Sum or so."""
    (choice,), first = places["choice"], texts[0]
    if choice == 0 or [0] in (places["reward"], places.get("trial")):
        return is_total & (choice == 0) & first.duplicated(keep=False)
    labels = cells.mapped(texts[choice], cells.label)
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
        remarks.doubt(
            "padding",
            f"Row {some(is_empty.index[at_an_end])} has only empty cells. If such rows are missed "
            "trials, write NA as their choice.",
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


def _describe(table: Table, skipped: list[int], remarks: Remarks) -> None:
    found = (
        f"{role} from {quoted(str(column.name) for column in each)}"
        for role, each in table.roles.items()
    )
    unused = f"; not used: {quoted(table.unused, 12)}" if table.unused else ""
    remarks.reading["columns"] = "; ".join(found) + unused
    if skipped:
        remarks.note(
            "table",
            f"{counted(len(skipped), 'row')} with no trial left out (totals, comments, repeated "
            f"headers, blank lines): row {some(skipped, 20)}",
        )
