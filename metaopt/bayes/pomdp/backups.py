"""The compiled parts of a point-based backup (Pineau et al. 2003), in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.bayes.pomdp.blocks import blocks, padded, rounded_up
from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics, Tables
from metaopt.bayes.solving import in_float64
from metaopt.types import Array

_BLOCK_HEIGHT = 256
# Loops run over as many tiles as are filled, so arrays can come in few sizes with much padding.
_TILE = 64


def argmax(scores: Array) -> tuple[Array, Array]:
    """The first largest score along the last axis: its place, and itself."""
    # On a CPU, two plain reductions are several times faster than `jnp.argmax`.
    best, count = scores.max(-1), scores.shape[-1]
    numbers = jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
    places = jnp.where(scores == best[..., None], numbers, count - 1)
    return places.min(-1), best


def _tiles(count: int) -> int:
    return -(-count // _TILE)


def _room_for(count: int) -> int:
    return rounded_up(count, 2 * _TILE, factor=4)


@jax.jit
def _best(beliefs: Array, vectors: Array, count: Array) -> tuple[Array, Array]:
    def compare(tile: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        first = tile * _TILE
        scores = beliefs @ jax.lax.dynamic_slice_in_dim(vectors, first, _TILE).T
        filled = first + jnp.arange(_TILE, dtype=jnp.int32) < count
        choice, value = argmax(jnp.where(filled[None], scores, -jnp.inf))
        return jnp.where(value > so_far[1], first + choice, so_far[0]), jnp.fmax(value, so_far[1])

    none = jnp.zeros(len(beliefs), jnp.int32), jnp.full(len(beliefs), -jnp.inf, beliefs.dtype)
    return jax.lax.fori_loop(np.int32(0), -(-count // _TILE), compare, none)


def best_vectors(
    dynamics: Dynamics, vectors: np.ndarray, beliefs: Beliefs
) -> tuple[np.ndarray, np.ndarray]:
    """For each belief, which of `vectors` [vector, state] is best there, and its value."""
    choices, values = np.zeros(beliefs.shape[0], np.int32), np.zeros(beliefs.shape[0])
    count, states, table = len(vectors), np.zeros(0), vectors
    for block in blocks(beliefs, _BLOCK_HEIGHT):
        width, filled = block.beliefs.shape[1], len(block.rows)
        if not np.array_equal(block.states, states):
            states, table = block.states, padded(vectors[:, block.states], _room_for(count), width)
            dynamics.budget.spend(3 * table.size)
        choice, value = in_float64(_best, block.beliefs, table, np.int32(count))
        choices[block.rows], values[block.rows] = choice[:filled], value[:filled]
        dynamics.budget.spend(4e5 + _BLOCK_HEIGHT * _TILE * _tiles(count) * (1.5 + 0.08 * width))
    return choices, values


def _backup(tables: Tables, vectors: Array, actions: Array, choices: Array) -> Array:
    """α′(s) = r(s, a) + γ Σ_s′ T(s, a, s′) Σ_o O(a, s′, o) α_choice(o)(s′), for each plan."""

    def add(symbol: Array, total: Array) -> Array:
        return total + tables.likelihoods[symbol][actions] * vectors[choices[:, symbol]]

    nothing = jnp.zeros((len(actions), vectors.shape[1]), vectors.dtype)
    arriving = jax.lax.fori_loop(0, choices.shape[1], add, nothing)
    # Every action is applied to every plan, as whole rows are faster than picking entries.
    flows = tables.probabilities[:, None] * arriving.T[tables.successors]
    onward = jax.ops.segment_sum(flows, tables.pairs, tables.rewards.size, indices_are_sorted=True)
    q_values = tables.rewards[..., None] + tables.discount * onward.reshape(
        *tables.rewards.shape, -1
    )
    return jnp.take_along_axis(q_values, actions[None, None], axis=1)[:, 0].T


@jax.jit
def _sweeps(
    tables: Tables, vectors: Array, actions: Array, choices: Array, tiles: Array, sweeps: Array
) -> tuple[Array, Array]:
    def sweep(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        def write(tile: Array, after: Array) -> Array:
            rows = _backup(tables, pair[0], actions[tile], choices[tile])
            return jax.lax.dynamic_update_slice_in_dim(after, rows, tile * _TILE, axis=0)

        return jax.lax.fori_loop(0, tiles, write, pair[1]), pair[0]

    return jax.lax.fori_loop(0, sweeps, sweep, (vectors, vectors))


def sweep_work(dynamics: Dynamics, plans: int) -> float:
    model, moves = dynamics.model, dynamics.tables.probabilities.size
    each = model.states * (model.symbols + 2 * model.actions) + moves
    return _tiles(plans) * (2e4 + _TILE * each) + _room_for(plans) * model.states


def backed_up(
    dynamics: Dynamics,
    vectors: np.ndarray,
    actions: np.ndarray,
    choices: np.ndarray,
    sweeps: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """The vectors of plans that take an action, then follow the vector chosen for the observation.

    With several sweeps, plan i replaces vector i after each, as in a finite-state controller.

    Returns:
        The vectors after the last sweep, and before it.
    """
    model, count = dynamics.model, len(actions)
    size = _room_for(max(count, len(vectors)))
    after, before = in_float64(
        _sweeps,
        dynamics.tables,
        padded(vectors, size, model.states),
        padded(actions.astype(np.int32), size).reshape(-1, _TILE),
        padded(choices.astype(np.int32), size, model.symbols).reshape(-1, _TILE, model.symbols),
        np.int32(_tiles(count)),
        np.int32(sweeps),
    )
    dynamics.budget.spend(3e5 + sweeps * sweep_work(dynamics, count))
    return after[:count], before[:count]
