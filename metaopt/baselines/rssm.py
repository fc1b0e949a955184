"""The recurrent state-space model of PlaNet and Dreamer, with dense layers for state vectors."""

import dataclasses
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.baselines.gaussian import Gaussian
from metaopt.networks.layers import Mlp
from metaopt.networks.recurrent import Gru
from metaopt.types import Array

_MIN_STD = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class RssmConfig:
    """The defaults are Dreamer's.

    Attributes:
        deterministic: The size of the GRU, and of the hidden layers of prior and posterior.
        stochastic: The size of the Gaussian part of the state.
        layers: Hidden layers of `width` in the encoder and in each head, actor and value included.
        continuation: Predict whether the episode goes on, for tasks that terminate.
        normalise: Standardise observations and scale rewards by their running moments.
    """

    deterministic: int = 200
    stochastic: int = 30
    layers: int = 3
    width: int = 300
    activation: Literal["relu", "tanh", "elu"] = "elu"
    continuation: bool = True
    normalise: bool = True

    def __post_init__(self) -> None:
        checks.count(
            1, 8192, deterministic=self.deterministic, stochastic=self.stochastic, width=self.width
        )
        checks.count(1, 64, layers=self.layers)

    def mlp(self, outputs: int | None = None) -> Mlp:
        return Mlp(self.layers, self.width, self.activation, outputs=outputs)


class Latent(NamedTuple):
    deterministic: Array
    stochastic: Array

    @property
    def features(self) -> Array:
        return jnp.concatenate(self, axis=-1)


class Rssm(nn.Module):
    """h′ = f(h, s, a), with the prior p(s′ | h′) and the posterior q(s′ | h′, o′).

    The heads read a latent state, and predict the step that arrived in it.
    """

    config: RssmConfig
    observation_size: int

    def setup(self) -> None:
        config, size = self.config, self.config.deterministic
        self.encoder = config.mlp()
        self.cell_input = Mlp(1, size, config.activation)
        self.cell = Gru(size, size)
        self.prior_head = Mlp(1, size, config.activation, outputs=2 * config.stochastic)
        self.posterior_head = Mlp(1, size, config.activation, outputs=2 * config.stochastic)
        self.observation_head = config.mlp(self.observation_size)
        self.reward_head = config.mlp(1)
        self.continuation_head = config.mlp(1)

    def __call__(self, latent: Latent, action: Array, observation: Array) -> tuple:
        """Every part once, which creates the parameters."""
        deterministic = self.advance(latent, action)
        beliefs = self.prior(deterministic), self.posterior(deterministic, self.embed(observation))
        continuation = self.continuation(latent) if self.config.continuation else None
        return beliefs, self.observation(latent), self.reward(latent), continuation

    def embed(self, observation: Array) -> Array:
        return self.encoder(observation)

    def advance(self, latent: Latent, action: Array) -> Array:
        inputs = self.cell_input(jnp.concatenate([latent.stochastic, action], axis=-1))
        return self.cell.update(latent.deterministic, inputs)

    def prior(self, deterministic: Array) -> Gaussian:
        return _gaussian(self.prior_head(deterministic))

    def posterior(self, deterministic: Array, embedding: Array) -> Gaussian:
        return _gaussian(self.posterior_head(jnp.concatenate([deterministic, embedding], axis=-1)))

    def observation(self, latent: Latent) -> Array:
        return self.observation_head(latent.features)

    def reward(self, latent: Latent) -> Array:
        return self.reward_head(latent.features)[..., 0]

    def continuation(self, latent: Latent) -> Array:
        """The logit of the episode not having terminated."""
        return self.continuation_head(latent.features)[..., 0]


def _gaussian(outputs: Array) -> Gaussian:
    mean, std = jnp.split(outputs, 2, axis=-1)
    return Gaussian(mean, nn.softplus(std) + _MIN_STD)
