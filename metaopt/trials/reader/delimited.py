"""Split a delimited text file into its header and its rows, none of which may get lost."""

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

import pandas as pd

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import cells, columns
from metaopt.trials.reader.remarks import Remarks

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
CELLS_AT_ONCE = 2_000_000
_MAX_LINES_ABOVE = 200
_MAX_CELL = 2**31 - 1
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,e+-]*")

Given = Mapping[str, list[str]]


class Header(NamedTuple):
    names: list[str]
    separator: str
    row: int  # Counted from 1, as a spreadsheet does.
    last_line: int  # A quoted cell can span lines.


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    before = csv.field_size_limit(_MAX_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def find_header(file: TextIO, given: Given) -> Header:
    """The first row, under any separator, that names the most roles."""
    lines = list(itertools.islice(file, _MAX_LINES_ABOVE))
    if not any(line.strip() for line in lines):
        raise UsageError("It is empty.")

    def best(separator: str) -> tuple[tuple, Header]:
        reader = _reader(lines, separator)
        rows = [
            Header(names, separator, row, reader.line_num)
            for row, found in enumerate(reader, 1)
            if any(names := [*map(cells.clean, found)])
        ] or [Header([], separator, 1, 1)]
        width = statistics.mode(len(row.names) for row in rows)

        def merit(row: Header) -> tuple:
            found = columns.candidates(row.names, given)
            required = sum(bool(found[role]) for role in columns.REQUIRED)
            return required, sum(map(bool, found.values())), len(row.names) == width > 1, width

        return merit(header := max(rows, key=merit)), header

    merit, header = max(map(best, ",;\t|"), key=lambda pair: pair[0])
    # A title or a transcript may mention choices and rewards, and splits as a header would.
    if merit[0] < len(columns.REQUIRED) and merit[-1] < 2:
        return max((merit, header), best(" "), key=lambda pair: pair[0])[1]
    return header


def parts_below(
    header: Header, file: TextIO, given: Given, remarks: Remarks
) -> Iterator[pd.DataFrame]:
    """The rows by their numbers. One that lacks cells is filled up with None."""
    rows, first = _rows(header, file, columns.assign(header.names, given), remarks), header.row + 1
    while part := list(itertools.islice(rows, max(CELLS_AT_ONCE // len(header.names), 1))):
        yield pd.DataFrame(part, range(first, first + len(part)), dtype=object)
        first += len(part)


def _reader(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _rows(
    header: Header, file: TextIO, places: Mapping[str, list[int]], remarks: Remarks
) -> Iterator[list]:
    width, lines = len(header.names), []

    def remembered() -> Iterator[str]:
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
    for row, found in enumerate(_reader(remembered(), header.separator), header.row + 1):
        if len(lines) > 1 and sum(_is_like_a_trial(x, header, places) for x in lines) > 1:
            remarks.doubt(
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


def _is_like_a_trial(line: str, header: Header, places: Mapping[str, list[int]]) -> bool:
    """Whether one line would be a row of its own, with its quotes or without them."""
    for found in _reader([line.replace('"', ""), line], header.separator):
        # Without trial numbers to go by, prose is told from a row by its length.
        least = max(map(max, places.values())) + 1 if "trial" in places else len(header.names)
        if len(found) >= least:
            texts = [
                cells.plain(found[p].strip()) for p in places["reward"] + places.get("trial", [])
            ]
            if all(
                x in cells.MISSING or x in cells.OUTCOMES or _NUMBER.fullmatch(x) for x in texts
            ):
                return True
    return False
