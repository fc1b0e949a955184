"""A gradient penalty that keeps a network near 1-Lipschitz on its data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from metaopt.types import Array, Key

_TINY = 1e-8


def length(x: Array) -> Array:
    """The Euclidean norm along the last axis, with a finite gradient at zero."""
    return optax.safe_norm(x, _TINY, axis=-1)


def local_slope(function: Callable[[Array], Array], key: Key, x: Array) -> Array:
    """The Jacobian's spectral norm [...] at each point x [..., inputs], from below.

    It takes one power iteration from a random direction, which is exact for a single output.
    """
    output, pull_back = jax.vjp(function, x)
    (steep,) = pull_back(jax.random.normal(key, output.shape, output.dtype))
    direction = jax.lax.stop_gradient(steep / length(steep)[..., None])
    # The pull-back's own pull-back is the forward derivative, with no second forward pass.
    (image,) = jax.vjp(pull_back, jnp.zeros_like(output))[1]((direction,))
    return length(image)


def gradient_penalty(function: Callable[[Array], Array], key: Key, x: Array) -> Array:
    """The squared excess [...] of the slope over 1. A flatter function is Lipschitz too."""
    return jnp.square(jax.nn.relu(local_slope(function, key, x) - 1))
