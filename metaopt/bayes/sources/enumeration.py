"""A predictor's expected log loss on a source, summed over every sequence in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from metaopt.bayes.solving import in_float64
from metaopt.bayes.sources.predictor import Predictor
from metaopt.types import Array, Params

# The histories to visit, times the numbers that each takes. This much lasts a few seconds.
MAX_WORK = 2**27
_WORK_BESIDE_MEMORY = 16
_MAX_BATCH, _MAX_BATCH_NUMBERS = 4096, 2**20


def expected_log_loss(truth: Predictor, predictor: Predictor, horizon: int) -> float | None:
    """The total in nats over an episode, or None if there are too many sequences.

    Args:
        truth: The source's exact predictor, which gives each sequence its probability.
        predictor: The one whose loss is wanted. For `truth` itself, that is the entropy.
    """
    pair = (truth,) if predictor == truth else (truth, predictor)
    tables = [one.tables() for one in pair]
    first = np.concatenate([x.ravel() for one in pair for x in jax.tree.leaves(one.prior())])
    symbols = len(jax.eval_shape(truth.chances, tables[0], truth.initial_memory()))
    batch = int(np.clip(_MAX_BATCH_NUMBERS // (symbols * first.size), 1, _MAX_BATCH))

    # Each entry holds memories [history, number], their probabilities, and the steps left.
    pending, total, merging = [(first[None], np.ones(1), horizon)], 0.0, True
    while pending:
        memories, masses, left = pending.pop()
        if len(masses) > batch:
            merging = False
            histories = len(masses) * symbols ** min(left - 1, 64)
            if histories * (first.size + _WORK_BESIDE_MEMORY) > MAX_WORK:
                return None
            starts = range(0, len(masses), batch)
            pending += [(memories[i : i + batch], masses[i : i + batch], left) for i in starts]
            continue
        padded = np.resize(memories, (batch, first.size))  # One shape compiles once.
        found = in_float64(functools.partial(_expand, pair), tables, padded)
        chances, losses, following = (part[: len(masses)] for part in found)
        total += masses @ losses
        if left > 1:
            masses = masses[:, None] * chances
            memories, masses = following[masses > 0], masses[masses > 0]
            if merging:
                memories, masses = _merged(memories, masses)
            pending.append((memories, masses, left - 1))
    return float(total)


def _merged(memories: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Histories with one memory have one future. RRXOR has 36 beliefs, at any horizon."""
    rows = memories.round(13)
    as_bytes = rows.view(np.dtype((np.void, rows[0].nbytes))).ravel()
    _, kept, group = np.unique(as_bytes, return_index=True, return_inverse=True)
    return memories[kept], np.bincount(group, masses)


@functools.partial(jax.jit, static_argnums=0)
def _expand(
    pair: tuple[Predictor, ...], tables: list[Params], memories: Array
) -> tuple[Array, Array, Array]:
    """For each history: its next symbol's chances, its expected loss, and its next memories."""
    unravel = ravel_pytree([one.prior() for one in pair])[1]

    def expand(flat: Array) -> tuple[Array, Array, Array]:
        each = list(zip(pair, tables, unravel(flat), strict=True))
        chances = [one.chances(params, memory) for one, params, memory in each]

        def after(symbol: Array) -> Array:
            return ravel_pytree(
                [one.absorb(params, memory, symbol) for one, params, memory in each]
            )[0]

        loss = -jax.scipy.special.xlogy(chances[0], chances[-1]).sum()
        return chances[0], loss, jax.vmap(after)(jnp.arange(len(chances[0]), dtype=jnp.int32))

    return jax.vmap(expand)(memories)
