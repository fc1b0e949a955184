"""A sparse table in which what is written later overrides what was written before."""

import array

import numpy as np
from scipy import sparse

from metaopt.envs.pomdp import model


class Overrides:
    """Keeps a log of the entries. Clearing a row hides its earlier ones, so zeros need no room."""

    def __init__(self, name: str, rows: int, width: int) -> None:
        self._name, self._width = name, width
        self._places, self._values = array.array("q"), array.array("d")
        self._hidden_before = np.zeros(rows, np.int64)

    def clear(self, rows: np.ndarray) -> None:
        self._hidden_before[rows] = len(self._values)

    def write(self, rows: np.ndarray, columns: np.ndarray | int, values: np.ndarray) -> None:
        """The arguments are broadcast together."""
        entries = np.broadcast(rows, columns)
        model.check_entries(self._name, len(self._values) + entries.size)
        self._places.frombytes(np.asarray(rows * self._width + columns, np.int64).tobytes())
        self._values.frombytes(np.full(entries.shape or 1, values, np.float64).tobytes())

    def matrix(self) -> sparse.csr_array:
        logged = np.array(self._places)
        places, from_end = np.unique(logged[::-1], return_index=True)
        latest = len(logged) - 1 - from_end
        rows, columns = np.divmod(places, self._width)
        values = np.array(self._values)[latest]
        kept = (latest >= self._hidden_before[rows]) & (values != 0)
        shape = len(self._hidden_before), self._width
        return sparse.csr_array((values[kept], (rows[kept], columns[kept])), shape=shape)
