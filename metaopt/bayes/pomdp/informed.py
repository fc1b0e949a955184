"""First upper bounds: the values of agents that are told the state, late.

With no delay that is QMDP. A delay of one step gives the fast informed bound (Hauskrecht 2000),
and one of two steps the tighter informed bound (Krale et al. 2025).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, stacked

_MOST_ENTRIES = 10_000_000
_MOST_ITERATIONS = 5_000
_SHARE_OF_BUDGET = 0.15
_TOLERANCE = 1e-7


class _Problem(NamedTuple):
    """Q[i, a] = rewards[i, a] + γ Σ_r max_a′ (weights[r] @ Q)[a′], over the rows r of (i, a).

    Attributes:
        owners: For each row, i × actions + a.
        ceiling: No value is higher.
    """

    rewards: np.ndarray
    weights: sparse.csr_array
    owners: np.ndarray
    ceiling: float


def _fixed_point(dynamics: Dynamics, problem: _Problem, q_values: np.ndarray) -> np.ndarray:
    """An upper bound on the problem's solution, however early the iteration stops."""
    budget, discount = dynamics.budget, dynamics.discount
    deadline = budget.used + _SHARE_OF_BUDGET
    for _ in range(_MOST_ITERATIONS):
        # With the actions first, the maximum runs along whole rows.
        best = np.ascontiguousarray((problem.weights @ q_values).T).max(0)
        onward = np.bincount(problem.owners, best, q_values.size).reshape(q_values.shape)
        before, q_values = q_values, problem.rewards + discount * onward
        change = q_values - before
        if dynamics.model.terminal.any():
            change = np.append(change, 0.0)
        budget.spend(3e4 + (problem.weights.nnz + 3 * len(best)) * q_values.shape[1])
        error = np.ptp(change) * discount / (1 - discount)
        if error <= _TOLERANCE * np.abs(q_values).max() or budget.used > deadline:
            break
    # If no entry rose by more than d, the iterations to come add at most d γ / (1 − γ).
    return np.minimum(q_values + change.max() * discount / (1 - discount), problem.ceiling)


def mdp_q_values(dynamics: Dynamics) -> np.ndarray:
    """[state, action]: at least the Q-values of an agent that sees the state."""
    return _seeing_the_state(dynamics, dynamics.rewards, dynamics.ceiling)


def worst_values(dynamics: Dynamics) -> np.ndarray:
    """[state]: no policy is worth less."""
    return -_seeing_the_state(dynamics, -dynamics.rewards, -dynamics.floor).max(1)


def _seeing_the_state(dynamics: Dynamics, rewards: np.ndarray, ceiling: float) -> np.ndarray:
    tables, count = dynamics.tables, len(dynamics.tables.pairs)
    entries = tables.probabilities, tables.successors, np.arange(count + 1)
    weights = sparse.csr_array(entries, (count, dynamics.model.states))
    problem = _Problem(rewards, weights, tables.pairs, ceiling)
    return _fixed_point(dynamics, problem, np.zeros_like(rewards))


class InformedBound:
    """The tightest of the three bounds whose tables fit.

    Attributes:
        state_q_values: [state, action]. V(b) ≤ max_a (b @ state_q_values)[a].
    """

    def __init__(self, dynamics: Dynamics) -> None:
        self._dynamics = dynamics
        self._delayed: np.ndarray | None = None
        self.state_q_values = mdp_q_values(dynamics)
        model = dynamics.model
        shown = (model.observations > 0).sum(-1)
        outcomes = sum(((moves > 0) @ shown[a]).sum() for a, moves in enumerate(dynamics.moves))
        if outcomes > _MOST_ENTRIES:
            return
        corners = sparse.eye_array(model.states, format="csr")
        following = dynamics.with_every_action(corners)
        weights = sparse.diags_array(following.mass) @ following.beliefs
        problem = _Problem(dynamics.rewards, weights.tocsr(), following.pair, dynamics.ceiling)
        found = _fixed_point(dynamics, problem, self.state_q_values)
        self.state_q_values = np.minimum(self.state_q_values, found)

        _, first, which = np.unique(
            dynamics.keys(following.beliefs), return_index=True, return_inverse=True
        )
        points = following.beliefs[first]
        state, action = np.divmod(following.pair, model.actions)
        outcome = action * model.symbols + following.symbol
        entries = (points > 0).sum(0) @ np.bincount(state, minlength=model.states)
        table_size = model.states * model.actions**2 * model.symbols
        if not len(first) or max(entries, table_size) > _MOST_ENTRIES:
            return
        problem = self._two_step_problem(points, state, outcome, which, following.mass)
        q_values = _fixed_point(dynamics, problem, points @ self.state_q_values)
        delayed = np.zeros((model.states, model.actions, model.actions * model.symbols))
        delayed[state, :, outcome] = following.mass[:, None] * q_values[which]
        self._delayed = delayed.reshape(model.states, -1)
        self.state_q_values = self.q_values(corners)

    def _two_step_problem(
        self,
        points: Beliefs,
        state: np.ndarray,
        outcome: np.ndarray,
        point: np.ndarray,
        mass: np.ndarray,
    ) -> _Problem:
        """`points` are the beliefs one step after a known state.

        From `state`[k], the action and observation `outcome`[k] lead to `point`[k] with
        probability `mass`[k]. Any posterior is then a mixture of the points.
        """
        model, columns = self._dynamics.model, points.tocsc()
        order = np.argsort(outcome, kind="stable")
        weights, owners = [], []
        for group in np.split(order, np.flatnonzero(np.diff(outcome[order])) + 1):
            places = np.arange(len(group)), point[group]
            arriving = sparse.csr_array((mass[group], places), (len(group), points.shape[0]))
            mixtures = columns[:, state[group]].tocsr() @ arriving
            possible = np.flatnonzero(np.diff(mixtures.indptr))
            weights.append(mixtures[possible])
            owners.append(possible * model.actions + outcome[group[0]] // model.symbols)
        rewards, ceiling = points @ self._dynamics.rewards, self._dynamics.ceiling
        return _Problem(rewards, stacked(*weights), np.concatenate(owners), ceiling)

    def q_values(self, beliefs: Beliefs) -> np.ndarray:
        """[belief, action]."""
        bound = beliefs @ self.state_q_values
        if self._delayed is None:
            return bound
        dynamics, model = self._dynamics, self._dynamics.model
        onward, size = np.zeros_like(bound), max(1, 2**20 // self._delayed.shape[1])
        for first in range(0, len(bound), size):
            table = beliefs[first : first + size] @ self._delayed
            table = table.reshape(-1, model.actions, model.actions, model.symbols)
            onward[first : first + size] = table.max(1).sum(-1)
        dynamics.budget.spend((0.4 * beliefs.nnz + 2 * len(bound)) * self._delayed.shape[1])
        return np.minimum(bound, beliefs @ dynamics.rewards + dynamics.discount * onward)
