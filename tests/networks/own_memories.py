"""Memories as a user would write them: right ones, and one for each way to be wrong."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt.networks.memories import MemoryModule


class OnlyAStep(MemoryModule):
    @nn.compact
    def update(self, memory, x):
        return jnp.tanh(0.5 * memory + nn.Dense(self.width)(x))


class Sum(MemoryModule):
    """A running sum, read at `copies` times the width."""

    scale: float = 0.1
    copies: int = 1
    kernel_init: object = nn.initializers.zeros  # No setting. Zeros must not hide a fault.

    def setup(self):
        self.project = nn.Dense(self.width, kernel_init=self.kernel_init)

    def update(self, memory, x):
        return memory + self.scale * self.project(x)

    def read(self, memory):
        return jnp.concatenate([memory] * self.copies, -1)

    def unroll(self, memory, x, first):
        episode = jnp.zeros(x.shape[:2], int) if first is None else jnp.cumsum(first, 0)
        seen = (episode[:, None] == episode[None]) & jnp.tri(len(x), dtype=bool)[..., None]
        sums = jnp.einsum("tsb,sbw->tbw", seen.astype(x.dtype), self.scale * self.project(x))
        sums += jnp.where(episode[..., None] == 0, memory[None], 0.0)
        return sums[-1], self.read(sums)


class Scaled(Sum):
    def unroll(self, memory, x, first):
        return super().unroll(memory, 1.1 * x, first)


class NeverResets(Sum):
    def unroll(self, memory, x, first):
        return super().unroll(memory, x, None)


class SeesAhead(Sum):
    def unroll(self, memory, x, first):
        return super().unroll(memory, jnp.concatenate([x[1:], x[-1:]]), first)


class StartsEmpty(Sum):
    def unroll(self, memory, x, first):
        return super().unroll(jnp.zeros_like(memory), x, first)


class KeepsTheOldMemory(Sum):
    def unroll(self, memory, x, first):
        return memory, super().unroll(memory, x, first)[1]


class CutsTheGradient(Sum):
    def unroll(self, memory, x, first):
        return super().unroll(jax.lax.stop_gradient(memory), x, first)


class NeedsFirst(Sum):
    def unroll(self, memory, x, first):
        return super().unroll(memory, x, first[:])


class BatchFirst(Sum):
    def unroll(self, memory, x, first):
        memory, outputs = super().unroll(memory, x, first)
        return memory, outputs.swapaxes(0, 1)


class MixesTheBatch(MemoryModule):
    def update(self, memory, x):
        return 0.5 * memory + x - x.mean()


class Grows(MemoryModule):
    def update(self, memory, x):
        return jnp.concatenate([memory, x], -1)


class Halves(MemoryModule):
    def update(self, memory, x):
        return x.astype(jnp.float16)


class Unbatched(MemoryModule):
    def update(self, memory, x):
        return memory + x.reshape(self.width)


class ReadsAMatrix(OnlyAStep):
    def read(self, memory):
        return memory[..., None]


class HasLayers(OnlyAStep):
    layers: int = 3


class HasItsOwnActivation(OnlyAStep):
    activation: str = "gelu"


class Told(OnlyAStep):
    horizon: int
    needed: int
    heads: int = 2
    window: int = 7
