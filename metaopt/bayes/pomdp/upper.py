"""The upper bound: an MDP whose states are beliefs.

Each posterior of a point is written as a mixture of points. That gives an MDP in which the agent
is told which point was drawn, so its values are upper bounds. Solving it to its fixed point
carries every gain round the model's cycles at once, where a search tree needs many trials.
"""

import numpy as np
from scipy import sparse

from metaopt.bayes.pomdp.blocks import DENSE_STATES
from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, chain_values, largest, stacked
from metaopt.bayes.pomdp.informed import InformedBound
from metaopt.bayes.pomdp.lower import LowerBound
from metaopt.bayes.pomdp.mixtures import mixture_weights

_SWEEPS = 40
_POLICY_ITERATIONS = 4
# With a discount nearer 1, the start would count for nothing in the occupancy.
_OCCUPANCY_DISCOUNT = 0.999


class UpperBound:
    """V(`points`[i]) ≤ `values`[i]. The first points are the starts.

    The MDP has Q[i, a] = constants[i, a] + γ moves[i × actions + a] @ values.

    Attributes:
        occupancy: The discounted visits to each point, under the MDP's greedy policy.
    """

    def __init__(self, dynamics: Dynamics, informed: InformedBound) -> None:
        self._dynamics, self._informed = dynamics, informed
        model = dynamics.model
        self.points = sparse.csr_array((0, model.states))
        self.values, self.occupancy, self._due = np.zeros((3, 0))
        self._constants, self._moves = np.zeros((0, model.actions)), sparse.csr_array((0, 0))
        self._places: dict[complex, int] = {}
        first = dynamics.starts
        if model.states <= DENSE_STATES:  # The corners' values then improve with the rest.
            others = np.eye(model.states)[~model.terminal & (first.toarray().max(0) < 1)]
            first = stacked(first, sparse.csr_array(others))
        self._add(first, np.full(first.shape[0], np.inf), np.ones(first.shape[0]))

    @property
    def at_start(self) -> float:
        return self._dynamics.at_start(self.values)

    def improve(self, lower: LowerBound, refreshed: int, room: int, negligible: float) -> None:
        """Renew the mixtures of some points, add points where those are loose, and solve.

        Args:
            lower: Rules out actions, and shows where a mixture is loose.
            refreshed: How many points to renew. They take turns, by their share of the gap.
            room: About how many points to add.
            negligible: A Bellman error that does not matter.
        """
        floors = lower.best(self.points)[1]
        self._due += self.occupancy * np.maximum(self.values - floors, 0)
        chosen = largest(self._due, min(refreshed, self._dynamics.batch_size))
        self._due[chosen] = 0
        for more in (room, room // 2, 0):
            known = len(self.values)
            more = min(more, self._dynamics.most_points - known, self._dynamics.batch_size)
            self._refresh(chosen, lower, floors, more, negligible)
            chosen = np.arange(known, len(self.values))
            if not chosen.size:
                break
            floors = np.append(floors, lower.best(self.points[chosen])[1])
        self._solve(negligible)
        self._update_occupancy()

    def _add(self, beliefs: Beliefs, bounds: np.ndarray, occupancy: np.ndarray) -> None:
        for place, key in enumerate(self._dynamics.keys(beliefs).tolist(), len(self.values)):
            self._places[key] = place
        q_values = self._informed.q_values(beliefs)
        self.points = stacked(self.points, beliefs)
        self.values = np.append(self.values, np.minimum(bounds, q_values.max(1)))
        self.occupancy = np.append(self.occupancy, occupancy)
        self._due = np.append(self._due, np.zeros(len(bounds)))
        self._constants = np.concatenate([self._constants, q_values])
        self._moves.resize((self._constants.size, len(self.values)))

    def _q_values(self, values: np.ndarray) -> np.ndarray:
        self._dynamics.budget.spend(3e4 + 2 * self._moves.nnz + 10 * self._constants.size)
        onward = (self._moves @ values).reshape(self._constants.shape)
        return self._constants + self._dynamics.discount * onward

    def _remainder(self, beliefs: Beliefs, weights: sparse.csr_array) -> np.ndarray:
        """V(belief) ≤ weights @ values + this, for any weights that are not negative."""
        rest = beliefs - weights @ self.points
        lacking = rest.maximum(0)
        excess = (lacking - rest).sum(1)
        self._dynamics.budget.spend(1e6 + 60 * beliefs.nnz)
        return (lacking @ self._informed.state_q_values).max(1) - self._dynamics.floor * excess

    def _interpolate(self, beliefs: Beliefs) -> tuple[sparse.csr_array, np.ndarray]:
        """The best weights and remainders found, which may be the informed bound alone."""
        gains = self.points @ self._informed.state_q_values.max(1) - self.values
        # A hair of gain for every point, so that mixtures prefer values that can still fall.
        gains += 1e-10 * np.abs(self.values).max()
        weights = mixture_weights(self._dynamics, beliefs, self.points, gains)
        remainder, informed = self._remainder(beliefs, weights), self._informed.q_values(beliefs)
        mixed = weights @ self.values + remainder <= informed.max(1)
        return _only(mixed, weights), np.where(mixed, remainder, informed.max(1))

    def _refresh(
        self,
        chosen: np.ndarray,
        lower: LowerBound,
        floors: np.ndarray,
        room: int,
        negligible: float,
    ) -> None:
        """Rewrite the MDP's rows for the chosen points, with up to `room` posteriors as points."""
        dynamics = self._dynamics
        hopeful = self._q_values(self.values)[chosen] > floors[chosen, None]
        owner, action = np.nonzero(hopeful)
        point = chosen[owner]
        following = dynamics.successors(self.points[point], action)
        keys, first, which = np.unique(
            dynamics.keys(following.beliefs), return_index=True, return_inverse=True
        )
        beliefs = following.beliefs[first]
        reaching = sparse.csr_array(
            (following.mass, (following.pair, which)), (len(point), len(first))
        )
        weights, remainder = self._interpolate(beliefs)
        bounds = weights @ self.values + remainder
        rewards = (self.points[chosen] @ dynamics.rewards)[owner, action]

        q_values = np.full(hopeful.shape, -np.inf)
        q_values[owner, action] = rewards + dynamics.discount * (reaching @ bounds)
        visits = (self.occupancy[point] * (q_values.argmax(1)[owner] == action)) @ reaching
        # The gap at the start is the sum over visits of these errors and of the lower bound's.
        looseness = weights @ floors + remainder - lower.best(beliefs)[1]
        unknown = (self._find(keys) < 0) & (looseness > negligible)
        added = largest(np.where(unknown, visits * looseness, 0), room)
        self._add(beliefs[added], bounds[added], visits[added])

        # A posterior that is a point leads to that point, so that the search goes on from it.
        places = self._find(keys)
        matched = np.flatnonzero(places >= 0)
        self.values[places[matched]] = np.minimum(self.values[places[matched]], bounds[matched])
        shape = len(keys), len(self.values)
        exact = sparse.csr_array((np.ones(len(matched)), (matched, places[matched])), shape)
        remainder[matched] = self._remainder(beliefs[matched], exact[matched])
        weights.resize(shape)
        self._constants[point, action] = rewards + dynamics.discount * (reaching @ remainder)
        self._replace_moves(
            point * dynamics.model.actions + action, reaching @ (_only(places < 0, weights) + exact)
        )

    def _find(self, keys: np.ndarray) -> np.ndarray:
        return np.array([self._places.get(key, -1) for key in keys.tolist()], int)

    def _replace_moves(self, rows: np.ndarray, moves: sparse.csr_array) -> None:
        order = np.arange(self._constants.size)
        order[rows] = len(order) + np.arange(len(rows))
        self._moves = stacked(self._moves, moves)[order]
        self._dynamics.budget.spend(2e6 + 10 * self._moves.nnz)

    def _greedy_rows(self, q_values: np.ndarray) -> np.ndarray:
        return np.arange(len(q_values)) * q_values.shape[1] + q_values.argmax(1)

    def _solve(self, negligible: float) -> None:
        """Value iteration from above, each step of which is a bound; then policy iteration."""
        for _ in range(_SWEEPS):
            before = self.values
            self.values = np.minimum(before, self._q_values(before).max(1))
            if (before - self.values).max() <= negligible:
                return
        discount, guess = self._dynamics.discount, self.values
        if discount**_SWEEPS < 0.2:
            return
        for _ in range(_POLICY_ITERATIONS):
            rows = self._greedy_rows(self._q_values(guess))
            guess = chain_values(self._moves[rows], self._constants.ravel()[rows], discount, guess)
            self._dynamics.budget.spend(1e7 + 100 * (self._moves.nnz + 40 * len(rows)))
            residual = np.minimum(self.values, self._q_values(guess).max(1)) - guess
            self.values = np.minimum(self.values, guess + max(residual.max(), 0) / (1 - discount))
            if residual.max() <= negligible:
                return

    def _update_occupancy(self) -> None:
        arrivals = self._moves[self._greedy_rows(self._q_values(self.values))].T
        discount = min(self._dynamics.discount, _OCCUPANCY_DISCOUNT)
        weights = self._dynamics.start_weights
        for _ in range(_SWEEPS):
            self.occupancy = discount * (arrivals @ self.occupancy)
            self.occupancy[: len(weights)] += weights
        self._dynamics.budget.spend(_SWEEPS * (3e4 + 2 * arrivals.nnz))


def _only(rows: np.ndarray, matrix: sparse.csr_array) -> sparse.csr_array:
    """The matrix with its other rows set to 0."""
    return sparse.csr_array(sparse.diags_array(rows.astype(float)) @ matrix)
