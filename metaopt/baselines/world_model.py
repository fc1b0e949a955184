"""A learnt model of a task: filter real histories, and imagine what follows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.agents.inputs import Moments, as_vector, saturated, size_of
from metaopt.baselines.gaussian import Gaussian
from metaopt.baselines.rssm import Latent, Rssm, RssmConfig
from metaopt.rollout import select
from metaopt.types import Array, Box, Key, Params, Percept, Spec


def require_modellable(spec: Spec) -> None:
    action = spec.action
    span = np.subtract(action.high, action.low) if isinstance(action, Box) else np.nan
    if not np.all(np.isfinite(span) & (span > 0)):
        raise UsageError(f"PlaNet and Dreamer need bounded continuous actions, not {action}.")
    if spec.hides_reward:
        raise UsageError(
            "PlaNet and Dreamer model the rewards they perceive, and these are hidden."
        )
    if not size_of(spec.observation):
        raise UsageError("PlaNet and Dreamer need observations, and this task shows none.")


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

    @property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest action, and the way from there to the highest."""
        assert isinstance(self.spec.action, Box)
        low, high = (
            np.asarray(x, np.float32) for x in (self.spec.action.low, self.spec.action.high)
        )
        return low, np.asarray(high - low)

    def to_control(self, action: Array) -> Array:
        low, span = self._range
        return as_vector(self.spec.action, 2 * (action - low) / span - 1)

    def to_action(self, control: Array) -> Array:
        low, span = self._range
        shape = (*control.shape[:-1], *self.spec.action.zeros().shape)
        return low + span * (control.reshape(shape) + 1) / 2

    @property
    def _network(self) -> Rssm:
        return Rssm(self.config, size_of(self.spec.observation))

    def apply(self, params: Params, method: str, *inputs: Any) -> Any:
        """Call a method of `Rssm`."""
        return self._network.apply(params["model"], *inputs, method=method)

    def init(self, key: Key) -> Params:
        size = size_of(self.spec.observation)
        inputs = self.initial_latent(), jnp.zeros(self.control_size), jnp.zeros(size)
        model = self._network.init(key, *inputs)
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
            latent = select(first, self.initial_latent(), latent)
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

    def payoff(self, params: Params, latent: Latent) -> tuple[Array, Array]:
        """The scaled reward on arriving in `latent`, and the probability of going on from it."""
        reward = self.apply(params, "reward", latent)
        if not self.config.continuation:
            return reward, jnp.ones_like(reward)
        # The mean reward is what staying alive is worth. It matters only where episodes can end.
        reward += params["rewards"].mean / params["rewards"].std
        return reward, jax.nn.sigmoid(self.apply(params, "continuation", latent))
