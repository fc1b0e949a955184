"""Turn observations and actions into vectors, and keep their running moments."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt.networks.layers import ranked_like
from metaopt.spaces import HUGE
from metaopt.types import Array, Discrete, MultiDiscrete, Space

_CLIP = 10.0


def size_of(space: Space) -> int:
    if isinstance(space, MultiDiscrete):
        return sum(space.sizes)
    return space.size if isinstance(space, Discrete) else math.prod(space.shape)


def as_vector(space: Space, value: Array) -> Array:
    """One-hot or flattened, as float32, under any leading axes."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(value, space.size, dtype=jnp.float32)
    if isinstance(space, MultiDiscrete):
        parts = [as_vector(Discrete(size), value[..., i]) for i, size in enumerate(space.sizes)]
        return jnp.concatenate(parts, axis=-1)
    leading = value.shape[: value.ndim - len(space.shape)]
    return value.reshape(*leading, size_of(space)).astype(jnp.float32)


def saturated(x: Array) -> Array:
    """`x`, but a huge entry, such as a sensor's "nothing in range", becomes ±10."""
    return jnp.where(jnp.abs(x) >= HUGE, jnp.sign(x) * _CLIP, x)


class Moments(NamedTuple):
    """The mean and variance of everything seen so far. Before any data they change nothing.

    A huge entry counts as the mean of the others, since it would drown them for good.
    """

    mean: Array
    variance: Array
    count: Array  # type: ignore[assignment]

    @classmethod
    def empty(cls, *shape: int) -> "Moments":
        return cls(
            jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32), jnp.zeros((), jnp.float32)
        )

    @property
    def std(self) -> Array:
        return jnp.sqrt(self.variance + 1e-8)

    def standardise(self, x: Array) -> Array:
        mean, std = (ranked_like(x, moment) for moment in (self.mean, self.std))
        return jnp.clip((x - mean) / std, -_CLIP, _CLIP)

    def updated(self, batch: Array, combine: Callable[[Array], Array] = lambda x: x) -> "Moments":
        """Add a batch with any leading axes. `combine` averages over equal shards of it."""
        axes = tuple(range(batch.ndim - self.mean.ndim))
        huge = jnp.abs(batch) >= HUGE
        others = jnp.nanmean(jnp.where(huge, jnp.nan, batch), axes)
        others = jnp.where(jnp.isnan(others), self.mean, others)
        batch = jnp.where(huge, ranked_like(batch, others), batch)
        mean = combine(batch.mean(axes))
        variance = combine(jnp.square(batch - ranked_like(batch, mean)).mean(axes))
        size = math.prod(batch.shape[: len(axes)])
        share, shift = size / (self.count + size), mean - self.mean
        pooled = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        return Moments(self.mean + share * shift, pooled, self.count + size)
