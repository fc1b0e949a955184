"""`network.dtype`: how a trunk and its heads are run.

Under bfloat16, only products of weights and activations are rounded. These stay in float32:

- Parameters, optimisers, losses, sums, memories, gates and norms. A decay of 0.999 would round to
  1, and a running sum would stop growing.
- Products that read observations, and the last layers of actor and critic. Later layers do round,
  so standardise observations whose offset dwarfs their spread.
- Products of two activations, as in attention. A step and a parallel form multiply different ones,
  and learning must see the numbers that acting saw.
- Complex products, those with an explicit `precision`, and those within a `while_loop` or a
  function with a custom derivative.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt.networks.autocast import Origin, Traced
from metaopt.networks.change import TrunkWithChange
from metaopt.networks.trunk import Trunk
from metaopt.types import Array, Memory, Params

_INPUT = Origin.DATA | Origin.RAW


@dataclasses.dataclass(frozen=True)
class Float32:
    """`trunk` takes vectors of size `inputs`."""

    trunk: Trunk | TrunkWithChange
    inputs: int

    def update(self, params: Params, memory: Memory, x: Array) -> Memory:
        return self.trunk.apply(params, memory, x, method="update")

    def read(self, params: Params, memory: Memory) -> Any:
        return self.trunk.apply(params, memory, method="read")

    def unroll(
        self, params: Params, memory: Memory, x: Array, first: Array | None, symbols: bool
    ) -> Any:
        return self.trunk.apply(params, memory, x, first, symbols, method="unroll")

    def head(self, head: nn.Module, params: Params, features: Array) -> Any:
        return head.apply(params, features)


class Bfloat16(Float32):
    """Acting and learning round the same numbers, so PPO's first ratio stays 1."""

    def update(self, params: Params, memory: Memory, x: Array) -> Memory:
        return Traced(super().update, params, memory, x).run([*self._origins(params), _INPUT])

    def read(self, params: Params, memory: Memory) -> Any:
        return Traced(super().read, params, memory).run(self._origins(params))

    def unroll(
        self, params: Params, memory: Memory, x: Array, first: Array | None, symbols: bool
    ) -> Any:
        # A table of symbols would multiply in another order than a step does.
        unroll = functools.partial(super().unroll, symbols=False)
        origins = [*self._origins(params), _INPUT, *_each(first, Origin.DATA)]
        return Traced(unroll, params, memory, x, first).run(origins)

    def head(self, head: nn.Module, params: Params, features: Array) -> Any:
        origins = [*_each(params, Origin.WEIGHT), self._of_memory_and_features[1]]
        return Traced(head.apply, params, features).run(origins, keep_last=True)

    def _origins(self, params: Params) -> list[Origin]:
        return [*_each(params, Origin.WEIGHT), *self._of_memory_and_features[0]]

    @functools.cached_property
    def _of_memory_and_features(self) -> tuple[list[Origin], Origin]:
        """A memory may keep raw inputs, as a window does, and pass them on from step to step."""
        x = jax.ShapeDtypeStruct((self.inputs,), jnp.float32)
        memory = jax.eval_shape(self.trunk.initial)
        params = jax.eval_shape(self.trunk.init, jax.random.key(0), memory, x)
        step, weights = Traced(super().update, params, memory, x), _each(params, Origin.WEIGHT)
        origins = _each(memory, Origin.DATA)
        while True:
            after = step.origins([*weights, *origins, _INPUT])
            if (joined := [a | b for a, b in zip(origins, after, strict=True)]) == origins:
                return origins, Traced(super().read, params, memory).origins(weights + origins)[0]
            origins = joined


def _each(tree: Any, origin: Origin) -> list[Origin]:
    return [origin] * len(jax.tree.leaves(tree))


PRECISIONS = {"float32": Float32, "bfloat16": Bfloat16}
