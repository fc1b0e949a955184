"""Read a POMDP in Cassandra's `.POMDP` format.

- `states:`, `actions:` and `observations:` take a count or names. An item is then known by its name
  or its number from 0, and `*` means all.
- `values:` is `reward` or `cost`, or their plurals. Costs become negative rewards.
- `start:` takes probabilities, `uniform`, one state's number or names, and `start include:` and
  `start exclude:` take states. The default is uniform.
- `T: action : state : next` takes one probability. Without `next` it takes a row, `uniform` or
  `reset`, and without `state` too a matrix, `identity` or `uniform`.
- `O: action : next : observation` is like `T:`, without `reset`.
- `R: action : state : next : observation` takes one number, a row or a matrix. The default is 0.

A later statement overrides an earlier one, line breaks do not matter, and `#` starts a comment. A
remark that could pass for names is refused, and so is a file without an `R:` statement, which may
have been cut short.
"""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import sparse

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import open_text
from metaopt.envs import rules
from metaopt.envs.pomdp import model
from metaopt.envs.pomdp.model import Pomdp, Rows
from metaopt.envs.pomdp.overrides import Overrides
from metaopt.envs.pomdp.statements import (
    PREAMBLE,
    STARTS,
    TABLES,
    Statement,
    at_line,
    fault,
    is_number,
    statements,
)
from metaopt.envs.tables import ROUNDING, check_bytes

_FOREIGN_COMMENT = re.compile(r"//|/\*|^(%|;|--|<!--)")
_COSTS = ("cost", "costs")
_ALL = slice(None)
Index = int | slice


def read(path: Path, discount: float | None = None) -> Pomdp:
    """The POMDP in a file. `discount` takes the place of the file's."""
    check_bytes(path.stat().st_size, model.MAX_BYTES)
    # Bytes that do not decode, as in old comments, are kept apart from each other and harmless.
    with open_text(path, errors="backslashreplace") as lines:
        return parse(lines, discount)


def parse(lines: Iterable[str], discount: float | None = None) -> Pomdp:
    """The POMDP in the lines of a file. A fault raises a `UsageError` that names its line."""
    stream = statements(lines)
    preamble = _Preamble()
    for first in stream:
        if first.keyword in TABLES:
            break
        preamble.add(first)
    else:
        raise fault(preamble.last_line, "The file ends before any `T:`, `O:` or `R:` statement.")
    with at_line(first.line):
        body = _Body(preamble)
        discount = preamble.discount() if discount is None else discount
    for statement in itertools.chain([first], stream):
        with at_line(statement.line):
            body.add(statement)
    with at_line(statement.line):
        return body.model(discount)


class _Names:
    """The states, actions or observations: a count, or a list of names."""

    def __init__(self, statement: Statement) -> None:
        words, self.meaning = statement.words, statement.keyword.removesuffix("s")
        _refuse_remarks(statement)
        counted = len(words) == 1 and (is_number(words[0]) or words[0][0].isdigit())
        if counted and not _is_index(words[0]):
            raise UsageError(f"{statement.head} needs a count or names, not {words[0]:.40}.")
        self.count = int(words[0]) if counted else len(words)
        model.check_counts(**{statement.keyword: self.count})
        self._indices: dict[str, int] = {}
        for name, line in [] if counted else zip(words, statement.lines, strict=True):
            if name in self._indices or name == "*":
                raise fault(line, f"{name!r:.40} cannot name this {self.meaning}, as it is taken.")
            self._indices[name] = len(self._indices)

    def __contains__(self, word: str) -> bool:
        return word in self._indices

    def index(self, word: str) -> Index:
        if word in self._indices:
            return self._indices[word]
        if word == "*":
            return _ALL
        if _is_index(word) and int(word) < self.count:
            return int(word)
        if self._indices and not _is_index(word):
            raise checks.unknown(self.meaning, word[:80], self._indices)
        raise UsageError(
            f"There is no {self.meaning} {word:.40}: they are numbered 0 to {self.count - 1}."
        )

    def name(self, index: int) -> str:
        return list(self._indices)[index] if self._indices else str(index)


def _refuse_remarks(statement: Statement) -> None:
    """Almost any word can be a name, so a remark would pass for more states or actions."""
    words = statement.words
    remarks = [word for word in words if _FOREIGN_COMMENT.search(word)]
    if len(words) > 1 and _is_index(words[0]) and int(words[0]) and not words[1][0].isdigit():
        remarks.append(words[1])
    if remarks and rules.are_current():
        raise UsageError(
            f"{statement.head} takes a count or a list of names, and {remarks[0]!r:.40} looks like "
            "the start of a comment. A comment begins with #."
        )


