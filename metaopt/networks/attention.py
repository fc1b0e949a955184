"""Causal attention over a sliding window, for whole sequences.

Scores are taken in blocks, which the backward pass computes again. Memory then
grows with the length, and not with its square.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.lax import optimization_barrier as barrier

from metaopt._utils import hardware
from metaopt.networks.layers import COSTLY
from metaopt.networks.linear_maps import linear_map
from metaopt.types import Array

# How many scores to hold at once. A CPU's stay in its cache.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**19, 2**26
_LONGEST_PIECE = 1024
_BLOCKS, _LEAST_BLOCK = 8, 64

_Episodes = tuple[Array, Array] | None  # Of the queries and of the keys, unless all are the same.


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    episode: Array,
    bias: Array | None,
    fresh: Array | None,
) -> Array:
    """What each query recalls of its episode's last `window` steps, its own included.

    Args:
        queries: [batch, time, heads, size], already scaled.
        keys: With `values`, [batch, window + time, heads, size]. The first `window` are earlier.
        episode: [batch, window + time], a number for each step's episode, and −1 for no step.
        bias: [heads, window], added to the score of each age; or None.
        fresh: Whether no sequence has earlier steps. None where an episode may start within one.
    """
    batch, time = queries.shape[:2]
    window = keys.shape[1] - time
    length = min(time, max(window, _LEAST_BLOCK), _LONGEST_PIECE)
    pieces = -(-time // length)

    def attend_with(past: int) -> Array:
        """Cut time into pieces, each with the `past` steps before it, and make them a batch."""

        def cut(x: Array, past: int) -> Array:
            x = x[:, x.shape[1] - time - past :]
            x = jnp.pad(x, [(0, 0), (0, pieces * length - time), *[(0, 0)] * (x.ndim - 2)])
            if pieces > 1:
                x = x[:, length * np.arange(pieces)[:, None] + np.arange(past + length)]
            return x.reshape(batch * pieces, past + length, *x.shape[2 + (pieces > 1) :])

        marks = cut(episode, past) if past else None
        attended = _in_groups(
            cut(queries, 0), cut(keys, past), cut(values, past), marks, bias, window
        )
        return attended.reshape(batch, -1, *queries.shape[2:])[:, :time]

    if fresh is None or pieces > 1:
        return attend_with(window)
    # An episode that starts with the sequence has an empty cache, which is most of the keys.
    return jax.lax.cond(fresh, lambda: attend_with(0), lambda: attend_with(window))


def _in_groups(
    queries: Array,
    keys: Array,
    values: Array,
    episode: Array | None,
    bias: Array | None,
    window: int,
) -> Array:
    """Take as many sequences at once as the limit on scores allows."""
    batch, length, heads, _ = queries.shape
    block = max(-(-length // _BLOCKS), _LEAST_BLOCK)
    past = keys.shape[1] - length
    blocks = []
    for start in range(0, length, block):
        asked = slice(start, min(start + block, length))
        seen = slice(max(past + start - window, 0), past + asked.stop)
        offsets = _offsets(bias, window, past + start - seen.start, asked.stop - start)
        blocks.append((asked, seen, offsets))

    def one(sequence: tuple) -> Array:
        queries, keys, values, episode = sequence
        attended = []
        for asked, seen, offsets in blocks:
            marks = None if episode is None else (episode[past:][asked], episode[seen])
            attended.append(
                _block(queries[:, asked], keys[:, seen], values[:, seen], offsets, marks)
            )
        return jnp.concatenate(attended, axis=1)

    sequences = queries.swapaxes(1, 2), keys.swapaxes(1, 2), values.swapaxes(1, 2), episode
    limit = _CPU_SCORES if hardware.on_cpu() else _ACCELERATOR_SCORES
    group = max(limit // (heads * length * keys.shape[1]), 1)
    if group >= batch:
        return jax.vmap(one)(sequences).swapaxes(1, 2)
    return jax.lax.map(one, sequences, batch_size=group).swapaxes(1, 2)


def _scores(queries: Array, keys: Array, offsets: Array, episodes: _Episodes) -> Array:
    scores = _times_transposed(keys, queries) + offsets
    if episodes is None:
        return scores
    return jnp.where(episodes[0][None, :, None] == episodes[1][None, None], scores, -jnp.inf)


def _block_and_normaliser(
    queries: Array, keys: Array, values: Array, offsets: Array, episodes: _Episodes
) -> tuple[Array, Array]:
    scores = _scores(queries, keys, offsets, episodes)
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights @ values / total, peak + jnp.log(total)


@jax.custom_jvp
def _block(
    queries: Array, keys: Array, values: Array, offsets: Array, episodes: _Episodes
) -> Array:
    """Softmax attention of queries [heads, count, size], each within its episode."""
    return _block_and_normaliser(queries, keys, values, offsets, episodes)[0]


@_block.defjvp
def _block_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Its transpose is FlashAttention's backward pass, in which no score matrix is transposed."""

    @jax.checkpoint
    def tangent(primals: tuple, attended: Array, normaliser: Array, tangents: tuple) -> Array:
        (queries, keys, values, offsets, episodes), (d_queries, d_keys, d_values, d_offsets) = (
            primals,
            tangents,
        )
        weights = jnp.exp(_scores(queries, keys, offsets, episodes) - normaliser)
        d_scores = (
            linear_map(_times_transposed, _times, keys, d_queries)
            + linear_map(lambda q, d: q @ d.mT, _by_query, queries, d_keys)
            + d_offsets
        )
        # A column of ones makes the product sum each row too, which saves a pass over the scores.
        with_ones = jnp.pad(values, [(0, 0), (0, 0), (0, 1)], constant_values=1.0)
        moved = linear_map(_times, _times_transposed, with_ones, weights * d_scores)
        by_values = linear_map(jnp.matmul, lambda w, y: _by_query(y, w), weights, d_values)
        return moved[..., :-1] - moved[..., -1:] * attended + by_values

    attended, normaliser = (checkpoint_name(x, COSTLY) for x in _block_and_normaliser(*primals))
    return attended, tangent(primals, attended, normaliser, tangents[:4])


def _times(right: Array, x: Array) -> Array:
    return x @ right


def _times_transposed(right: Array, x: Array) -> Array:
    return x @ barrier(right.mT)


def _by_query(narrow: Array, wide: Array) -> Array:
    """`wide.mT @ narrow`, a sum over queries, in the layout that `products` explains."""
    return barrier(barrier(narrow.mT) @ wide).mT


def _offsets(bias: Array | None, window: int, past: int, count: int) -> Array:
    """[heads or 1, count, past + count]: the bias of each key's age, and −∞ outside the window."""
    total = past + count
    if bias is None:
        age = past + jnp.arange(count)[:, None] - jnp.arange(total)[None]
        return barrier(jnp.where((age >= 0) & (age < window), 0.0, -jnp.inf)[None])
    # From the oldest age to the youngest, which is the future. Each row is the one before, shifted
    # by reading rows one entry short. A gather would do, but its gradient is a slow scatter.
    known = bias[:, :total][:, ::-1]
    line = jnp.pad(known, [(0, 0), (total - known.shape[1], count)], constant_values=-jnp.inf)
    rows = barrier(jnp.tile(barrier(line), (1, count)))[:, : count * (total + count - 1)]
    # Without the barriers, XLA would work out these indices again for every score.
    return barrier(rows.reshape(-1, count, total + count - 1)[:, :, count - 1 : count - 1 + total])
