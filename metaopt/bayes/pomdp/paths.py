"""Find the α-vectors that the lookahead needs along its own paths.

A vector's value rests on the vectors that were its successors. The solver keeps only those that are
best at a sampled belief, and an agent that lacks one of the others may not earn the lower bound.
"""

from typing import NamedTuple

import numpy as np

from metaopt.bayes.pomdp.budget import Budget
from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, largest
from metaopt.bayes.pomdp.lower import LowerBound

_WIDTH = 256
_NEGLIGIBLE_WEIGHT = 1e-9
_MOST_SCORES = 4_000_000


class Needed(NamedTuple):
    """What following the paths has found.

    Attributes:
        vectors: The lower bound's own vectors, and then those that it had dropped.
        places: Those of the vectors that are best somewhere on the paths.
        complete: Whether every path was followed until it ended or repeated.
    """

    vectors: np.ndarray
    places: np.ndarray
    complete: bool


def needed_vectors(
    dynamics: Dynamics, lower: LowerBound, budget: Budget, negligible: float
) -> Needed:
    """Follow the lookahead from the start, breadth first, while the budget lasts.

    Args:
        negligible: A loss to the bound that does not matter.
    """
    beliefs, weights, table = dynamics.starts, dynamics.start_weights, lower.with_pruned().T.copy()
    actions, seen = dynamics.model.actions, set(dynamics.keys(beliefs).tolist())
    found, complete = [_best(beliefs, table)[0]], True
    while len(weights):
        kept = largest(weights, min(_WIDTH, dynamics.batch_size))
        complete &= len(kept) == len(weights)
        beliefs, weights = beliefs[kept], weights[kept]
        following = dynamics.with_every_action(beliefs)
        work = 5e5 + following.beliefs.nnz * (60 + 0.5 * table.shape[1])
        if not budget.affords(work):
            break
        budget.spend(work)
        choice, value = _best(following.beliefs, table)
        onward = np.bincount(following.pair, following.mass * value, len(weights) * actions)
        q_values = beliefs @ dynamics.rewards + dynamics.discount * onward.reshape(-1, actions)
        best = q_values.max(1, keepdims=True)

        winners, bounds = _best(beliefs, table)
        short = largest(weights * (bounds - best[:, 0]), _WIDTH, negligible)
        lost = [lower.behind(table[:, winners[i]], beliefs[[i]], budget).T for i in short]
        if any(part.size for part in lost):
            table = np.ascontiguousarray(np.concatenate([table, *lost], axis=1))
            budget.spend(table.size)
            continue

        taken = np.flatnonzero((q_values >= best - 1e-12 * np.abs(best)).ravel()[following.pair])
        found.append(choice[taken])
        arriving = (dynamics.discount * weights[following.pair // actions] * following.mass)[taken]
        keys, first, which = np.unique(
            dynamics.keys(following.beliefs)[taken], return_index=True, return_inverse=True
        )
        weights = np.bincount(which, arriving)
        new = np.array([key not in seen for key in keys.tolist()], bool)
        new &= weights > _NEGLIGIBLE_WEIGHT
        seen.update(keys[new].tolist())
        beliefs, weights = following.beliefs[taken[first[new]]], weights[new]
    return Needed(table.T, np.unique(np.concatenate(found)), complete and not len(weights))


def _best(beliefs: Beliefs, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best column of `table` [state, vector] at each belief, and its value."""
    choices, values = np.zeros(beliefs.shape[0], int), np.zeros(beliefs.shape[0])
    size = max(1, _MOST_SCORES // table.shape[1])
    for first in range(0, len(values), size):
        scores = beliefs[first : first + size] @ table
        choices[first : first + size] = scores.argmax(1)
        values[first : first + size] = scores.max(1)
    return choices, values
