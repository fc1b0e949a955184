"""A memory with no parameters, which holds a fading trace of each input."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.networks.memories import MemoryModule
from metaopt.networks.scans import linear_scan
from metaopt.types import Array


class Traced(NamedTuple):
    traces: Array
    latest: Array


class Trace(MemoryModule):
    """z ← decay·z + x, read as 2·tanh(z / scale) beside the latest input.

    It holds a rare input from the first update on, where a learnt memory must first be paid for it.

    Attributes:
        decay: The share of a trace that is left after a step. The default halves it in ten.
        scale: The size at which a trace saturates. Below 1, it only says which symbols were seen.
    """

    decay: float = 0.93
    scale: float = 4.0

    def __post_init__(self) -> None:
        checks.fraction(decay=self.decay)
        checks.positive(scale=self.scale)
        super().__post_init__()

    @property
    def segment(self) -> int:
        return 16

    @nn.nowrap
    def initial(self) -> Traced:
        zeros = jnp.zeros(self.inputs, jnp.float32)
        return Traced(zeros, zeros)

    def update(self, memory: Traced, x: Array) -> Traced:
        return Traced(self.decay * memory.traces + x, x)

    def read(self, memory: Traced) -> Array:
        # Squashed, so that an input which is always on does not drown one that came once.
        return jnp.concatenate([2 * jnp.tanh(memory.traces / self.scale), memory.latest], axis=-1)

    @nn.nowrap
    def state_of(self, memory: Traced) -> Array:
        return memory.traces

    def unroll(self, memory: Traced, x: Array, first: Array | None) -> tuple[Traced, Array]:
        traces = linear_scan(jnp.full_like(x, self.decay), x, memory.traces, first)
        return Traced(traces[-1], x[-1]), self.read(Traced(traces, x))
