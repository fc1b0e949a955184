"""Bayes' rule on batches of beliefs, which are the rows of sparse matrices."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from metaopt.bayes.pomdp.budget import Budget
from metaopt.envs.pomdp.model import Pomdp

Beliefs: TypeAlias = sparse.csr_array
_BATCH_ENTRIES = 4_000_000
_STORED_ENTRIES = 20_000_000
_MOST_POINTS = 30_000
_DIRECT_STATES = 500


class Successors(NamedTuple):
    """One row for each observation that can follow each (belief, action) pair.

    Attributes:
        pair: The pair's place in the batch.
        mass: The probability of showing `symbol` without terminating.
        beliefs: The posteriors.
    """

    pair: np.ndarray
    symbol: np.ndarray
    mass: np.ndarray
    beliefs: Beliefs


class Tables(NamedTuple):
    """A model as compiled backups take it.

    Attributes:
        pairs: For each possible transition, state × actions + action, in ascending order.
        likelihoods: [observation, action, s′].
    """

    pairs: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray
    likelihoods: np.ndarray
    rewards: np.ndarray
    discount: float


class Dynamics:
    """A model as the solver uses it. Terminal states are worth 0, so their mass is dropped.

    Attributes:
        floor: No policy is worth less from any state. `ceiling` is the opposite limit.
        starts: The beliefs that an episode can begin with, whose probabilities are `start_weights`.
        start_of: [state]: the row of `starts` with which an episode begins in that state.
        most_points: How many beliefs or vectors a bound may keep.
    """

    def __init__(self, model: Pomdp, budget: Budget) -> None:
        self.model, self.budget = model, budget
        self.rewards, self.discount = model.expected_rewards, model.discount
        self.floor = self.rewards.min() / (1 - self.discount)
        self.ceiling = self.rewards.max() / (1 - self.discount)
        states, actions = model.states, model.actions
        possible = np.flatnonzero(model.start)
        _, row = np.unique(model.first_symbols[possible], return_inverse=True)
        totals = np.bincount(row, model.start[possible])
        self.start_weights, self.start_of = totals / totals.sum(), np.zeros(states, int)
        self.start_of[possible] = row
        entries = model.start[possible] / self.start_weights[row], (row, possible)
        self.starts = sparse.csr_array(entries, (len(totals), states))
        room = min(_MOST_POINTS, _STORED_ENTRIES // max(states, model.symbols, actions))
        self.most_points = max(room, 2 * len(totals))

        moves = model.transitions.matrix(states)
        self.moves = [moves[action::actions] for action in range(actions)]
        likelihoods = model.observations.transpose(2, 0, 1).copy()
        pairs, successors = moves.tocoo().coords
        self.tables = Tables(
            pairs, successors, moves.data, likelihoods, self.rewards, self.discount
        )
        self._moves = sparse.block_diag(self.moves, format="csr")
        action, state, symbol = np.nonzero(model.observations * ~model.terminal[:, None])
        self._shows = sparse.csr_array(
            (
                model.observations[action, state, symbol],
                (action * states + state, symbol * states + state),
            ),
            shape=(actions * states, model.symbols * states),
        )
        self._projection = np.random.default_rng(0).random((states, 2)) @ [1, 1j]

    def successors(self, beliefs: Beliefs, actions: np.ndarray) -> Successors:
        """What can follow when each belief takes its action."""
        states, symbols = self.model.states, self.model.symbols
        columns = beliefs.indices + states * actions.repeat(np.diff(beliefs.indptr))
        shape = len(actions), self._moves.shape[0]
        predicted = sparse.csr_array((beliefs.data, columns, beliefs.indptr), shape) @ self._moves
        joint = predicted @ self._shows
        joint.sort_indices()
        symbol, state = np.divmod(joint.indices, states)
        row = np.arange(len(actions)).repeat(np.diff(joint.indptr)) * symbols + symbol
        first = np.flatnonzero(np.diff(row, prepend=-1))
        pointers = np.append(first, len(row))
        mass = np.add.reduceat(joint.data, first)
        posteriors = joint.data / mass.repeat(np.diff(pointers)), state, pointers
        self.budget.spend(8e5 + 60 * joint.nnz)
        pair, symbol = np.divmod(row[first], symbols)
        return Successors(pair, symbol, mass, sparse.csr_array(posteriors, (len(first), states)))

    def at_start(self, values: np.ndarray) -> float:
        """The mean of values at points, of which the first are `starts`."""
        return float(self.start_weights @ values[: len(self.start_weights)])

    def first_states(self, random: np.random.Generator, count: int) -> np.ndarray:
        return random.choice(self.model.states, count, p=self.model.start)

    def with_every_action(self, beliefs: Beliefs) -> Successors:
        """`successors`, where `pair` is belief × actions + action."""
        count, actions = beliefs.shape[0], self.model.actions
        repeated = beliefs[np.arange(count).repeat(actions)]
        return self.successors(repeated, np.tile(np.arange(actions), count))

    @property
    def batch_size(self) -> int:
        """How many beliefs can meet every action at once, within a fixed amount of memory."""
        return max(1, _BATCH_ENTRIES // max(self._shows.nnz, self._moves.shape[0]))

    def batches(self, beliefs: Beliefs) -> Iterator[Beliefs]:
        for first in range(0, beliefs.shape[0], self.batch_size):
            yield beliefs[first : first + self.batch_size]

    def keys(self, beliefs: Beliefs) -> np.ndarray:
        """Complex numbers that are equal for beliefs that differ only by rounding."""
        return np.round(beliefs @ self._projection, 12)


def stacked(*parts: Beliefs) -> Beliefs:
    return sparse.vstack(parts, format="csr")


def largest(priorities: np.ndarray, count: int, above: float = 0.0) -> np.ndarray:
    """The places of at most `count` priorities, the largest first."""
    order = np.argsort(-priorities, kind="stable")[:count]
    return order[priorities[order] > above]


def chain_values(
    moves: sparse.csr_array, rewards: np.ndarray, discount: float, guess: np.ndarray
) -> np.ndarray:
    """Roughly the values of a Markov chain. Callers bound the error by the Bellman residual."""
    system = sparse.eye_array(len(rewards), format="csr") - discount * moves
    if len(rewards) <= _DIRECT_STATES:
        return np.linalg.solve(system.toarray(), rewards)
    return linalg.gmres(system, rewards, guess, rtol=1e-13, restart=40, maxiter=3)[0]


def exact_chain_values(moves: sparse.csr_array, rewards: np.ndarray, discount: float) -> np.ndarray:
    """Iteration is slow on chains that mix slowly, and those are the ones that factorise well."""
    middle = (rewards.max() + rewards.min()) / 2
    centred = rewards - middle
    values = chain_values(moves, centred, discount, np.zeros(len(rewards)))
    system = sparse.eye_array(len(rewards), format="csr") - discount * moves
    if np.abs(system @ values - centred).max() > 1e-9 * np.abs(centred).max():
        values = linalg.spsolve(sparse.csc_matrix(system), centred)
    return values + middle / (1 - discount)


def draw(random: np.random.Generator, probabilities: np.ndarray) -> np.ndarray:
    """One column for each row of weights."""
    thresholds = probabilities.cumsum(1)
    return (random.random((len(thresholds), 1)) * thresholds[:, -1:] >= thresholds).sum(1)
