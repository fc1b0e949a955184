"""Linear regression in context: predict each y = w·x + noise from its x and the earlier pairs."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.sums import summed
from metaopt.envs.prediction import MAX_HORIZON
from metaopt.types import Array, Box, Key, Spec, TimeStep

MAX_DIMENSION, MAX_POOL = 256, 2**16
_LEAST_NOISE = 1e-10  # As a share of the signal's variance. Float32 resolves no less.


class RegressionState(NamedTuple):
    weights: Array
    inputs: Array
    time: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression:
    """Predict y = w·x + noise from x and the earlier pairs. Each episode draws a Gaussian w.

    Each x is standard normal. An observation is the last y, followed by the next x.

    Attributes:
        variance: Of each weight, whose mean is 0.
        pool: If given, so many weight vectors are drawn once, from `pool_seed`, and each episode
            takes one of them (Raventós et al., 2023).
    """

    dimension: int = 5
    noise_variance: float = 0.25
    variance: float = 1.0
    horizon: int = 32
    pool: int | None = None
    pool_seed: int = 0

    optimum_class: ClassVar[str] = "metaopt.bayes.linear.regression:RegressionOptimum"

    def __post_init__(self) -> None:
        checks.count(1, MAX_DIMENSION, dimension=self.dimension)
        checks.positive(noise_variance=self.noise_variance, variance=self.variance)
        checks.number(
            "noise_variance / variance",
            self.noise_variance / self.variance,
            lambda ratio: ratio >= _LEAST_NOISE,
            f"at least {_LEAST_NOISE:g}, or rounding would drown the noise",
        )
        checks.count(1, MAX_HORIZON, horizon=self.horizon)
        checks.count(0, 2**32 - 1, pool_seed=self.pool_seed)
        if self.pool is not None:
            checks.count(1, MAX_POOL, pool=self.pool)

    @property
    def spec(self) -> Spec:
        return Spec(
            observation=Box((1 + self.dimension,)),
            action=Box(()),
            inputs=self.dimension,
            horizon=self.horizon,
            truncates=False,
            forecast="normal",
        )

    @property
    def pool_weights(self) -> Array:
        """[pool, dimension]. A larger pool begins with the vectors of a smaller one."""
        # NumPy promises that this generator's stream will never change.
        draws = np.random.RandomState(self.pool_seed).randn(self.pool or 0, self.dimension)
        return self.variance**0.5 * jnp.asarray(draws, jnp.float32)

    def reset(self, key: Key) -> tuple[RegressionState, TimeStep]:
        weights_key, inputs_key = jax.random.split(key)
        inputs = jax.random.normal(inputs_key, (self.dimension,), jnp.float32)
        state = RegressionState(self._weights(weights_key), inputs, jnp.zeros((), jnp.int32))
        return state, TimeStep.make(jnp.pad(inputs, (1, 0)))

    def step(
        self, key: Key, state: RegressionState, action: Array
    ) -> tuple[RegressionState, TimeStep]:
        draws = jax.random.normal(key, (1 + self.dimension,), jnp.float32)
        observation = draws.at[0].set(self._target(state.weights, state.inputs, draws[0]))
        state = RegressionState(state.weights, draws[1:], state.time + 1)
        return state, TimeStep.make(observation, terminated=state.time >= self.horizon)

    def sample_observations(self, key: Key) -> Array:
        """A whole episode [horizon, 1 + dimension]: each y, followed by its own x."""
        weights_key, key = jax.random.split(key)
        draws = jax.random.normal(key, (self.horizon, 1 + self.dimension), jnp.float32)
        targets = self._target(self._weights(weights_key)[None], draws[:, 1:], draws[:, 0])
        return draws.at[:, 0].set(targets)

    def _weights(self, key: Key) -> Array:
        if self.pool is None:
            return self.variance**0.5 * jax.random.normal(key, (self.dimension,), jnp.float32)
        return self.pool_weights[jax.random.randint(key, (), 0, self.pool)]

    def _target(self, weights: Array, inputs: Array, noise: Array) -> Array:
        return summed(weights * inputs) + self.noise_variance**0.5 * noise
