"""Search for the best policy that maps the latest observation to a distribution of actions.

The problem is NP-hard, so this is a local search from several starts, on the exact model.
"""

import numpy as np
from scipy import sparse

from metaopt.bayes.pomdp.budget import Budget
from metaopt.bayes.pomdp.dynamics import exact_chain_values
from metaopt.envs.pomdp.model import Pomdp

_STEPS = 150
_SWEEPS = 8
_MOST_STARTS = 32
_WORK = 1e9


def best_memoryless(model: Pomdp, seconds: float | None = None) -> tuple[np.ndarray, float]:
    """The best policy found, and its discounted return.

    The policy is [observation, action], with last rows for the first symbols. It may be random,
    which can be better than every deterministic one (Singh et al. 1994).
    """
    problem = _Problem(model)
    starts = int(np.clip(_WORK / (_STEPS * _SWEEPS * problem.size), 2, _MOST_STARTS))
    soft = problem.climb(starts, Budget(seconds, work=4 * _WORK))
    hard = np.eye(model.actions)[soft.argmax(-1)]
    policies = np.concatenate([hard, soft])
    values = [problem.value(policy) for policy in policies]
    return policies[np.argmax(values)], max(values)


def memoryless_value(model: Pomdp, policy: np.ndarray) -> float:
    """The discounted return of a policy [observation, action]."""
    return _Problem(model).value(policy)


class _Problem:
    """Arrays over (state, action) pairs have the searches along their last axis."""

    def __init__(self, model: Pomdp) -> None:
        self._model = model
        states, actions = model.states, model.actions
        moves = model.transitions.matrix(states).tocoo()
        columns = moves.row % actions * states + moves.col
        self._moves = sparse.csr_array((moves.data, (moves.row, columns)), (states * actions,) * 2)
        self._shows = sparse.csr_array(model.observations.reshape(-1, model.symbols))
        first = model.start, (model.first_symbols - model.symbols, np.arange(states))
        self._begins = sparse.csr_array(first)  # [first symbol, state]
        self.size = self._moves.nnz + states * actions**2 * 4 + self._shows.nnz * actions / _SWEEPS

    def climb(self, starts: int, budget: Budget) -> np.ndarray:
        """Exponentiated gradient ascent, while values and visits track the moving policies."""
        model, discount = self._model, self._model.discount
        states, actions, symbols = model.states, model.actions, model.symbols
        logits = np.random.default_rng(0).normal(size=(model.all_symbols, actions, starts))
        logits *= np.linspace(0, 2, starts)
        q_values, visits = np.zeros((2, states, actions, starts))
        backwards = self._moves.T.tocsr()
        # A shift of the rewards would swamp the gradient until the values had caught up with it.
        rewards = model.expected_rewards - np.clip(0, *np.quantile(model.expected_rewards, [0, 1]))
        for step in range(_STEPS):
            policies = np.exp(logits - logits.max(1, keepdims=True))
            policies /= policies.sum(1, keepdims=True)
            # [last action, state, action, search]
            acting = self._shows @ policies[:symbols].reshape(symbols, -1)
            acting = acting.reshape(actions, states, actions, starts)
            entering = self._begins.T @ policies[symbols:].reshape(-1, actions * starts)
            for _ in range(_SWEEPS):
                onward = np.einsum("psan,san->psn", acting, q_values).reshape(-1, starts)
                onward = (self._moves @ onward).reshape(q_values.shape)
                q_values = rewards[..., None] + discount * onward
                arrivals = (backwards @ visits.reshape(-1, starts)).reshape(actions, states, starts)
                visits = discount * np.einsum("psan,psn->san", acting, arrivals)
                visits += entering.reshape(visits.shape)
            flows = (arrivals[:, :, None] * q_values).reshape(actions * states, -1)
            gradient = np.concatenate(
                [
                    (self._shows.T @ flows).reshape(symbols, actions, starts),
                    (self._begins @ q_values.reshape(states, -1)).reshape(-1, actions, starts),
                ]
            )
            # Each observation takes a step of one size, however rare it is or small the rewards.
            gradient -= (policies * gradient).sum(1, keepdims=True)
            spread = np.abs(gradient).max(1, keepdims=True)
            budget.spend(_SWEEPS * self.size * starts)
            if (done := max(step / _STEPS, budget.used)) >= 1:
                break
            logits += 0.5 * (1 - done) * gradient / np.where(spread > 0, spread, 1)
        return policies.transpose(2, 0, 1)

    def value(self, policy: np.ndarray) -> float:
        model = self._model
        states, actions = model.states, model.actions
        acting = self._shows @ policy[: model.symbols]
        pairs = np.tile(np.arange(states * actions), actions)
        pointers = np.arange(0, acting.size + 1, actions)
        choosing = sparse.csr_array((acting.ravel(), pairs, pointers), self._moves.shape)
        rewards = model.expected_rewards.ravel()
        q_values = exact_chain_values(self._moves @ choosing, rewards, model.discount)
        first = self._begins @ q_values.reshape(states, actions)
        return float((first * policy[model.symbols :]).sum())
