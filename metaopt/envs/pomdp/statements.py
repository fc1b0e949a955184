"""Split the text of a `.POMDP` file into statements, and read their words and numbers."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np

from metaopt._utils.checks import UsageError

TABLES = ("T", "O", "R")
PREAMBLE = ("discount", "values", "states", "actions", "observations")
STARTS = ("start", "start include", "start exclude")
_KEYWORDS = {keyword.lower(): keyword for keyword in TABLES + PREAMBLE + STARTS}
_MOST_FIELDS = {"T": 3, "O": 3, "R": 4}
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclasses.dataclass(slots=True)
class Statement:
    """`keyword : field : field ... words`, over any number of lines.

    Attributes:
        fields: The action, states and observation that a T, O or R statement is about.
        lines: The line of each word.
    """

    keyword: str
    line: int
    fields: list[str] = dataclasses.field(default_factory=list)
    words: list[str] = dataclasses.field(default_factory=list)
    lines: list[int] = dataclasses.field(default_factory=list)

    @property
    def head(self) -> str:
        return f"`{self.keyword}: {' : '.join(self.fields)}`".replace(": `", ":`")

    def says(self, *choices: str) -> bool:
        return len(self.words) == 1 and self.words[0].lower() in choices

    def numbers(self, count: int, low: float, high: float) -> np.ndarray:
        """The words, which must be `count` numbers from `low` to `high`."""
        for word, line in zip(self.words, self.lines, strict=True):
            if not is_number(word):
                raise fault(line, f"{self.head} needs a number, but found {word!r:.40}.")
            if not low <= float(word) <= high:
                raise fault(line, f"{self.head} takes {low:g} to {high:g}, but found {word:.40}.")
        if len(self.words) != count:
            wanted = "1 number" if count == 1 else f"{count:,} numbers"
            raise fault(self.line, f"{self.head} needs {wanted}, but has {len(self.words):,}.")
        return np.array(self.words, np.float64)


class _Fault(UsageError):
    """An error that names its line."""


def fault(line: int, message: str) -> UsageError:
    return _Fault(f"line {line}: {message}")


@contextlib.contextmanager
def at_line(line: int) -> Iterator[None]:
    """Give this line to any complaint that has none."""
    try:
        yield
    except _Fault:
        raise
    except UsageError as error:
        raise fault(line, str(error)) from error


def is_number(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None


def statements(lines: Iterable[str]) -> Iterator[Statement]:
    """A statement ends where the next begins, which is at the word before a further colon."""
    statement = Statement("", 1)
    awaits_field = False
    for line, word in _words(lines):
        if awaits_field:
            if word == ":":
                raise fault(line, f"{statement.head} has two colons with no name between them.")
            statement.fields.append(word)
            awaits_field = False
        elif word != ":":
            statement.words.append(word)
            statement.lines.append(line)
        elif statement.fields and not statement.words:
            # Some programs put a colon before an entry's number too.
            awaits_field = len(statement.fields) < _MOST_FIELDS[statement.keyword]
        else:
            following = _take_keyword(statement, line)
            yield from _finished(statement)
            statement, awaits_field = following, following.keyword in TABLES
    if awaits_field:
        raise fault(statement.line, f"The file ends in the middle of {statement.head}.")
    yield from _finished(statement)


def _words(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    sign = ""  # The format lets a sign stand apart from its number.
    for line, text in enumerate(lines, 1):
        if "\0" in text:
            raise fault(line, "This is not text in UTF-8 or UTF-16.")
        for word in text.partition("#")[0].replace(":", " : ").split():
            if sign and not is_number(sign + word):
                yield line, sign
                sign = ""
            if word in ("+", "-"):
                sign = word
            else:
                yield line, sign + word
                sign = ""
    if sign:
        yield line, sign


def _take_keyword(statement: Statement, line: int) -> Statement:
    """Begin a statement with the last words of the one before."""
    for length in (2, 1):
        keyword = _KEYWORDS.get(" ".join(statement.words[-length:]).lower())
        if keyword and len(statement.words) >= length:
            following = Statement(keyword, statement.lines[-length])
            del statement.words[-length:], statement.lines[-length:]
            return following
    found = f"{statement.words[-1]!r:.40}" if statement.words else "nothing"
    known = ", ".join(_KEYWORDS.values())
    raise fault(line, f"A colon follows {found}, but a statement begins with one of: {known}.")


def _finished(statement: Statement) -> Iterator[Statement]:
    if statement.keyword:
        yield statement
    elif statement.words:
        raise fault(
            statement.lines[0],
            f"Found {statement.words[0]!r:.40} before any statement. A comment begins with #.",
        )
