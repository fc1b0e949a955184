"""Dense layers, norms and gates, and the two initialisation schemes."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from metaopt._utils import checks
from metaopt.networks.products import dense_product, with_bias
from metaopt.types import Array

HIDDEN_GAIN = math.sqrt(2)
COSTLY = "costly"  # The `checkpoint_name` of what is better stored than computed again.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "elu": nn.elu,
}


def initialiser(scheme: str, gain: float = 1.0) -> nn.initializers.Initializer:
    """`gain` belongs to the orthogonal scheme; the truncated normal is the same for all layers."""
    if scheme == "orthogonal":
        return nn.initializers.orthogonal(gain)
    return nn.initializers.lecun_normal()


def ranked_like(x: Array, vector: ArrayLike) -> Array:
    """`vector` with leading axes of size 1, so that it broadcasts against `x`."""
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def sigmoid(x: Array) -> Array:
    """The same function as jax.nn.sigmoid, without its exponential, which is slower on CPU."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def linear(features: int, use_bias: bool = False, **options: Any) -> nn.Dense:
    return nn.Dense(features, use_bias, dot_general=dense_product, **options)


def by_head(x: Array, heads: int) -> Array:
    """From [..., features] to [..., heads, features / heads]."""
    return x.reshape(*x.shape[:-1], heads, -1)


def check_heads(heads: int, features: int, what: str = "network.width") -> None:
    checks.count(heads=heads)
    if features % heads:
        raise checks.UsageError(
            f"network.heads ({heads}) must divide {what} ({features}). Change either."
        )


def rms_norm(name: str | None = None) -> nn.RMSNorm:
    return nn.RMSNorm(epsilon=1e-5, name=name)


class Dense(nn.Module):
    """Flax's layer of this name, with the same parameters, and backward products of our own."""

    features: int
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        x, kernel, bias = nn.dtypes.promote_dtype(x, kernel, bias)
        return with_bias(dense_product(x, kernel), bias)


class Mlp(nn.Module):
    """`layers` hidden layers, then a linear one if `outputs` is given."""

    layers: int
    width: int
    activation: str = "relu"
    scheme: str = "truncated_normal"
    outputs: int | None = None
    output_gain: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(self.layers):
            x = self._dense(self.width, HIDDEN_GAIN)(x)
            x = _ACTIVATIONS[self.activation](x)
        if self.outputs is None:
            return x
        return self._dense(self.outputs, self.output_gain)(x)

    @nn.nowrap
    def _dense(self, width: int, gain: float) -> Dense:
        return Dense(width, initialiser(self.scheme, gain))
