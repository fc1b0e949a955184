"""Split a delimited text file into its header and its rows, none of which may get lost."""

import contextlib
import csv
import itertools
import operator
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import cells, columns
from metaopt.trials.reader.columns import Named, Places
from metaopt.trials.reader.remarks import Remarks

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
CELLS_AT_ONCE = 2_000_000
_MAX_LINES_ABOVE = 200
_MAX_CELL = 2**31 - 1
_BY_FIT = operator.attrgetter("fit")
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,e+-]*")


class _Fit(NamedTuple):
    """How much a row looks like the header. Earlier fields count first."""

    required: int  # The required roles that it names.
    roles: int
    has_usual_width: bool
    usual_width: int  # Of the rows under its separator.


class Header(NamedTuple):
    names: list[str]
    separator: str
    row: int  # Counted from 1, as a spreadsheet does.
    last_line: int  # A quoted cell can span lines.
    fit: _Fit


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    before = csv.field_size_limit(_MAX_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def find_header(file: TextIO, named: Named) -> Header:
    """The first row, under any separator, that names the most roles."""
    lines = list(itertools.islice(file, _MAX_LINES_ABOVE))
    if not any(line.strip() for line in lines):
        raise UsageError("It is empty.")

    best = max((_best_row(lines, separator, named) for separator in ",;\t|"), key=_BY_FIT)
    # Spaces come last: a title or a transcript may mention choices and rewards between them.
    if best.fit.required < len(columns.REQUIRED) and best.fit.usual_width < 2:
        return max(best, _best_row(lines, " ", named), key=_BY_FIT)
    return best


def _best_row(lines: list[str], separator: str, named: Named) -> Header:
    reader = _reader(lines, separator)
    rows = [
        (names, row, reader.line_num)
        for row, found in enumerate(reader, 1)
        if any(names := [*map(cells.clean, found)])
    ] or [([], 1, 1)]
    width = statistics.mode(len(names) for names, _, _ in rows)

    def fit(names: list[str]) -> _Fit:
        found = columns.candidates(names, named)
        required = sum(bool(found[role]) for role in columns.REQUIRED)
        return _Fit(required, sum(map(bool, found.values())), len(names) == width > 1, width)

    headers = (Header(names, separator, row, line, fit(names)) for names, row, line in rows)
    return max(headers, key=_BY_FIT)


def chunks_below(
    header: Header, file: TextIO, named: Named, remarks: Remarks
) -> Iterator[pd.DataFrame]:
    """The rows by their numbers. One that lacks cells is filled up with None."""
    rows = _rows(header, file, columns.assign_roles(header.names, named), remarks)
    first = header.row + 1
    while chunk := list(itertools.islice(rows, max(CELLS_AT_ONCE // len(header.names), 1))):
        yield pd.DataFrame(chunk, range(first, first + len(chunk)), dtype=object)
        first += len(chunk)


def _reader(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _rows(header: Header, file: TextIO, places: Places, remarks: Remarks) -> Iterator[list]:
    width = len(header.names)
    lines: list[str] = []  # Those that the reader has taken for the row that it is reading.

    def noted_lines() -> Iterator[str]:
        file.seek(0)
        for line in itertools.islice(file, header.last_line, None):
            lines.append(line)
            yield line
        if lines:
            raise UsageError(
                f"It is not a well-formed table: a quote in row {row + 1} is never closed. "
                "Remove it, or put the cell in quotes and double those within it."
            )

    row = header.row
    for row, found in enumerate(_reader(noted_lines(), header.separator), header.row + 1):
        if len(lines) > 1 and sum(_is_like_a_trial(x, header, places) for x in lines) > 1:
            remarks.refuse_unless_accepted(
                "line_breaks",
                f"A quote in row {row} joins {len(lines):,} lines into one row, though they look "
                "like trials. Remove it, or put the cell in quotes and double those within it.",
            )
        lines.clear()
        if len(found) > width and any(map(str.strip, found[width:])):
            raise UsageError(
                f"Row {row} has more cells than the header's {width}. Does a cell hold "
                f"{SEPARATORS[header.separator]} without quotes, or is a name missing?"
            )
        yield found if len(found) == width else [*found, *[None] * width][:width]


def _is_like_a_trial(line: str, header: Header, places: Places) -> bool:
    """Whether one line would be a row of its own, with its quotes or without them."""
    for found in _reader([line.replace('"', ""), line], header.separator):
        # Without trial numbers to go by, prose is told from a row by its length.
        least = max(map(max, places.values())) + 1 if "trial" in places else len(header.names)
        if len(found) >= least:
            texts = [
                cells.folded(found[p].strip()) for p in places["reward"] + places.get("trial", [])
            ]
            if all(
                x in cells.MISSING or x in cells.OUTCOMES or _NUMBER.fullmatch(x) for x in texts
            ):
                return True
    return False
