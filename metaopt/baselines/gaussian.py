"""The beliefs of variational models, as plain arrays that scans and indexing carry."""

from typing import NamedTuple

import distrax
import jax

from metaopt.types import Array, Key


class Gaussian(NamedTuple):
    """A diagonal Gaussian over the last axis."""

    mean: Array
    std: Array

    def draw(self, key: Key) -> Array:
        return self.mean + self.std * jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def kl(self, other: "Gaussian") -> Array:
        return distrax.Normal(*self).kl_divergence(distrax.Normal(*other)).sum(-1)