def _is_index(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 19


class _Preamble:
    """The statements that come before the tables, in any order."""

    def __init__(self) -> None:
        self.given: dict[str, Statement] = {}
        self.names: dict[str, _Names] = {}
        self.last_line = 1

    def add(self, statement: Statement) -> None:
        keyword, self.last_line = statement.keyword.split()[0], statement.line
        with at_line(statement.line):
            if keyword in self.given:
                raise UsageError(
                    f"`{keyword}` was already given on line {self.given[keyword].line}."
                )
            self.given[keyword] = statement
            if keyword in ("states", "actions", "observations"):
                self.names[keyword] = _Names(statement)
            if keyword == "values" and not statement.says("reward", "rewards", *_COSTS):
                found = " ".join(statement.words)
                raise UsageError(f"`values:` must be reward or cost, not {found!r:.40}.")

    def require(self, keyword: str) -> Statement:
        if keyword not in self.given:
            raise UsageError(f"`{keyword}:` is missing. It must come before the tables.")
        return self.given[keyword]

    def discount(self) -> float:
        return float(self.require("discount").numbers(1, 0, 1)[0])

    @property
    def costs(self) -> bool:
        return "values" in self.given and self.given["values"].says(*_COSTS)

    def start(self) -> np.ndarray:
        states, statement = self.names["states"], self.given.get("start")
        if statement is None or (statement.says("uniform") and "uniform" not in states):
            return np.full(states.count, 1 / states.count)
        words = statement.words
        one_index = len(words) == 1 and _is_index(words[0]) and int(words[0]) < states.count
        named = all(word in states for word in words) and len(words) != states.count
        numeric = not words or (is_number(words[0]) and not named)
        if statement.keyword == "start" and numeric and not one_index:
            start = statement.numbers(states.count, 0, 1 + ROUNDING)
            if abs(start.sum() - 1) > ROUNDING:
                raise fault(statement.line, f"`start:` sums to {start.sum():.6g}, not 1.")
            return start / start.sum()
        listed = np.zeros(states.count, bool)
        for word, line in zip(words, statement.lines, strict=True):
            with at_line(line):
                listed[states.index(word)] = True
        possible = ~listed if statement.keyword == "start exclude" else listed
        if not possible.any():
            raise fault(statement.line, f"{statement.head} leaves no state to start in.")
        return possible / possible.sum()


class _Probabilities:
    """The T or O table, [action, state, column]."""

    def __init__(self, keyword: str, actions: _Names, states: _Names, columns: _Names) -> None:
        self._keyword, self._axes = keyword, (actions, states, columns)
        self._width = columns.count
        self._rows = np.arange(actions.count * states.count).reshape(actions.count, states.count)
        self._table = Overrides(f"`{keyword}:` statements", self._rows.size, self._width)
        self._lines = np.zeros(self._rows.size, np.int64)

    def add(self, statement: Statement, start: np.ndarray | None) -> None:
        """Apply a statement. `start` is the row that the word `reset` stands for."""
        index = _indices(statement, self._axes, fewest=1)
        rows = self._rows[index[:2]]
        self._lines[rows] = statement.line
        if len(index) == 3 and not isinstance(column := index[2], slice):
            self._table.write(rows, column, self._numbers(statement, 1))
            return
        self._table.clear(rows)
        states = self._axes[1].count
        if len(index) == 3:
            row = self._numbers(statement, 1).repeat(self._width)
        elif statement.says("uniform"):
            row = np.full(self._width, 1 / self._width)
        elif start is not None:
            row = start
        elif len(index) == 2:
            row = self._numbers(statement, self._width)
        elif statement.says("identity"):
            if states != self._width:
                raise UsageError("`identity` needs as many observations as states.")
            self._table.write(rows, np.arange(states), np.ones(1))
            return
        else:
            matrix = self._numbers(statement, states * self._width).reshape(states, -1)
            self._lines[rows] = statement.lines[:: self._width]
            state, columns = np.nonzero(matrix)
            model.check_entries(f"`{self._keyword}:` statements", rows[..., 0].size, len(state))
            self._table.write(rows[..., state], columns, matrix[state, columns])
            return
        columns = np.flatnonzero(row)
        self._table.write(rows[..., None], columns, row[columns])

    def _numbers(self, statement: Statement, count: int) -> np.ndarray:
        return statement.numbers(count, 0, 1 + ROUNDING)

    def matrix(self) -> sparse.csr_array:
        """[action × state, column], with rows that sum to 1."""
        matrix = self._table.matrix()
        rows = np.arange(self._rows.size).repeat(np.diff(matrix.indptr))
        sums = np.bincount(rows, matrix.data, self._rows.size)
        wrong = np.abs(sums - 1) > ROUNDING
        if wrong.any():
            self._refuse(int(wrong.argmax()), sums[wrong.argmax()])
        matrix.data /= sums[rows]
        return matrix

    def _refuse(self, row: int, total: float) -> None:
        actions, states, _ = self._axes
        action, state = divmod(row, states.count)
        head = f"`{self._keyword}: {actions.name(action)} : {states.name(state)}`"
        if not self._lines[row]:
            raise UsageError(f"The file ends with no probabilities given for {head}.")
        raise fault(self._lines[row], f"The probabilities of {head} sum to {total:.6g}, not 1.")


def _indices(statement: Statement, axes: tuple[_Names, ...], fewest: int) -> tuple[Index, ...]:
    if not fewest <= len(statement.fields) <= len(axes):
        form = " : ".join(axis.meaning for axis in axes)
        raise UsageError(
            f"{statement.head} must have {fewest} to {len(axes)} fields of `{form}`, "
            f"but has {len(statement.fields)}."
        )
    return tuple(axis.index(word) for axis, word in zip(axes, statement.fields, strict=False))


class _Body:
    """The T, O and R statements."""

    def __init__(self, preamble: _Preamble) -> None:
        for keyword in ("states", "actions", "observations"):
            preamble.require(keyword)
        states, actions = preamble.names["states"], preamble.names["actions"]
        symbols = preamble.names["observations"]
        with at_line(max(preamble.given[keyword].line for keyword in preamble.names)):
            model.check_entries("observations", actions.count, states.count, symbols.count)
        self._preamble, self._axes = preamble, (actions, states, states, symbols)
        self._start, self._start_was_used = preamble.start(), False
        self._tables = {
            "T": _Probabilities("T", actions, states, states),
            "O": _Probabilities("O", actions, states, symbols),
        }
        self._rewards: list[tuple[tuple[Index, ...], np.ndarray]] = []

    def add(self, statement: Statement) -> None:
        if statement.keyword in PREAMBLE or (statement.keyword in STARTS and self._start_was_used):
            raise UsageError(f"{statement.head} must come before the tables.")
        if statement.keyword in STARTS:
            self._preamble.add(statement)
            self._start = self._preamble.start()
        elif statement.keyword == "R":
            index = _indices(statement, self._axes, fewest=2)
            shape = [axis.count for axis in self._axes[len(index) :]]
            values = statement.numbers(int(np.prod(shape)), -model.MAX_REWARD, model.MAX_REWARD)
            self._rewards.append(((*index, _ALL, _ALL)[:4], values.reshape(shape)))
        else:
            resets = statement.keyword == "T" and statement.says("reset")
            self._start_was_used |= resets
            self._tables[statement.keyword].add(statement, self._start if resets else None)

    def model(self, discount: float) -> Pomdp:
        actions, states, _, symbols = (axis.count for axis in self._axes)
        by_action = Rows.of("transitions", self._tables["T"].matrix(), actions, states)
        transitions = Rows(*(table.swapaxes(0, 1).copy() for table in by_action))
        observations = self._tables["O"].matrix().toarray().reshape(actions, states, symbols)
        if not self._rewards and rules.are_current():
            raise UsageError(
                "The file ends with no `R:` statement, so it may have been cut short. If every "
                "reward is 0, add `R: * : * : * : * 0`."
            )
        rewards, costs = self._reward_table(transitions.columns, symbols), self._preamble.costs
        rewards = 0 - rewards if costs else rewards
        return Pomdp(transitions, observations, rewards, self._start, float(discount), costs)

    def _reward_table(self, successors: np.ndarray, symbols: int) -> np.ndarray:
        """Rewards for the transitions that can happen, over the axes that a statement uses."""
        by_successor = any(i[2] != _ALL or values.ndim == 2 for i, values in self._rewards)
        by_symbol = any(i[3] != _ALL or values.ndim > 0 for i, values in self._rewards)
        states, actions, length = successors.shape
        # Their expectation needs every successor once the observation matters.
        model.check_entries("rewards", states, actions, length, symbols if by_symbol else 1)
        table = np.zeros(
            (states, actions, length if by_successor else 1, symbols if by_symbol else 1)
        )
        # The transitions into each state, so that a statement about one need not search them all.
        order = np.argsort(successors, axis=None, kind="stable")
        ends = np.searchsorted(successors.ravel()[order], np.arange(states + 1))
        for (action, state, successor, symbol), values in self._rewards:
            part, reached = table[state, action], successors[state, action]
            if values.ndim == 2:
                part[...] = values[reached]
            elif isinstance(successor, slice):
                part[..., symbol] = values
            elif state == _ALL:
                places = order[ends[successor] : ends[successor + 1]]
                places = places if action == _ALL else places[places // length % actions == action]
                table.reshape(successors.size, -1)[places, symbol] = values
            else:
                part[reached == successor, symbol] = values
        return table
