"""The lower bound: point-based policy iteration on a growing set of beliefs.

Every α-vector is at most the value of some policy, state by state. So the bound holds whichever
beliefs are sampled and whichever vectors are dropped.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from metaopt.bayes.pomdp.backups import backed_up, best_vectors, sweep_work
from metaopt.bayes.pomdp.budget import Budget
from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, chain_values, draw, largest, stacked

_MOST_SWEEPS = 200
_FEWEST_WALKERS, _MOST_WALKERS = 8, 64
# A round cannot be interrupted, so where beliefs are wide it has fewer of them.
_SAMPLED_ENTRIES = 1_000_000
_RANDOM_ACTIONS = 0.1


class _Sweeps(NamedTuple):
    """A controller's evaluation, which can be repeated to get the vectors on the way.

    Attributes:
        results: The node of each resulting vector, by the hash of its bytes.
    """

    vectors: np.ndarray
    actions: np.ndarray
    choices: np.ndarray
    sweeps: int
    results: dict[int, int]


class LowerBound:
    """V(b) ≥ max_i `vectors`[i] · b.

    Attributes:
        actions: The first action of each vector's policy.
        points: The beliefs at which the bound is improved. The first are the starts.
        winners: The best vector at each point.
    """

    def __init__(self, dynamics: Dynamics) -> None:
        self._dynamics = dynamics
        self.actions = np.arange(dynamics.model.actions)
        self.vectors = np.stack([self._repeating(int(action)) for action in self.actions])
        self.points = dynamics.starts
        self._pruned: list[np.ndarray] = []
        self._evaluations: list[_Sweeps] = []
        self.winners, self._values = self.best(self.points)

    def _repeating(self, action: int) -> np.ndarray:
        """At most the value of taking one action for ever."""
        dynamics = self._dynamics
        moves, rewards = dynamics.moves[action], dynamics.rewards[:, action]
        values = chain_values(moves, rewards, dynamics.discount, np.zeros(len(rewards)))
        residual = rewards + dynamics.discount * (moves @ values) - values
        values = np.maximum(values + residual.min() / (1 - dynamics.discount), dynamics.floor)
        return np.where(dynamics.model.terminal, 0.0, values)

    @property
    def at_start(self) -> float:
        return self._dynamics.at_start(self._values)

    def with_pruned(self) -> np.ndarray:
        """`vectors`, and then the latest that were dropped because no point needed them."""
        return np.concatenate([self.vectors, *reversed(self._pruned)])

    def behind(self, vector: np.ndarray, belief: Beliefs, budget: Budget) -> np.ndarray:
        """The vectors that a controller's sweeps passed through, on which `vector` rests there.

        There are none if it came from no sweeps, or if the budget would not cover them.
        """
        dynamics, key = self._dynamics, hash(vector.tobytes())
        source = next((each for each in self._evaluations if key in each.results), None)
        if source is None:
            return self.vectors[:0]
        work = source.sweeps * (1e6 + sweep_work(dynamics, len(source.actions)))
        if not budget.affords(work):
            return self.vectors[:0]
        budget.spend(work)
        visited = [np.array([source.results.pop(key)])]
        while len(visited) < source.sweeps and visited[-1].size:
            following = dynamics.successors(belief, source.actions[visited[-1]])
            arrivals = source.choices[visited[-1][following.pair], following.symbol]
            nodes, row = np.unique(arrivals, return_inverse=True)
            merging = np.ones(len(row)), (row, np.arange(len(row)))
            belief = sparse.csr_array(merging, (len(nodes), len(row))) @ following.beliefs
            visited.append(nodes)
        vectors, found = source.vectors, [self.vectors[:0]]
        for ahead in range(source.sweeps - 1, 0, -1):
            vectors, _ = backed_up(dynamics, vectors, source.actions, source.choices)
            found += [vectors[nodes] for nodes in visited[ahead : ahead + 1]]
        return np.concatenate(found)

    def best(self, beliefs: Beliefs) -> tuple[np.ndarray, np.ndarray]:
        """The best vector at each belief, and the bound there."""
        return best_vectors(self._dynamics, self.vectors, beliefs)

    def improve(self, candidates: Beliefs, room: int, negligible: float) -> None:
        """Back up every point, and the `room` candidates that gain the most by it.

        Args:
            candidates: Beliefs that may join the points.
            room: How many may.
            negligible: A gain of at most this much earns no new vector.
        """
        dynamics, known = self._dynamics, self.points.shape[0]
        began = dynamics.budget.work
        keys, first = np.unique(dynamics.keys(candidates), return_index=True)
        candidates = candidates[first[~np.isin(keys, dynamics.keys(self.points))]]
        points = stacked(self.points, candidates)
        plans = zip(*map(self._best_plans, dynamics.batches(points)), strict=True)
        values, actions, choices = map(np.concatenate, plans)
        gains = values - np.append(self._values, self.best(candidates)[1])

        admitted = known + largest(gains[known:], room, negligible)
        # When the set is full, the oldest points after the starts make way.
        starts = len(dynamics.start_weights)
        excess = max(0, known + len(admitted) - dynamics.most_points)
        kept = np.delete(np.append(np.arange(known), admitted), np.s_[starts : starts + excess])
        self.points = points[kept]
        gaining = kept[gains[kept] > negligible]
        if not gaining.size:
            return
        distinct = np.unique(np.column_stack([actions, choices])[gaining], axis=0)
        vectors, _ = backed_up(dynamics, self.vectors, distinct[:, 0], distinct[:, 1:])
        self._merge(vectors, distinct[:, 0])
        self._follow_controller(work=dynamics.budget.work - began)

    def _best_plans(self, beliefs: Beliefs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The one-step lookahead: its value, its action, and its vector for each observation."""
        dynamics = self._dynamics
        following = dynamics.with_every_action(beliefs)
        choice, value = self.best(following.beliefs)
        q_values = beliefs @ dynamics.rewards
        onward = np.bincount(following.pair, following.mass * value, q_values.size)
        q_values += dynamics.discount * onward.reshape(q_values.shape)
        actions = q_values.argmax(1)
        point, action = np.divmod(following.pair, dynamics.model.actions)
        taken = action == actions[point]
        choices = self._unforeseen()[actions]
        choices[point[taken], following.symbol[taken]] = choice[taken]
        return q_values.max(1), actions, choices

    def _unforeseen(self) -> np.ndarray:
        """[action, observation]: the vector to follow after what a belief held impossible."""
        model = self._dynamics.model
        likelihoods = model.observations.swapaxes(1, 2).reshape(-1, model.states)
        choices = np.zeros(len(likelihoods), np.int32)
        possible = likelihoods.any(1)
        choices[possible] = self.best(sparse.csr_array(likelihoods[possible]))[0]
        return choices.reshape(model.actions, model.symbols)

    def _merge(self, vectors: np.ndarray, actions: np.ndarray) -> None:
        """Add vectors, and keep those that are best at some point."""
        vectors, actions = np.concatenate([self.vectors, vectors]), np.append(self.actions, actions)
        winners, self._values = best_vectors(self._dynamics, vectors, self.points)
        kept, self.winners = np.unique(winners, return_inverse=True)
        self.vectors, self.actions = vectors[kept], actions[kept]
        self._pruned.append(np.delete(vectors, kept, axis=0))
        while sum(map(len, self._pruned)) > self._dynamics.most_points:
            del self._pruned[0]

    def _follow_controller(self, work: float) -> None:
        """Link the vectors into a finite-state controller, and evaluate it for about `work`.

        A sweep of that costs far less than a backup, as it searches for nothing.
        """
        dynamics = self._dynamics
        _, witnesses = np.unique(self.winners, return_index=True)
        choices = self._unforeseen()[self.actions]
        size = dynamics.batch_size * dynamics.model.actions
        for first in range(0, len(witnesses), size):
            part = slice(first, first + size)
            following = dynamics.successors(self.points[witnesses[part]], self.actions[part])
            choices[first + following.pair, following.symbol] = self.best(following.beliefs)[0]
        sweeps = int(np.clip(work / sweep_work(dynamics, len(choices)), 4, _MOST_SWEEPS))
        after, before = backed_up(dynamics, self.vectors, self.actions, choices, sweeps)
        # If every entry rose by at least d, the sweeps to come add at least d γ / (1 − γ).
        rise = max((after - before).min(), 0.0)
        after = after + rise * dynamics.discount / (1 - dynamics.discount)
        results = {hash(vector.tobytes()): node for node, vector in enumerate(after)}
        self._evaluations.append(_Sweeps(self.vectors, self.actions, choices, sweeps, results))
        while sum(len(each.actions) for each in self._evaluations) > dynamics.most_points:
            del self._evaluations[0]
        self._merge(after, self.actions)


class Walkers:
    """Simulated episodes, whose beliefs are the lower bound's candidates.

    They go on from call to call, and restart with probability 1 − γ at each step.
    Half follow the lower bound's policy. A quarter follow the upper bound's first Q-values, and a
    quarter act as if they saw the state, which leads them to distant rewards.
    """

    def __init__(self, dynamics: Dynamics, state_q_values: np.ndarray) -> None:
        self._dynamics, self._q_values = dynamics, state_q_values
        self._random = np.random.default_rng(0)
        width = np.diff(dynamics.starts.indptr).max()
        self._count = int(np.clip(_SAMPLED_ENTRIES // (4 * width), _FEWEST_WALKERS, _MOST_WALKERS))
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
