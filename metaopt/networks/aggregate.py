"""A memory that pools an episode's inputs, in whatever order they came."""

import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.networks.layers import linear
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array


class Pooled(NamedTuple):
    pool: Array
    output: Array


class Aggregate(MemoryModule):
    """Pools a projection of the inputs, and is read beside the latest one. Nothing decays.

    A maximum is read before it takes in the latest input, which could otherwise hide what it held.

    Attributes:
        pooling: A `sum` counts, and a `max` holds a cue that was shown once.
    """

    horizon: int
    pooling: Literal["sum", "max"] = "sum"

    def __post_init__(self) -> None:
        checks.choice("pooling", self.pooling, ("sum", "max"))
        super().__post_init__()

    @property
    def segment(self) -> int:
        return 16

    def setup(self) -> None:
        self.project = linear(self.width, use_bias=True)

    @nn.nowrap
    def initial(self) -> Pooled:
        return Pooled(*(jnp.zeros(n, jnp.float32) for n in (self.width, self.width + self.inputs)))

    def read(self, memory: Pooled) -> Array:
        return memory.output

    @nn.nowrap
    def state_of(self, memory: Pooled) -> Array:
        return memory.pool

    def update(self, memory: Pooled, x: Array) -> Pooled:
        pool, shown = self._step(memory.pool, self.project(x))
        return Pooled(pool, jnp.concatenate([shown, x], axis=-1))

    def unroll(self, memory: Pooled, x: Array, first: Array | None) -> tuple[Pooled, Array]:
        def step(pool: Array, given: tuple) -> tuple[Array, Array]:
            term, first = given
            return self._step(pool if first is None else jnp.where(first[:, None], 0.0, pool), term)

        pool, shown = jax.lax.scan(step, memory.pool, (self.project(x), first))
        outputs = jnp.concatenate([shown, x], axis=-1)
        return Pooled(pool, outputs[-1]), outputs

    @nn.nowrap
    def _step(self, pool: Array, term: Array) -> tuple[Array, Array]:
        """The next pool, and the one that is read."""
        if self.pooling == "max":
            return jnp.where(term > pool, term, pool), pool
        # A whole episode of independent terms then has the scale of one.
        pool += term / math.sqrt(self.horizon)
        return pool, pool
