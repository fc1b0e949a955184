"""The loop over time of a gated cell, in two layouts and as one fused product a step.

A kernel is [gates, width]. `Columns` keeps each example in a column, so that the kernel is the
left operand of every product, which is the quick one on a CPU: see `products`. A batch too narrow
to fill a vector register is quicker as `Rows`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from metaopt.networks.linear_maps import linear_map
from metaopt.networks.products import looped_product, looped_row_product, tall_kernel_gradient
from metaopt.types import Array, Memory

# The next memory, from the last one and both parts of the gates. Features lie along axis 0.
Gates = Callable[[Memory, Array, Array], Memory]


def hidden(carry: Memory) -> Array:
    return jax.tree.leaves(carry)[-1]


def cleared(carry: Memory, first: Array | None) -> Memory:
    """Zero a memory where an episode starts."""
    return carry if first is None else jax.tree.map(lambda x: jnp.where(first, 0.0, x), carry)


class Columns:
    """One step's arrays are [features, batch]."""

    @staticmethod
    def product(kernel: Array, transposed: Array, x: Array) -> Array:
        return looped_product(kernel, transposed, x)

    @staticmethod
    def all_products(operands: Array, kernel: Array) -> Array:
        return jnp.einsum("gw,twb->tgb", kernel, operands)

    @staticmethod
    def kernel_gradient(operands: Array, by_product: Array) -> Array:
        def side_by_side(steps: Array) -> Array:
            return steps.swapaxes(0, 1).reshape(steps.shape[1], -1)

        return side_by_side(by_product) @ side_by_side(operands).T


class Rows:
    """One step's arrays are [batch, features]."""

    @staticmethod
    def product(kernel: Array, transposed: Array, x: Array) -> Array:
        return looped_row_product(kernel, transposed, x)

    @staticmethod
    def all_products(operands: Array, kernel: Array) -> Array:
        return operands @ kernel.T

    @staticmethod
    def kernel_gradient(operands: Array, by_product: Array) -> Array:
        rows = (x.reshape(-1, x.shape[-1]) for x in (operands, by_product))
        return barrier(tall_kernel_gradient(*rows)).T


Layout = type[Columns] | type[Rows]


def recur_fused(
    advance: Callable[[Memory, Array], Memory],
    weights: Array,
    carry: Memory,
    x: Array,
    first: Array | None,
) -> tuple[Memory, Array]:
    """As `recur` in columns, with one product a step: `weights` times (input, hidden, 1).

    In a batch wider than the cell, the gates outweigh the weights, so this beats storing their
    parts. `x` is [time, batch, inputs].
    """
    # The backward pass sums over steps in the shape of `flat`, whose one row fills the registers.
    flat, transposed = weights.ravel(), weights.T

    def step(carry: Memory, given: tuple) -> tuple[Memory, Array]:
        x, first = given
        carry = cleared(carry, first)
        operand = jnp.concatenate([x, hidden(carry), jnp.ones_like(x[:1])])
        product = looped_product(flat.reshape(weights.shape), transposed, operand)
        carry = advance(carry, product)
        return carry, hidden(carry)

    return jax.lax.scan(step, carry, (x.mT, first))


def recur_plainly(
    gates: Gates, kernel: Array, carry: Memory, inputs: Array, first: Array | None
) -> tuple[Memory, Array]:
    """As `recur` in columns, with the derivative that JAX gives it."""

    def step(carry: Memory, given: tuple) -> tuple[Memory, Array]:
        carry = cleared(carry, given[1])
        carry = gates(carry, given[0], kernel @ hidden(carry))
        return carry, hidden(carry)

    return jax.lax.scan(step, carry, (inputs, first))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def recur(
    layout: Layout, gates: Gates, kernel: Array, carry: Memory, inputs: Array, first: Array | None
) -> tuple[Memory, Array]:
    """The last memory and every step's hidden vector, from the gates' `inputs` [time, ...]."""
    probes = jnp.zeros(len(inputs), inputs.dtype)
    return _scan(layout, gates, kernel, first, probes, carry, inputs)[0]


@recur.defjvp
def _recur_tangent(layout: Layout, gates: Gates, primals: tuple, tangents: tuple) -> tuple:
    # The kernel's derivative is one product outside the loop, and not a sum within it.
    (kernel, carry, inputs, first), (d_kernel, d_carry, d_inputs, _) = primals, tangents
    scan = functools.partial(_scan, layout, gates, kernel, first)
    result, push, operands = jax.linearize(
        scan, jnp.zeros_like(inputs), carry, inputs, has_aux=True
    )
    d_products = linear_map(layout.all_products, layout.kernel_gradient, operands, d_kernel)
    return result, push(d_products, d_carry, d_inputs)


def _scan(
    layout: Layout,
    gates: Gates,
    kernel: Array,
    first: Array | None,
    probes: Array,
    carry: Memory,
    inputs: Array,
) -> tuple[tuple[Memory, Array], Array]:
    """The result, and each step's operand. `probes` are zeros, added to each step's product."""
    transposed = kernel.T
    if layout is Rows:
        gates, first = jax.vmap(gates), None if first is None else first[..., None]
        kernel, transposed = barrier((kernel, transposed))

    def step(carry: Memory, given: tuple) -> tuple[Memory, Any]:
        from_input, first, probe = given
        from_input = from_input.reshape(inputs.shape[1:])
        carry = cleared(carry, first)
        operand = hidden(carry)
        carry = gates(carry, from_input, layout.product(kernel, transposed, operand) + probe)
        return carry, (hidden(carry), operand)

    rows = inputs.reshape(len(inputs), -1)  # XLA would leave each step's scattered, and lose SIMD.
    carry, (outputs, operands) = jax.lax.scan(step, carry, (rows, first, probes))
    return (carry, outputs), operands
