"""Write beliefs as mixtures of points whose values are bounded. V is convex, so that bounds them.

These routines only propose weights. The caller accounts for whatever the mixture misses, so
their rounding errors and early stops can loosen a bound, but never break it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from metaopt.bayes.pomdp.backups import argmax
from metaopt.bayes.pomdp.blocks import blocks, padded, rounded_up
from metaopt.bayes.pomdp.dynamics import Beliefs, Dynamics
from metaopt.bayes.solving import in_float64
from metaopt.types import Array

# Beyond this many states, the linear program costs more than it gains over the sawtooth.
SIMPLEX_STATES = 32
_BLOCK_HEIGHT = 64
_SMALLEST_PIVOT = 1e-9


@jax.jit
def _simplex(beliefs: Array, points: Array, gains: Array) -> tuple[Array, Array, Array]:
    """Maximise w · gains subject to w @ points ≤ belief and w ≥ 0, by the revised simplex method.

    Returns:
        The points in each final basis (negative for a slack), their weights, and the pivots.
    """
    count, states = beliefs.shape
    columns = jnp.concatenate([jnp.eye(states), points])
    gains = jnp.concatenate([jnp.zeros(states), gains])
    is_point = jnp.arange(len(columns)) >= states
    ruled_out = ((beliefs == 0).astype(beliefs.dtype) @ columns.T > 0) & is_point[None]
    usable_gains = jnp.where(ruled_out, -jnp.inf, gains[None])
    negligible = 1e-12 * gains.max()

    def exchange(basis: Array, weights: Array, inverse: Array, entering: Array) -> tuple:
        direction = (inverse * columns[entering][None]).sum(-1)
        room = jnp.where(direction > _SMALLEST_PIVOT, weights / direction, jnp.inf)
        leaving = room.argmin()
        leaves = jnp.arange(states) == leaving
        factors = jnp.where(leaves, direction - 1, direction) / direction[leaving]
        return (
            jnp.where(leaves, entering, basis),
            jnp.maximum(weights - factors * weights[leaving], 0),
            inverse - factors[:, None] * inverse[leaving][None],
        ), jnp.isfinite(room[leaving])

    def pivot(carry: tuple) -> tuple:
        (basis, weights, inverse), _, pivots = carry
        prices = (gains[basis][:, :, None] * inverse).sum(1)
        entering, profit = argmax(usable_gains - prices @ columns.T)
        after, sound = jax.vmap(exchange)(basis, weights, inverse, entering)
        moves = sound & (profit > negligible)
        keep = jax.vmap(lambda move, new, old: jnp.where(move, new, old))
        return (
            jax.tree.map(lambda *pair: keep(moves, *pair), after, carry[0]),
            moves.any(),
            pivots + 1,
        )

    slacks = jnp.tile(jnp.arange(states, dtype=jnp.int32), (count, 1))
    first = (slacks, beliefs, jnp.tile(jnp.eye(states), (count, 1, 1))), True, 0
    (basis, weights, _), _, pivots = jax.lax.while_loop(
        lambda carry: carry[1] & (carry[2] < 16 + 4 * states), pivot, first
    )
    return basis - states, weights, jnp.asarray(pivots)


def sawtooth_weights(belief: Array, points: Array) -> Array:
    """For each of `points` [point, state], the largest weight that fits under the belief."""
    tiny = jnp.finfo(belief.dtype).tiny
    return 1 / jnp.maximum((points * (1 / jnp.maximum(belief, tiny))[None]).max(-1), 1)


@jax.jit
def _sawtooth(beliefs: Array, points: Array, gains: Array) -> tuple[Array, Array, Array]:
    """The same problem with one point at a time (Hauskrecht 2000)."""

    def one(belief: Array) -> tuple[Array, Array]:
        weights = sawtooth_weights(belief, points)
        best, _ = argmax(weights * gains)
        return best[None], weights[best][None]

    best, weights = jax.lax.map(one, beliefs)
    return best, weights, jnp.ones((), int)


def mixture_weights(
    dynamics: Dynamics, beliefs: Beliefs, points: Beliefs, gains: np.ndarray
) -> sparse.csr_array:
    """Weights [belief, point] that gain the most, where a point gains `gains` for each unit."""
    exact = dynamics.model.states <= SIMPLEX_STATES
    entries = [(np.zeros(0), np.zeros(0, int), np.zeros(0, int))]
    states: np.ndarray = np.zeros(0, int)
    for block in blocks(beliefs, _BLOCK_HEIGHT):
        width, filled = block.beliefs.shape[1], len(block.rows)
        if not np.array_equal(block.states, states):
            states, outside = block.states, np.ones(points.shape[1])
            outside[states] = 0
            usable = np.flatnonzero((gains > 0) & (points @ outside == 0))
            size = rounded_up(len(usable), 256 if exact else 64)
            table = padded(points[usable][:, states].toarray(), size, width)
            dynamics.budget.spend(3e5 + points.nnz + 4 * table.size)
        if not usable.size:
            continue
        chosen, weights, pivots = in_float64(
            _simplex if exact else _sawtooth, block.beliefs, table, padded(gains[usable], size)
        )
        each = size * (1 + 0.06 * width) + 4 * width**2 if exact else 0.3 * size * width
        dynamics.budget.spend(3e5 + _BLOCK_HEIGHT * int(pivots) * each)
        real = (chosen >= 0) & (chosen < len(usable)) & (weights > 1e-14) & (weights < 2)
        row, place = np.nonzero(real[:filled])
        entries.append((weights[row, place], block.rows[row], usable[chosen[row, place]]))
    weights, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((weights, (rows, columns)), (beliefs.shape[0], points.shape[0]))
