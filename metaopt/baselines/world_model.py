"""The world model of PlaNet and Dreamer: filter real histories, and imagine what follows.

It is their recurrent state-space model (RSSM), with dense layers for state vectors.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt.agents.inputs import Moments, as_vector, saturated, size_of
from metaopt.networks.layers import Mlp, ranked_like
from metaopt.networks.recurrent import Gru
from metaopt.rollout import select
from metaopt.types import Array, Box, Key, Params, Percept, Spec

_MIN_STD = 0.1


class Gaussian(NamedTuple):
    """A diagonal Gaussian over the last axis."""

    mean: Array
    std: Array

    def draw(self, key: Key) -> Array:
        return self.mean + self.std * jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def kl(self, other: "Gaussian") -> Array:
        return distrax.Normal(*self).kl_divergence(distrax.Normal(*other)).sum(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RssmConfig:
    """The defaults are Dreamer's.

    Attributes:
        deterministic, stochastic: The sizes of the two parts of the latent state.
        layers, width, activation: The hidden layers of the encoder and of each head.
        continuation: Predict terminations. It is turned on where the task has them.
        normalise: Standardise observations and scale rewards.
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


def require_modellable(spec: Spec) -> None:
    action = spec.action
    span = np.subtract(action.high, action.low) if isinstance(action, Box) else np.nan
    if not np.all(np.isfinite(span) & (span > 0)):
        raise checks.UsageError(
            f"PlaNet and Dreamer need bounded continuous actions, not {action}."
        )
    if spec.hides_reward:
        raise checks.UsageError(
            "PlaNet and Dreamer model the rewards they perceive, and these are hidden."
        )
    if not size_of(spec.observation):
        raise checks.UsageError("PlaNet and Dreamer need observations, and this task shows none.")


@dataclasses.dataclass(frozen=True)
class WorldModel:
    """Its parameters are a dict: `model`, and the moments `normaliser` and `rewards`.

    One step of the model spans `action_repeat` steps of the task. It takes controls, which are
    actions flattened and rescaled to [−1, 1]. All methods take any leading batch axes.
    """

    spec: Spec
    config: RssmConfig
    action_repeat: int = 1

    @property
    def control_size(self) -> int:
        return size_of(self.spec.action)

    def _action_range(self, like: Array) -> tuple[Array, Array]:
        """The lowest action and the way from there to the highest, to broadcast against `like`."""
        assert isinstance(self.spec.action, Box)
        low, high = (np.asarray(x, np.float32) for x in self.spec.action.bounds)
        return ranked_like(like, low), ranked_like(like, high - low)

    def to_control(self, action: Array) -> Array:
        low, span = self._action_range(action)
        return as_vector(self.spec.action, 2 * (action - low) / span - 1)

    def to_action(self, control: Array) -> Array:
        control = control.reshape(*control.shape[:-1], *self.spec.action.zeros().shape)
        low, span = self._action_range(control)
        return low + span * (control + 1) / 2

    @property
    def _network(self) -> Rssm:
        return Rssm(self.config, size_of(self.spec.observation))

    def apply(self, params: Params, method: str, *inputs: Any) -> Any:
        """Call a method of `Rssm`."""
        return self._network.apply(params["model"], *inputs, method=method)

    def init(self, key: Key) -> Params:
        size = size_of(self.spec.observation)
        control, observation = (jnp.zeros(n, jnp.float32) for n in (self.control_size, size))
        model = self._network.init(key, self.initial_latent(), control, observation)
        return {"model": model, "normaliser": Moments.empty(size), "rewards": Moments.empty()}

    def initial_latent(self, *batch: int) -> Latent:
        sizes = self.config.deterministic, self.config.stochastic
        return Latent(*(jnp.zeros((*batch, size), jnp.float32) for size in sizes))

    def with_normaliser(
        self, params: Params, percepts: Percept, combine: Callable[[Array], Array]
    ) -> Params:
        """The parameters, with the outcomes of unrepeated steps added to the moments."""
        if not self.config.normalise:
            return params
        observations = as_vector(self.spec.observation, percepts.observation)
        return params | {
            "normaliser": params["normaliser"].updated(observations, combine),
            "rewards": params["rewards"].updated(percepts.reward, combine),
        }

    def encode_observation(self, params: Params, observation: Array) -> Array:
        """An observation as the model reads and predicts it."""
        vector = as_vector(self.spec.observation, observation)
        return (
            params["normaliser"].standardise(vector) if self.config.normalise else saturated(vector)
        )

    def encode_reward(self, params: Params, reward: Array) -> Array:
        """The summed reward of one repeat, as the model predicts it."""
        if not self.config.normalise:
            return reward
        return (reward / self.action_repeat - params["rewards"].mean) / params["rewards"].std

    def filter(
        self, params: Params, key: Key, latent: Latent, percepts: Percept
    ) -> tuple[Latent, Gaussian]:
        """Follow percepts [time, ...] from `latent`, starting afresh with each episode.

        Returns:
            The latent state drawn after each percept, and the posterior that it was drawn from.
        """
        observations = self.encode_observation(params, percepts.observation)
        embeddings = self.apply(params, "embed", observations)
        controls = jnp.where(percepts.first[..., None], 0.0, self.to_control(percepts.action))

        def step(latent: Latent, inputs: tuple) -> tuple[Latent, tuple[Latent, Gaussian]]:
            noise, first, control, embedding = inputs
            latent = select(first, self.initial_latent(*first.shape), latent)
            deterministic = self.apply(params, "advance", latent, control)
            posterior = self.apply(params, "posterior", deterministic, embedding)
            latent = Latent(deterministic, posterior.mean + posterior.std * noise)
            return latent, (latent, posterior)

        noise = jax.random.normal(key, (*percepts.first.shape, self.config.stochastic), jnp.float32)
        return jax.lax.scan(step, latent, (noise, percepts.first, controls, embeddings))[1]

    def imagine(self, params: Params, key: Key, latent: Latent, control: Array) -> Latent:
        """Draw the next latent state from the prior, differentiably."""
        deterministic = self.apply(params, "advance", latent, control)
        return Latent(deterministic, self.apply(params, "prior", deterministic).draw(key))

    def reward_and_continuation(self, params: Params, latent: Latent) -> tuple[Array, Array]:
        """The scaled reward on arriving in `latent`, and the probability of going on from it."""
        reward = self.apply(params, "reward", latent)
        if not self.config.continuation:
            return reward, jnp.ones_like(reward)
        # The mean reward is what staying alive is worth. It matters only where episodes can end.
        reward += params["rewards"].mean / params["rewards"].std
        return reward, jax.nn.sigmoid(self.apply(params, "continuation", latent))
