"""Feeds a trunk the observation's change since the last step, beside its other inputs."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from metaopt.networks.memories import Layer, MemoryModule
from metaopt.networks.trunk import Trunk
from metaopt.types import Array, Memory

# In MuJoCo, one step moves a standardised position by about this much.
_TYPICAL_CHANGE = 0.1


class ChangeMemory(NamedTuple):
    trunk: Memory
    observation: Array
    started: Array  # 1 once the episode has shown an observation, and 0 before.


class TrunkWithChange(nn.Module):
    """An input starts with the observation, of size `observed`. `trunk` takes as many more."""

    trunk: Trunk
    observed: int

    @property
    def memory(self) -> MemoryModule:
        return self.trunk.memory

    @nn.nowrap
    def __call__(self, memory: ChangeMemory, x: Array) -> Array:
        return self.read(self.update(memory, x))

    @nn.nowrap
    def initial(self) -> ChangeMemory:
        nothing = jnp.zeros(self.observed, jnp.float32)
        return ChangeMemory(self.trunk.initial(), nothing, jnp.zeros(1, jnp.float32))

    def update(self, memory: ChangeMemory, x: Array) -> ChangeMemory:
        observation = x[..., : self.observed]
        x = _with_change(x, observation - memory.observation, memory.started)
        trunk = self.trunk.update(memory.trunk, x)
        return ChangeMemory(trunk, observation, jnp.ones_like(memory.started))

    def read(self, memory: ChangeMemory) -> Array:
        return self.trunk.read(memory.trunk)

    def probed_layers(self, memory: ChangeMemory) -> tuple[Layer, ...]:
        return self.trunk.probed_layers(memory.trunk)

    def unroll(
        self, memory: ChangeMemory, x: Array, first: Array | None, symbols: bool
    ) -> tuple[ChangeMemory, Array]:
        observations = x[..., : self.observed]
        changes = jnp.diff(observations, axis=0, prepend=memory.observation[None])
        started = jnp.ones_like(x[..., :1]).at[0].set(memory.started)
        if first is not None:
            started = jnp.where(first[..., None], 0.0, started)
        x = _with_change(x, changes, started)
        trunk, features = self.trunk.unroll(memory.trunk, x, first, symbols=False)
        return ChangeMemory(trunk, observations[-1], jnp.ones_like(memory.started)), features


def _with_change(x: Array, change: Array, started: Array) -> Array:
    # arcsinh magnifies the usual small changes, and keeps a jump from swamping the other inputs.
    return jnp.concatenate([x, started * jnp.arcsinh(change / _TYPICAL_CHANGE) / 2], axis=-1)
