"""The dynamic program over memories (eq. 8 to 10), and what its policy really loses (eq. 13)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from metaopt.bounds.abstractions import Abstraction, reachable
from metaopt.envs import tables
from metaopt.envs.finite_mdp import FiniteMDP, regrets, solve, solver
from metaopt.types import Array

_DIRECT_PAIRS = 500


@solver
def ais_q(update: Array, transitions: Array, rewards: Array, discount: float) -> Array:
    """Q̂ [Z, A] of eq. 8 and 9, for f̂ [Z, S, A], P̂ [Z, A, S] and r̂ [Z, A]."""
    return solve(_between_memories(update, transitions), rewards, discount)


@solver
def ais_policy(
    update: Array, transitions: Array, rewards: Array, discount: float, q: Array
) -> Array:
    """The greedy action [Z] for `ais_q`'s result; the first one where several tie."""
    return regrets(_between_memories(update, transitions), rewards, discount, q).argmin(-1)


def _between_memories(update: Array, transitions: Array) -> Array:
    memories, actions, _ = transitions.shape
    index = jnp.arange(memories)[:, None, None], jnp.arange(actions)[:, None], update.swapaxes(1, 2)
    return jnp.zeros((memories, actions, memories)).at[index].add(transitions)


def value_losses(mdp: FiniteMDP, abstraction: Abstraction, policy: Any) -> np.ndarray:
    """V*(s) - V^π(s, z), [states, memories], for action probabilities [memories, actions].

    Pairs that cannot occur hold NaN, so the true gap Δ is the `nanmax`. The loss is solved for
    as the discounted sum of regrets on the product chain, which subtracts no large values.
    """
    axes = ("memories", abstraction.memories), ("actions", mdp.actions)
    policy = tables.distributions("policy", policy, axes)
    pairs = reachable(mdp, abstraction)
    states, memories = np.nonzero(pairs)
    size = len(states)
    number = np.cumsum(pairs, dtype=np.int32).reshape(pairs.shape) - 1
    system = sparse.eye_array(size, format="csr")
    for action in range(mdp.actions):
        chance = sparse.diags_array(policy[memories, action])
        moves = (chance @ sparse.csr_array(mdp.transitions[:, action])[states]).tocoo()
        targets = number[moves.col, abstraction.update[memories[moves.row], moves.col, action]]
        system -= mdp.discount * sparse.csr_array((moves.data, (moves.row, targets)), (size, size))
    regret = (mdp.regrets[states] * policy[memories]).sum(-1)
    losses = np.full(pairs.shape, np.nan)
    losses[pairs] = np.maximum(_solve(system, regret), 0)
    return losses


def _solve(system: sparse.csr_array, right: np.ndarray) -> np.ndarray:
    # A chain that mixes fast fills its LU factors but suits GMRES, and a slow one the reverse.
    if len(right) > _DIRECT_PAIRS:
        solution, _ = linalg.gmres(system, right, rtol=1e-14, restart=60, maxiter=5)
        # Its errors are relative to the largest loss, and must not drown the smallest.
        smallest = right[right > 0].min(initial=np.inf)
        allowed = min(1e-13 * np.abs(solution).max(), 1e-4 * smallest)
        if np.abs(system @ solution - right).max() <= allowed:
            return solution
    # The diagonal dominates, and row exchanges would mix pairs that never meet.
    return linalg.splu(system.tocsc(), diag_pivot_thresh=0).solve(right)
