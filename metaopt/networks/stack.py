"""Any memory, stacked in pre-norm residual blocks with a gated MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import hardware
from metaopt.networks.layers import COSTLY, linear, rms_norm, silu
from metaopt.networks.memories import Layer, MemoryModule
from metaopt.networks.products import dense_product
from metaopt.types import Array, Memory

MLP_EXPANSION = 2
_LONG, _CPU_STEPS = 128, 2048  # The activations of so many steps stay in a CPU's cache.


class BlockMemory(NamedTuple):
    memory: Memory
    output: Array


class Block(nn.Module):
    """x ← x + memory(norm(x)), then x ← x + MLP(norm(x)), where the MLP is a SwiGLU."""

    make_memory: Callable[[], MemoryModule]
    width: int

    def setup(self) -> None:
        self.memory = self.make_memory()
        self.memory_norm, self.mlp_norm = rms_norm(), rms_norm()
        self.resize = linear(self.width)
        self.gate, self.up = (linear(MLP_EXPANSION * self.width) for _ in range(2))
        self.down = linear(self.width)

    def update(self, memory: Memory, x: Array) -> tuple[Memory, Array]:
        memory = self.memory.update(memory, self.memory_norm(x))
        return memory, self._finish(x, self.memory.read(memory))

    def unroll(self, memory: Memory, x: Array, first: Array | None) -> tuple[Memory, Array]:
        memory, recalled = self.memory.unroll(memory, self.memory_norm(x), first)
        return memory, self._finish(x, recalled)

    def _finish(self, x: Array, recalled: Array) -> Array:
        x += recalled if recalled.shape[-1] == self.width else self.resize(recalled)
        normed = self.mlp_norm(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Stack(MemoryModule):
    """A linear embedding, `depth` blocks and a norm. `make_memory` makes one block's memory."""

    make_memory: Callable[..., MemoryModule]
    depth: int

    @property
    def _unbound(self) -> MemoryModule:
        return self.make_memory(parent=None)

    @property
    def segment(self) -> int | None:
        return self._unbound.segment

    def setup(self) -> None:
        # A prediction task's first input is zero. A norm of that would have a huge gradient.
        self.embed = linear(self.width, use_bias=True, bias_init=nn.initializers.normal(0.1))
        self.blocks = [Block(lambda: self._unbound, self.width) for _ in range(self.depth)]
        self.norm = rms_norm()

    @nn.nowrap
    def initial(self) -> tuple[BlockMemory, ...]:
        empty = BlockMemory(self._unbound.initial(), jnp.zeros(self.width, jnp.float32))
        return (empty,) * self.depth

    def update(self, memory: tuple[BlockMemory, ...], x: Array) -> tuple[BlockMemory, ...]:
        x, after = self.embed(x), []
        for block, before in zip(self.blocks, memory, strict=True):
            own, x = block.update(before.memory, x)
            after.append(BlockMemory(own, x))
        return tuple(after)

    def read(self, memory: tuple[BlockMemory, ...]) -> Array:
        return self.norm(memory[-1].output)

    @nn.nowrap
    def state_of(self, memory: tuple[BlockMemory, ...]) -> tuple[Memory, ...]:
        return tuple(self._unbound.state_of(block.memory) for block in memory)

    def probed_layers(self, memory: tuple[BlockMemory, ...]) -> tuple[Layer, ...]:
        """Each block's output is the residual stream after it."""
        return tuple(map(Layer, self.state_of(memory), (block.output for block in memory)))

    def unroll(self, memory: Memory, x: Array, first: Array | None) -> tuple[Memory, Array]:
        return self._unroll(memory, self.embed(x), first)

    def unroll_symbols(
        self, memory: Memory, one_hot: Array, table: Array, first: Array | None
    ) -> tuple[Memory, Array]:
        return self._unroll(memory, dense_product(one_hot, self.embed(table)), first)

    def _unroll(self, memory: Memory, x: Array, first: Array | None) -> tuple[Memory, Array]:
        """On a CPU, long sequences that cannot be cut in time are taken a few at once.

        The backward pass computes their activations again, which is quicker than fetching them.
        """
        (time, batch), segment = x.shape[:2], self.segment
        fitting = [n for n in range(1, batch + 1) if batch % n == 0 and n * time <= _CPU_STEPS]
        group = max(fitting, default=1)
        whole = time > _LONG and (segment is None or segment >= time)
        if group == batch or not (whole and hardware.on_cpu()):
            return self._through_blocks(memory, x, first)

        def split(axis: int, tree: Any) -> Any:
            return jax.tree.map(lambda a: jnp.moveaxis(_in_groups(a, axis, group), axis, 0), tree)

        recomputed = nn.remat(
            lambda stack, _, part: (None, stack._through_blocks(*part)),
            prevent_cse=False,
            policy=jax.checkpoint_policies.save_only_these_names(COSTLY),
        )
        each = nn.scan(recomputed, variable_broadcast="params", split_rngs={"params": False})
        _, (memory, outputs) = each(self, None, (split(0, memory), *split(1, (x, first))))
        memory = jax.tree.map(lambda a: a.reshape(batch, *a.shape[2:]), memory)
        return memory, outputs.swapaxes(0, 1).reshape(time, batch, -1)

    def _through_blocks(
        self, memory: Memory, x: Array, first: Array | None
    ) -> tuple[Memory, Array]:
        after = []
        for block, before in zip(self.blocks, memory, strict=True):
            own, x = block.unroll(before.memory, x, first)
            after.append(BlockMemory(own, x[-1]))
        return tuple(after), self.norm(x)


def _in_groups(x: Array, axis: int, size: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
