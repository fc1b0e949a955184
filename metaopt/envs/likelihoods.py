"""How observations follow from a task's hidden parameter."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs.sampling import Shape, open_uniform
from metaopt.types import Array, Box, Discrete, Key

MAX_CATEGORIES = 1000
# A smaller rate would give observations whose sum overflows float32.
_MIN_RATE = 1e-30


@dataclasses.dataclass(frozen=True)
class Bernoulli:
    """Coin flips, whose hidden parameter is the probability of a 1."""

    forecast: ClassVar[str] = "bernoulli"
    space: ClassVar[Discrete] = Discrete(2)

    def sample(self, key: Key, parameter: Array, size: Shape = ()) -> Array:
        return (open_uniform(key, size) < parameter).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Rolls of a die, whose hidden parameter is the vector of probabilities."""

    categories: int
    forecast: ClassVar[str] = "categorical"

    def __post_init__(self) -> None:
        checks.count(2, MAX_CATEGORIES, categories=self.categories)

    @property
    def space(self) -> Discrete:
        return Discrete(self.categories)

    def sample(self, key: Key, parameter: Array, size: Shape = ()) -> Array:
        draws = open_uniform(key, size)[..., None]
        passed = draws > jax.lax.broadcast_to_rank(jnp.cumsum(parameter[:-1]), draws.ndim)
        return passed.sum(-1, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Exponential:
    """Exponential draws, whose hidden parameter is the rate."""

    forecast: ClassVar[str] = "lomax"
    space: ClassVar[Box] = Box((), low=0.0)

    def sample(self, key: Key, parameter: Array, size: Shape = ()) -> Array:
        return -jnp.log(open_uniform(key, size)) / jnp.maximum(parameter, _MIN_RATE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian:
    """Gaussian draws, whose hidden parameter is the mean. The variance is known."""

    noise_variance: float = 1.0
    forecast: ClassVar[str] = "normal"
    space: ClassVar[Box] = Box(())

    def __post_init__(self) -> None:
        checks.non_negative(noise_variance=self.noise_variance)

    def sample(self, key: Key, parameter: Array, size: Shape = ()) -> Array:
        return parameter + self.noise_variance**0.5 * jax.random.normal(key, size, jnp.float32)


Likelihood = Bernoulli | Categorical | Exponential | Gaussian
