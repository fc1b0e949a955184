"""Matrix products in the layouts that XLA's CPU kernels are quick at.

Those stream a left operand whose rows are contiguous, and repack the right one at each call. A
transposed left operand, which plain differentiation gives, runs at a third of the speed, so the
backward products are written out here. The barriers keep XLA from folding our transposes back in.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier as barrier

from metaopt._utils import hardware
from metaopt.networks import autocast
from metaopt.networks.linear_maps import linear_map
from metaopt.types import Array

# Below both, a layer's transposes cost more than they save.
_MANY_ROWS, _MANY_TERMS = 256, 2**20


def weights_first(kernel: Array, x: Array) -> Array:
    """From `kernel` [outputs, inputs] and `x` [..., inputs] to [outputs, ...]."""
    return barrier(jnp.tensordot(kernel, x, (1, -1)))


@jax.custom_jvp
def looped_product(kernel: Array, transposed: Array, x: Array) -> Array:
    """`kernel @ x` within a loop, before which the caller has made `transposed` from `kernel`."""
    return kernel @ x


@functools.partial(looped_product.defjvp, symbolic_zeros=True)
def _looped_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (kernel, transposed, x), (d_kernel, _, d_x) = primals, tangents
    product = looped_product(kernel, transposed, x)
    return product, _sum_of_terms(
        product,
        (lambda d: d @ x, d_kernel),
        (functools.partial(linear_map, _transposed_times, jnp.matmul, transposed), d_x),
    )


@jax.custom_jvp
def looped_row_product(kernel: Array, transposed: Array, x: Array) -> Array:
    """As `looped_product`, for `x @ kernel.T`."""
    return x @ transposed


@functools.partial(looped_row_product.defjvp, symbolic_zeros=True)
def _looped_row_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (kernel, transposed, x), (_, d_transposed, d_x) = primals, tangents
    by_x = functools.partial(linear_map, lambda k, d: d @ k.T, lambda k, y: y @ k, kernel)
    product = looped_row_product(kernel, transposed, x)
    return product, _sum_of_terms(product, (lambda d: x @ d, d_transposed), (by_x, d_x))


def _transposed_times(a: Array, b: Array) -> Array:
    return a.T @ b


def dense_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """`x @ kernel`, as the `dot_general` of a dense layer."""
    rows = math.prod(x.shape[:-1])
    if (rows < _MANY_ROWS and rows * kernel.size < _MANY_TERMS) or autocast.is_active():
        return x @ kernel
    return _tall_product(x.reshape(rows, -1), kernel).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _tall_product(x: Array, kernel: Array) -> Array:
    return barrier(x) @ kernel


@functools.partial(_tall_product.defjvp, symbolic_zeros=True)
def _tall_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, kernel), (d_x, d_kernel) = primals, tangents
    by_kernel = functools.partial(linear_map, jnp.matmul, tall_kernel_gradient, x)
    by_x = functools.partial(linear_map, lambda k, d: d @ k, lambda k, y: y @ k.T, kernel)
    product = _tall_product(x, kernel)
    return product, _sum_of_terms(product, (by_kernel, d_kernel), (by_x, d_x))


def with_bias(x: Array, bias: Array) -> Array:
    """`x + bias` in every row. The bias's gradient is a product, as a CPU's long sums are slow."""
    rows = math.prod(x.shape[:-1])
    if rows < _MANY_ROWS or autocast.is_active() or not hardware.on_cpu():
        return x + jax.lax.broadcast_to_rank(bias, x.ndim)
    return x + _repeated(jnp.ones((1, rows), x.dtype), bias).reshape(x.shape)


@jax.custom_jvp
def _repeated(ones: Array, bias: Array) -> Array:
    return ones.T * bias[None]


@_repeated.defjvp
def _repeated_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    summed = linear_map(_repeated, lambda ones, y: (barrier(ones) @ y)[0], primals[0], tangents[1])
    return _repeated(*primals), summed


def wide_product(kernel: Array, x: Array) -> Array:
    """`kernel @ x.T`, from `x` [examples, inputs] to [outputs, examples]."""
    return kernel @ x.T if autocast.is_active() else _wide_product(kernel, x)


@jax.custom_jvp
def _wide_product(kernel: Array, x: Array) -> Array:
    return kernel @ x.T


@functools.partial(_wide_product.defjvp, symbolic_zeros=True)
def _wide_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (kernel, x), (d_kernel, d_x) = primals, tangents
    maps = lambda k, d: k @ d.T, lambda k, y: tall_kernel_gradient(y, k)
    by_x, product = functools.partial(linear_map, *maps, kernel), _wide_product(kernel, x)
    return product, _sum_of_terms(product, (lambda d: d @ x.T, d_kernel), (by_x, d_x))


def tall_kernel_gradient(x: Array, cotangent: Array) -> Array:
    """`x.T @ cotangent`."""
    if x.shape[1] <= cotangent.shape[1]:  # Transpose whichever is smaller.
        return barrier(x.T) @ cotangent
    return barrier(barrier(cotangent.T) @ x).T


def _sum_of_terms(like: Array, *terms: tuple[Callable[[Array], Array], Any]) -> Array:
    """The sum of linear maps of tangents, leaving out those that are known to be zero."""
    parts = [linear(tangent) for linear, tangent in terms if not isinstance(tangent, SymbolicZero)]
    return functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(like)
