"""Gated cells: what they share, the GRU and the plain RNN. Kernels are [gates, inputs]."""

import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import hardware
from metaopt.networks import autocast
from metaopt.networks.layers import initialiser, ranked_like, sigmoid
from metaopt.networks.memories import MemoryModule
from metaopt.networks.products import dense_product, weights_first, wide_product
from metaopt.networks.time_loops import Columns, Rows, hidden, recur, recur_fused, recur_plainly
from metaopt.types import Array, Key, Memory

# Rows pay for a narrow batch, unless repacking a wide kernel at every step outweighs that.
_NARROW_BATCH, _WIDEST_FOR_ROWS = 8, 128


class Recurrent(MemoryModule):
    """A cell with fused gates. The last leaf of its memory is the hidden vector."""

    initialiser: str = "truncated_normal"
    gate_count: ClassVar[int] = 1

    @staticmethod
    def gates(memory: Memory, from_input: Array, from_hidden: Array) -> Memory:
        """The next memory. Features lie along the first axis."""
        raise NotImplementedError

    def setup(self) -> None:
        size = self.gate_count * self.width

        def draw(key: Key) -> dict[str, Array]:
            # As one matrix, since every gate has inputs + width inputs.
            shape = self.inputs + self.width, size
            kernel = initialiser(self.initialiser)(key, shape, jnp.float32).T
            return {"input": kernel[:, : self.inputs], "hidden": kernel[:, self.inputs :]}

        self.kernels = self.param("kernels", draw)
        self.bias = self.param("bias", lambda _: jnp.zeros(size, jnp.float32))

    def read(self, memory: Memory) -> Array:
        return hidden(memory)

    @nn.nowrap
    def bias_like(self, product: Array) -> Array:
        return self.bias.reshape(-1, *(1,) * (product.ndim - 1))

    def update(self, memory: Memory, x: Array) -> Memory:
        from_input = weights_first(self.kernels["input"], x)
        from_input += self.bias_like(from_input)
        from_hidden = weights_first(self.kernels["hidden"], hidden(memory))
        memory = jax.tree.map(lambda m: jnp.moveaxis(m, -1, 0), memory)
        memory = self.gates(memory, from_input, from_hidden)
        if hardware.on_cpu() and x.ndim > 2:  # Fused into the transpose, the gates lose their SIMD.
            memory = jax.lax.optimization_barrier(memory)
        return jax.tree.map(lambda m: jnp.moveaxis(m, 0, -1), memory)

    def unroll(self, memory: Memory, x: Array, first: Array | None) -> tuple[Memory, Array]:
        return self._unroll(self.kernels["input"], memory, x, first)

    def unroll_symbols(
        self, memory: Memory, one_hot: Array, table: Array, first: Array | None
    ) -> tuple[Memory, Array]:
        return self._unroll(wide_product(self.kernels["input"], table), memory, one_hot, first)

    @nn.nowrap
    def _unroll(
        self, input_kernel: Array, memory: Memory, x: Array, first: Array | None
    ) -> tuple[Memory, Array]:
        plain, narrow = autocast.is_active(), x.shape[1] <= _NARROW_BATCH
        if hardware.on_cpu() and narrow and self.width <= _WIDEST_FOR_ROWS and not plain:
            from_input = dense_product(x, jax.lax.optimization_barrier(input_kernel.T))
            from_input += ranked_like(from_input, self.bias)
            return recur(Rows, self.gates, self.kernels["hidden"], memory, from_input, first)
        sweep = functools.partial(Recurrent.sweep, self) if plain else self.sweep  # Not fused.
        carry, outputs = sweep(input_kernel, jax.tree.map(jnp.transpose, memory), x, first)
        return jax.tree.map(jnp.transpose, carry), outputs.mT

    @nn.nowrap
    def sweep(
        self, input_kernel: Array, carry: Memory, x: Array, first: Array | None
    ) -> tuple[Memory, Array]:
        """From `x` [time, batch, inputs] to the last carry and outputs [time, width, batch]."""
        time, batch, inputs = x.shape
        from_input = wide_product(input_kernel, x.reshape(-1, inputs)) + self.bias[:, None]
        from_input = from_input.reshape(-1, time, batch).swapaxes(0, 1)
        loop = recur_plainly if autocast.is_active() else functools.partial(recur, Columns)
        return loop(self.gates, self.kernels["hidden"], carry, from_input, first)


class Rnn(Recurrent):
    @staticmethod
    def gates(memory: Array, from_input: Array, from_hidden: Array) -> Array:
        return jnp.tanh(from_input + from_hidden)


class Gru(Recurrent):
    gate_count: ClassVar[int] = 3

    @staticmethod
    def gates(memory: Array, from_input: Array, from_hidden: Array) -> Array:
        reset_x, keep_x, new_x = jnp.split(from_input, 3)
        reset_h, keep_h, new_h = jnp.split(from_hidden, 3)
        return _gru_next(memory, reset_x + reset_h, keep_x + keep_h, new_x, new_h)

    @nn.nowrap
    def sweep(
        self, input_kernel: Array, carry: Array, x: Array, first: Array | None
    ) -> tuple[Array, Array]:
        if x.shape[1] <= self.width or x.shape[2] > self.width:  # Wide inputs: too many zeros.
            return super().sweep(input_kernel, carry, x, first)
        # The reset gate scales only the hidden part of the new value, so it has separate rows.
        gates, new = jnp.split(self.kernels["hidden"], [2 * self.width])
        more_rows = functools.partial(jnp.pad, pad_width=((0, self.width), (0, 0)))
        columns = (
            more_rows(input_kernel),
            jnp.concatenate([gates, jnp.zeros_like(new), new]),
            more_rows(self.bias[:, None]),
        )
        return recur_fused(
            lambda memory, product: _gru_next(memory, *jnp.split(product, 4)),
            jnp.concatenate(columns, 1),
            carry,
            x,
            first,
        )


def _gru_next(memory: Array, reset: Array, keep: Array, new_x: Array, new_h: Array) -> Array:
    new = jnp.tanh(new_x + sigmoid(reset) * new_h)
    return new + sigmoid(keep) * (memory - new)
