"""Estimate QMDP's value by simulation on sparse beliefs, within a budget."""

import math

import numpy as np

from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, draw
from metaopt.bayes.pomdp.informed import mdp_q_values

_BATCHES = (20, 80, 400)
_VECTORS = 256
_LAST_WEIGHT = 1e-4


def qmdp_returns(dynamics: Dynamics, vectors: np.ndarray) -> np.ndarray:
    """The estimate from each of as many episodes as the budget allows, which may be none.

    An estimate is V̂ at the start less the sum of V̂ − Q̂, which has little noise. Its mean does
    not depend on V̂, so a few of the `vectors` will do.
    """
    q_values, table = mdp_q_values(dynamics), vectors[:_VECTORS].T.copy()
    random, found = np.random.default_rng(0), np.zeros(0)
    for size in _BATCHES:
        count = min(size, max(dynamics.batch_size * dynamics.model.actions, 2))
        if (losses := _losses(dynamics, q_values, table, random, count)) is None:
            break
        found = np.append(found, losses)
    return dynamics.at_start(_values(dynamics.starts, table)) - found


def _values(beliefs: Beliefs, table: np.ndarray) -> np.ndarray:
    return (beliefs @ table).max(1)


def _losses(
    dynamics: Dynamics,
    q_values: np.ndarray,
    table: np.ndarray,
    random: np.random.Generator,
    count: int,
) -> np.ndarray | None:
    """None if the budget ends before the episodes do."""
    budget, discount = dynamics.budget, dynamics.discount
    steps = math.ceil(math.log(_LAST_WEIGHT, discount)) if discount else 1
    advantages = q_values - q_values.max(1, keepdims=True)
    tie = 1e-9 * np.abs(advantages).max()
    beliefs = dynamics.starts[dynamics.start_of[dynamics.first_states(random, count)]]
    values, losses, running = _values(beliefs, table), np.zeros(count), np.arange(count)
    for step in range(steps):
        scores = beliefs @ advantages
        actions = draw(random, scores >= scores.max(1, keepdims=True) - tie)
        following = dynamics.successors(beliefs, actions)
        if not budget.affords(work := 0.5 * following.beliefs.nnz * table.shape[1]):
            return None
        budget.spend(work)
        later = _values(following.beliefs, table)
        rewards = (beliefs @ dynamics.rewards)[np.arange(len(actions)), actions]
        onward = np.bincount(following.pair, following.mass * later, len(actions))
        losses[running] += discount**step * (values - rewards - discount * onward)

        # A draw beyond the mass of an episode's observations is its termination.
        totals = np.append(0, following.mass.cumsum())
        edges = np.searchsorted(following.pair, np.arange(len(actions) + 1))
        drawn = np.searchsorted(totals, totals[edges[:-1]] + random.random(len(actions)), "right")
        goes_on = drawn <= edges[1:]
        running, rows = running[goes_on], drawn[goes_on] - 1
        if not running.size:
            break
        beliefs, values = following.beliefs[rows], later[rows]
    return losses
