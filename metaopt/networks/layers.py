"""Dense stacks, and the two initialisation schemes."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from metaopt.networks.products import dense_product
from metaopt.types import Array

HIDDEN_GAIN = math.sqrt(2)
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
    def _dense(self, width: int, gain: float) -> nn.Dense:
        return nn.Dense(
            width, kernel_init=initialiser(self.scheme, gain), dot_general=dense_product
        )
