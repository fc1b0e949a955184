"""The variables and tables of a factored POMDP, and their product."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs.pomdp import model
from metaopt.envs.pomdp.overrides import Overrides
from metaopt.envs.pomdp.statements import is_number
from metaopt.envs.tables import ROUNDING

Role = Literal["state", "action", "next state", "observation"]
# For each role, the flat index that holds the values of all its variables.
Assignments = Mapping[Role, np.ndarray]


class Variable(NamedTuple):
    """One digit of its role's flat index.

    Attributes:
        values: The number of each value, by its name.
        stride: What a step of this variable adds to the flat index.
    """

    name: str
    role: Role
    values: Mapping[str, int]
    stride: int

    @property
    def size(self) -> int:
        return len(self.values)

    def choices(self, word: str) -> np.ndarray:
        if word in ("*", "-"):
            return np.arange(self.size)
        if word not in self.values:
            raise checks.unknown(f"value of {self.name}", word[:80], self.values)
        return np.array([self.values[word]])


def combined(variables: Sequence[Variable], assignments: Assignments) -> np.ndarray:
    """One index for these variables' values, in which the last varies fastest."""
    index = np.zeros((), np.int64)
    for variable in variables:
        digit = assignments[variable.role] // variable.stride % variable.size
        index = index * variable.size + digit
    return index


class Factor:
    """A table with a row for each value of the parents, and a column for each of the children.

    A reward's table has no children, and so one column.
    """

    def __init__(self, parents: Sequence[Variable], children: Sequence[Variable]) -> None:
        self.parents, self.children = parents, children
        model.check_entries("parents of a table", *(parent.size for parent in parents))
        self._width = math.prod(child.size for child in children)
        rows = math.prod(parent.size for parent in parents)
        self._table = Overrides("entries of a table", rows, self._width)

    def add(self, instance: Sequence[str], words: Sequence[str]) -> None:
        """Each `*` of the instance repeats the numbers, and each `-` runs through them."""
        variables, split = [*self.parents, *self.children], len(self.parents)
        if len(instance) != len(variables):
            names = " ".join(variable.name for variable in variables)
            raise UsageError(f"It needs one value for each of `{names}`.")
        choices = [variable.choices(x) for variable, x in zip(variables, instance, strict=True)]
        rows = _by_dashes(self.parents, choices[:split], instance[:split])
        columns = _by_dashes(self.children, choices[split:], instance[split:])
        whole_rows = columns.size == self._width
        if whole_rows:
            self._table.clear(rows)
        if words == ["identity"] and self.children:
            if len(rows) != len(columns) or not whole_rows:
                raise UsageError("`identity` needs a `-` for two variables of the same size.")
            self._table.write(rows[:, :, None], columns[:, None], np.ones(1))
            return
        if words == ["uniform"] and self.children:
            self._table.write(rows.reshape(-1, 1), columns.ravel(), np.array(1 / self._width))
            return
        numbers = self._numbers(words, len(rows) * len(columns)).reshape(len(rows), -1)
        row, column = np.nonzero((numbers != 0) | (not whole_rows))
        model.check_entries("entries of a table", len(row), rows.shape[1], columns.shape[1])
        values = numbers[row, column, None, None]
        self._table.write(rows[row, :, None], columns[column, None], values)

    def _numbers(self, words: Sequence[str], count: int) -> np.ndarray:
        limits = (0, 1 + ROUNDING) if self.children else (-model.MAX_REWARD, model.MAX_REWARD)
        for word in words:
            if not (is_number(word) and limits[0] <= float(word) <= limits[1]):
                raise UsageError(
                    f"It takes numbers from {limits[0]:g} to {limits[1]:g}, not {word!r:.40}."
                )
        if len(words) != count:
            raise UsageError(f"It needs {count:,} number(s), but has {len(words):,}.")
        return np.array(words, np.float64)

    def values(self, assignments: Assignments) -> np.ndarray:
        """A reward's table at these assignments."""
        return self._table.matrix().toarray()[combined(self.parents, assignments), 0]

    def branch(self, assignments: Assignments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every value of the children that each assignment can lead to.

        Returns:
            The assignment's place, what the children add to their flat index, and the probability.
        """
        matrix, count = self._table.matrix(), len(next(iter(assignments.values())))
        rows = np.broadcast_to(combined(self.parents, assignments), count)
        sums = matrix.sum(1)[rows]
        if (wrong := np.abs(sums - 1) > ROUNDING).any():
            self._refuse(int(rows[wrong.argmax()]), sums[wrong.argmax()])
        model.check_entries("product of the tables", int(np.diff(matrix.indptr)[rows].sum()))
        entries = matrix[rows].tocoo()
        digits = np.unravel_index(entries.col, [child.size for child in self.children])
        added = sum(x * child.stride for x, child in zip(digits, self.children, strict=True))
        return entries.row, np.asarray(added), entries.data / sums[entries.row]

    def _refuse(self, row: int, total: float) -> None:
        digits = np.unravel_index(row, [1, *(parent.size for parent in self.parents)])[1:]
        pairs = zip(self.parents, digits, strict=True)
        given = ", ".join(f"{parent.name} = {list(parent.values)[x]}" for parent, x in pairs)
        raise UsageError(
            f"The probabilities of {' '.join(child.name for child in self.children)}"
            f"{f' given {given}' if given else ''} sum to {total:.6g}, not 1."
        )


def _by_dashes(
    variables: Sequence[Variable], choices: Sequence[np.ndarray], words: Sequence[str]
) -> np.ndarray:
    """The combined indices that an instance names, as [values of its `-`, values of its `*`]."""
    index = np.zeros((1, 1), np.int64)
    for variable, choice, word in zip(variables, choices, words, strict=True):
        if word == "-":
            index = (index[:, None] * variable.size + choice[:, None]).reshape(-1, index.shape[1])
        else:
            index = (index[..., None] * variable.size + choice).reshape(len(index), -1)
    return index


def product(
    factors: Sequence[Factor], given: Assignments, role: Role, width: int
) -> sparse.csr_array:
    """[given assignment, flat index of `role`]: the joint distribution of the factors' children."""
    count = len(next(iter(given.values())))
    rows, columns, probabilities = np.arange(count), np.zeros(count, np.int64), np.ones(count)
    waiting = list(factors)
    while waiting:
        unknown = {child.name for factor in waiting for child in factor.children}
        ready = [f for f in waiting if not any(parent.name in unknown for parent in f.parents)]
        if not ready:
            raise UsageError(f"The parents of {', '.join(sorted(unknown))} form a cycle.")
        for factor in ready:
            waiting.remove(factor)
            so_far = {other: index[rows] for other, index in given.items()} | {role: columns}
            place, added, chance = factor.branch(so_far)
            rows, columns = rows[place], columns[place] + added
            probabilities = probabilities[place] * chance
    return sparse.csr_array((probabilities, (rows, columns)), shape=(count, width))
