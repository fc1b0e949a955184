"""The LSTM, whose whole-sequence path is the hot loop of meta-training."""

import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from metaopt.networks import autocast
from metaopt.networks.layers import sigmoid
from metaopt.networks.products import weights_first
from metaopt.networks.recurrent import Recurrent
from metaopt.networks.time_loops import recur_fused
from metaopt.types import Array

Carry = tuple[Array, Array]
Gates = tuple[Array, ...]
_FEW_INPUTS = 8  # Too few to be worth a product of their own.
_STORED = "gates"
_KEEP_GATES = jax.checkpoint_policies.save_only_these_names(_STORED)


# JAX would store three times as much of each step, which takes longer than computing it again.
@functools.partial(jax.checkpoint, prevent_cse=False, policy=_KEEP_GATES)
def _next(cell: Array, activations: Array) -> Carry:
    write, forget, new, show = _gates(activations)
    cell = forget * cell + write * new
    return cell, show * jnp.tanh(cell)


@jax.custom_jvp
def _gates(activations: Array) -> Gates:
    write, forget, new, show = jnp.split(activations, 4)
    return sigmoid(write), sigmoid(forget + 1), jnp.tanh(new), sigmoid(show)


@_gates.defjvp
def _gates_tangent(primals: tuple, tangents: tuple) -> tuple[Gates, Gates]:
    write, forget, new, show = gates = checkpoint_name(_gates(*primals), _STORED)
    slopes = write * (1 - write), forget * (1 - forget), 1 - new * new, show * (1 - show)
    # The backward pass joins these as one row. XLA fuses any other join, which then loses its SIMD.
    rows = jnp.split(tangents[0].reshape(1, -1), 4, axis=1)
    return gates, tuple(x * row.reshape(x.shape) for x, row in zip(slopes, rows, strict=True))


class Lstm(Recurrent):
    """The memory is (cell, hidden). The forget gate has the usual offset of 1."""

    gate_count: ClassVar[int] = 4

    @staticmethod
    def gates(memory: Carry, from_input: Array, from_hidden: Array) -> Carry:
        return _next(memory[0], from_input + from_hidden)

    @nn.nowrap
    def initial(self) -> Carry:
        return jnp.zeros(self.width, jnp.float32), jnp.zeros(self.width, jnp.float32)

    def update(self, memory: Carry, x: Array) -> Carry:
        if self.inputs >= _FEW_INPUTS or autocast.is_active():
            return super().update(memory, x)
        kernel = jnp.concatenate([self.kernels["input"], self.kernels["hidden"]], 1)
        product = weights_first(kernel, jnp.concatenate([x, memory[1]], -1))
        carry = _next(jnp.moveaxis(memory[0], -1, 0), product + self.bias_like(product))
        return jnp.moveaxis(carry[0], 0, -1), jnp.moveaxis(carry[1], 0, -1)

    @nn.nowrap
    def sweep(
        self, input_kernel: Array, carry: Carry, x: Array, first: Array | None
    ) -> tuple[Carry, Array]:
        if x.shape[1] <= self.width:
            return super().sweep(input_kernel, carry, x, first)
        weights = jnp.concatenate([input_kernel, self.kernels["hidden"], self.bias[:, None]], 1)
        return recur_fused(
            lambda carry, product: _next(carry[0], product), weights, carry, x, first
        )
