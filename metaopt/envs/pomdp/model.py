"""The tables of a finite POMDP, and their size limits."""

import dataclasses
import functools
import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from metaopt._utils.checks import UsageError

LIMITS = {"states": 50_000, "actions": 1_000, "observations": 10_000}
MAX_ENTRIES = 30_000_000
MAX_BYTES = 128 * 2**20
# The environment pays rewards in float32, and learners square them.
MAX_REWARD = 1e15


def check_counts(**counts: int) -> None:
    for meaning, count in counts.items():
        if not 1 <= count <= LIMITS[meaning]:
            raise UsageError(
                f"There are {count:,} {meaning}; the limits are 1 and {LIMITS[meaning]:,}."
            )


def check_entries(table: str, *shape: int) -> None:
    if math.prod(shape) > MAX_ENTRIES:
        product = " × ".join(f"{length:,}" for length in shape)
        raise UsageError(f"The {table} need {product} entries; the limit is {MAX_ENTRIES:,}.")


class Rows(NamedTuple):
    """The nonzero entries of a table's rows, padded to one length with a probability of 0."""

    columns: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def of(cls, table: str, matrix: sparse.csr_array, *shape: int) -> "Rows":
        """From a matrix with no empty row, whose rows run over the leading axes `shape`."""
        counts = np.diff(matrix.indptr)
        check_entries(table, *shape, counts.max())
        place = np.arange(counts.max())
        # Padding repeats the last column, so that any entry is one that can happen.
        entries = matrix.indptr[:-1, None] + np.minimum(place, counts[:, None] - 1)
        probabilities = np.where(place < counts[:, None], matrix.data[entries], 0.0)
        columns = matrix.indices[entries].astype(np.int32)
        return cls(columns.reshape(*shape, -1), probabilities.reshape(*shape, -1))

    def matrix(self, width: int) -> sparse.csr_array:
        """The inverse of `of`."""
        count, length = math.prod(self.columns.shape[:-1]), self.columns.shape[-1]
        places = np.arange(count).repeat(length), self.columns.ravel()
        return sparse.csr_array((self.probabilities.ravel(), places), shape=(count, width))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pomdp:
    """A checked model, in float64. Two models with the same tables are equal.

    In state s, the action a leads to a state s′, which shows an observation o and pays a reward.

    Attributes:
        transitions: [s, a, k]: the k-th possible s′ and its probability.
        observations: [a, s′, o]: probabilities.
        rewards: [s, a, k, o], where an axis that does not matter may have length 1.
        start: [s]: the probabilities of the first state.
        costs: Whether the source gave costs, of which `rewards` are the negatives.
        seen_at_start: [s]: what the agent sees of its first state, if anything, numbered from 0.
    """

    transitions: Rows
    observations: np.ndarray
    rewards: np.ndarray
    start: np.ndarray
    discount: float
    costs: bool = False
    seen_at_start: np.ndarray | None = None

    @property
    def states(self) -> int:
        return len(self.start)

    @property
    def actions(self) -> int:
        return len(self.observations)

    @property
    def symbols(self) -> int:
        """The number of observations."""
        return self.observations.shape[-1]

    @functools.cached_property
    def first_symbols(self) -> np.ndarray:
        """[s]: the symbol that an episode begins with. These come after the observations."""
        seen = np.zeros(self.states, int) if self.seen_at_start is None else self.seen_at_start
        return self.symbols + seen

    @property
    def all_symbols(self) -> int:
        """The number of observations and first symbols."""
        return int(self.first_symbols.max()) + 1

    @functools.cached_property
    def emissions(self) -> Rows:
        """[a, s′, l]: the l-th possible observation and its probability."""
        matrix = sparse.csr_array(self.observations.reshape(-1, self.symbols))
        return Rows.of("observations", matrix, self.actions, self.states)

    @functools.cached_property
    def expected_rewards(self) -> np.ndarray:
        """[s, a]."""
        rewards = self.rewards[..., 0]
        if self.rewards.shape[-1] > 1:
            shown = self.observations[np.arange(self.actions)[:, None], self.transitions.columns]
            rewards = (shown * self.rewards).sum(-1)
        if rewards.shape[-1] == 1:
            return rewards[..., 0]
        return (self.transitions.probabilities * rewards).sum(-1)

    @functools.cached_property
    def terminal(self) -> np.ndarray:
        """[s]: whether every expected reward from here on is 0, whatever the agent does."""
        columns = self.transitions.columns.reshape(self.states, -1)
        # The graph routines of SciPy 1.14 take only 32-bit indices.
        edges = columns.ravel(), np.arange(self.states, dtype=np.int32).repeat(columns.shape[1])
        backwards = sparse.csr_array((np.ones(columns.size), edges), shape=(self.states,) * 2)
        paying = np.flatnonzero(self.expected_rewards.any(1))
        if not paying.size:
            return np.ones(self.states, bool)
        return np.isinf(csgraph.dijkstra(backwards, indices=paying, min_only=True))

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of everything that the optimal value depends on."""
        digest = hashlib.sha256(repr(float(self.discount)).encode())
        seen = () if self.seen_at_start is None else (self.seen_at_start,)
        for table in (*self.transitions, self.observations, self.rewards, self.start, *seen):
            digest.update(repr(table.shape).encode() + (table + 0).tobytes())  # -0.0 + 0 is 0.0.
        return digest.hexdigest()

    def __fingerprint__(self) -> str:
        return self.digest

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Pomdp) and (self.digest, self.costs) == (other.digest, other.costs)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        sizes = f"{self.states} states, {self.actions} actions, {self.symbols} observations"
        return f"Pomdp({sizes}, discount {self.discount:g})"
