"""Simulated episodes, whose beliefs are the lower bound's candidates."""

import numpy as np

from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, draw, stacked
from metaopt.bayes.pomdp.lower import LowerBound

_FEWEST, _MOST = 8, 64
# A round cannot be interrupted, so where beliefs are wide it has fewer of them.
_SAMPLED_ENTRIES = 1_000_000
_RANDOM_ACTIONS = 0.1


class Walkers:
    """Episodes that go on from call to call, and restart with probability 1 − γ at each step.

    Half follow the lower bound's policy. A quarter follow the upper bound's first Q-values, and a
    quarter act as if they saw the state, which leads them to distant rewards.
    """

    def __init__(self, dynamics: Dynamics, state_q_values: np.ndarray) -> None:
        self._dynamics, self._q_values = dynamics, state_q_values
        self._random = np.random.default_rng(0)
        width = np.diff(dynamics.starts.indptr).max()
        self._count = int(np.clip(_SAMPLED_ENTRIES // (4 * width), _FEWEST, _MOST))
        self._states = dynamics.first_states(self._random, self._count)
        self._beliefs = dynamics.starts[dynamics.start_of[self._states]]

    def sample(self, lower: LowerBound, count: int) -> Beliefs:
        """About the next `count` beliefs, or fewer if they are wide."""
        steps, entries = [], 0
        while count > 0 and entries < _SAMPLED_ENTRIES:
            steps.append(self._step(lower))
            count, entries = count - self._count, entries + steps[-1].nnz
        return stacked(*steps)

    def _step(self, lower: LowerBound) -> Beliefs:
        dynamics, model, states = self._dynamics, self._dynamics.model, self._states
        count = self._count
        walker = np.arange(count)
        actions = np.select(
            [self._random.random(count) < _RANDOM_ACTIONS, walker % 4 == 0, walker % 4 == 1],
            [
                self._random.integers(model.actions, size=count),
                self._q_values[states].argmax(1),
                (self._beliefs @ self._q_values).argmax(1),
            ],
            lower.actions[lower.best(self._beliefs)[0]],
        )
        move = draw(self._random, model.transitions.probabilities[states, actions])
        states = model.transitions.columns[states, actions, move]
        symbols = draw(self._random, model.observations[actions, states])

        following = dynamics.successors(self._beliefs, actions)
        rows = np.full(count, -1)  # Into the successors, and then the starts.
        shown = np.flatnonzero(following.symbol == symbols[following.pair])
        rows[following.pair[shown]] = shown
        ended = model.terminal[states] | (self._random.random(count) > dynamics.discount)
        ended |= rows < 0
        self._states = np.where(ended, dynamics.first_states(self._random, count), states)
        rows[ended] = len(following.mass) + dynamics.start_of[self._states[ended]]
        self._beliefs = stacked(following.beliefs, dynamics.starts)[rows]
        return self._beliefs
