"""Linear recurrences over whole sequences, in which an episode may start at any step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import hardware
from metaopt.types import Array

_FORGET = -1e4  # A log decay whose exponential is exactly 0. Unlike −∞, it can be multiplied by 0.


def linear_scan(
    decay: Any, drive: Any, start: Any, first: Array | None, times: Callable = jnp.multiply
) -> Any:
    """Every h of h ← decay·h + drive [time, batch, width], where h is 0 before a `first` step.

    Numbers may be trees of arrays, such as real and imaginary parts, which `times` multiplies.
    An accelerator takes log(time) rounds. That doubles the work, so a CPU takes a loop.
    """

    def advance(state: Any, decay: Any, drive: Any) -> Any:
        return jax.tree.map(jnp.add, times(decay, state), drive)

    if first is not None:
        decay = jax.tree.map(lambda x: jnp.where(first[..., None], 0.0, x), decay)
    if hardware.on_cpu():
        return jax.lax.scan(lambda h, given: (advance(h, *given),) * 2, start, (decay, drive))[1]
    kept, added = jax.lax.associative_scan(
        lambda early, late: (times(late[0], early[0]), advance(early[1], *late)), (decay, drive)
    )
    return advance(jax.tree.map(lambda x: x[None], start), kept, added)


def chunk_length(time: int, on_cpu: int) -> int:
    """Work within a chunk grows as its square, but an accelerator needs large products."""
    return min(time, on_cpu if hardware.on_cpu() else 64)


def to_chunks(x: Array, length: int) -> Array:
    """From [time, batch, heads, ...] to [chunks, batch, heads, length, ...], padded with zeros."""
    x = jnp.pad(x, [(0, -len(x) % length), *[(0, 0)] * (x.ndim - 1)])
    return jnp.moveaxis(x.reshape(-1, length, *x.shape[1:]), 1, 3)


def from_chunks(x: Array, time: int) -> Array:
    x = jnp.moveaxis(x, 3, 1)
    return x.reshape(-1, *x.shape[2:])[:time]


def chunk_decays(log_decay: Array, first: Array | None, length: int) -> tuple[Array, Array]:
    """What is kept within each chunk, from each step's `log_decay` [time, batch, heads].

    Returns:
        At step i, of the state that the chunk began with: [chunks, batch, heads, i].
        At step i, of what step j wrote, which is 0 where j > i: [chunks, batch, heads, i, j].
    """
    if first is not None:
        log_decay = jnp.where(first[..., None], _FORGET, log_decay)
    log_decay = to_chunks(log_decay, length)
    k, i, j = np.indices((length,) * 3)

    def kept(spanned: np.ndarray) -> Array:
        # Each span has its own sum. Differences of one running sum would lose the small ones.
        ones = spanned.astype(log_decay.dtype)
        return jnp.exp(jnp.tensordot(log_decay, ones, 1, precision="highest"))

    causal = np.tri(length, dtype=bool)[None, None, None]
    return kept((k <= i)[..., 0]), jnp.where(causal, kept((j < k) & (k <= i)), 0.0)
