"""The beliefs of a bandit player about Gaussian arms, each of which has its own noise."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct

from metaopt.envs import priors
from metaopt.types import Array


class GaussianArms(struct.PyTreeNode):
    """Belief [..., arm, 2]: the mean and a tally. Data [..., arm, 2]: the rewards' sum and number.

    The tally is the precision, from which the optimal player also tells the time. If an arm's prior
    or noise has no variance, its precision is or becomes infinite, so its tally counts its pulls.

    Attributes:
        variance, noise: [arm]. The variances of the prior and of a reward.
        first_tally, pulls_per_tally: [arm].
    """

    variance: Any
    noise: Any
    first_tally: Any
    pulls_per_tally: Any
    signed = np.array([True, False])

    @classmethod
    def of(cls, variance: Any, noise: Any, xp: Any = np) -> "GaussianArms":
        """`xp` is `jax.numpy` for traced variances."""
        counted = (variance == 0) | (noise == 0)
        first_tally = xp.where(counted, 0, 1 / xp.where(counted, 1, variance))
        return cls(variance, noise, first_tally, xp.where(counted, 1, noise))

    @classmethod
    def from_priors(cls, arms: Sequence[priors.Normal]) -> "GaussianArms":
        return cls.of(*np.array([(arm.variance, arm.noise_variance) for arm in arms], float).T)

    def statistics(self, reward: Array) -> Array:
        return jnp.stack([reward, jnp.ones_like(reward)]).astype(jnp.float32)

    def posterior(self, belief: Array, data: Array) -> Array:
        mean, variance = belief[..., 0], self.variance_of_mean(belief)
        total, count = data[..., 0], data[..., 1]
        spread = count * variance + _like(self.noise, belief)
        gain = variance / jnp.where(spread > 0, spread, 1)
        tally = belief[..., 1] + count / _like(self.pulls_per_tally, belief)
        return jnp.stack([mean + gain * (total - count * mean), tally], -1)

    def mean(self, belief: Array) -> Array:
        return belief[..., 0]

    def variance_of_mean(self, belief: Array) -> Array:
        counted, tally = self.first_tally == 0, belief[..., 1]
        left = _like(self.variance, belief) * jnp.clip(1 - tally, 0, 1)
        return jnp.where(counted, left, 1 / jnp.where(counted, 1, tally))

    def variance_of_move(self, belief: Array, pulls: Any) -> Array:
        """That of the change in each posterior mean over some more pulls."""
        variance = self.variance_of_mean(belief)
        spread = pulls * variance + _like(self.noise, belief)
        return variance * (pulls * variance / jnp.where(spread > 0, spread, 1))

    def pulls(self, belief: Array) -> Array:
        gained = belief[..., 1] - _like(self.first_tally, belief)
        return gained * _like(self.pulls_per_tally, belief)


def _like(values: Any, belief: Array) -> Array:
    return values.astype(belief.dtype)
