"""The AIS approximator (r̂, P̂): what follows an information state and an action."""

import flax.linen as nn
import jax.numpy as jnp

from metaopt._utils import lazy
from metaopt.networks.layers import Mlp
from metaopt.types import Array, Distribution

# Simulators are deterministic, so without a floor the likelihood would have no maximum.
MIN_STD = 0.01


class Approximator(nn.Module):
    """One hidden layer on (Z, A), then the reward and the next observation's distribution.

    That is a softmax if `finite`, and otherwise a mixture of `components` diagonal Gaussians.
    """

    width: int
    observation_size: int
    finite: bool
    components: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> tuple[Array, Distribution]:
        hidden = Mlp(1, self.width, "elu")(jnp.concatenate([features, action], axis=-1))
        reward = nn.Dense(1, name="reward")(hidden)[..., 0]
        if self.observation_size == 0:
            return reward, None
        if self.finite:
            return reward, lazy.distrax.Categorical(nn.Dense(self.observation_size)(hidden))

        def per_component(name: str) -> Array:
            flat = nn.Dense(self.components * self.observation_size, name=name)(hidden)
            return flat.reshape(*flat.shape[:-1], self.components, self.observation_size)

        mean, std = per_component("mean"), nn.softplus(per_component("std")) + MIN_STD
        if self.components == 1:
            return reward, lazy.distrax.Independent(
                lazy.distrax.Normal(mean[..., 0, :], std[..., 0, :]), 1
            )
        weights = lazy.distrax.Categorical(nn.Dense(self.components, name="weights")(hidden))
        gaussians = lazy.distrax.Independent(lazy.distrax.Normal(mean, std), 1)
        return reward, lazy.distrax.MixtureSameFamily(weights, gaussians)
