"""Encoder, memory and decoder: from input vectors to the features Z."""

import flax.linen as nn
import jax.numpy as jnp

from metaopt.networks import registry
from metaopt.networks.config import NetworkConfig
from metaopt.networks.layers import Mlp
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array, Memory


class Trunk(nn.Module):
    encoder: Mlp
    memory: MemoryModule
    decoder: Mlp

    def __call__(self, memory: Memory, x: Array) -> Array:
        return self.read(self.update(memory, x))

    @nn.nowrap
    def initial(self) -> Memory:
        return self.memory.initial()

    def update(self, memory: Memory, x: Array) -> Memory:
        return self.memory.update(memory, self.encoder(x))

    def read(self, memory: Memory) -> Array:
        return self.decoder(self.memory.read(memory))

    def unroll(
        self, memory: Memory, x: Array, first: Array | None, symbols: bool
    ) -> tuple[Memory, Array]:
        """`symbols` says that inputs are one-hot or zero, so that each kind is encoded once."""
        if symbols:
            size = x.shape[-1]
            table = self.encoder(jnp.eye(size + 1, size, dtype=x.dtype))
            one_hot = jnp.concatenate([x, 1 - x.sum(-1, keepdims=True)], axis=-1)
            memory, outputs = self.memory.unroll_symbols(memory, one_hot, table, first)
        else:
            memory, outputs = self.memory.unroll(memory, self.encoder(x), first)
        return memory, self.decoder(outputs)


class TrunkWithInput(Trunk):
    """Its features end with the latest input, which it keeps so that the memory alone decides."""

    inputs: int

    @nn.nowrap
    def initial(self) -> tuple[Memory, Array]:
        return super().initial(), jnp.zeros(self.inputs, jnp.float32)

    def update(self, memory: tuple[Memory, Array], x: Array) -> tuple[Memory, Array]:
        return super().update(memory[0], x), x

    def read(self, memory: tuple[Memory, Array]) -> Array:
        return jnp.concatenate([super().read(memory[0]), memory[1]], axis=-1)

    def unroll(
        self, memory: tuple[Memory, Array], x: Array, first: Array | None, symbols: bool
    ) -> tuple[Memory, Array]:
        last, features = super().unroll(memory[0], x, first, symbols)
        return (last, x[-1]), jnp.concatenate([features, x], axis=-1)


def make_trunk(config: NetworkConfig, inputs: int, horizon: int) -> Trunk:
    def dense(layers: int) -> Mlp:
        return Mlp(layers, config.width, config.activation, config.initialiser)

    cls = registry.memory_class(config.memory)
    encoder_layers = 0 if cls.encodes_inputs else config.encoder_layers
    offered = vars(config) | {"window": config.window or horizon}
    settings = {name: offered[name] for name in registry.declared_fields(cls)}
    memory = cls(config.width if encoder_layers else inputs, config.width, **settings)
    parts = dense(encoder_layers), memory, dense(config.decoder_layers)
    return TrunkWithInput(*parts, inputs) if config.heads_see_input else Trunk(*parts)
