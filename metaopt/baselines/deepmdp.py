"""DeepMDP (Gelada et al. 2019), as an auxiliary loss of the on-policy learners.

A gradient penalty keeps its latent model near 1-Lipschitz on the data.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks
from metaopt.agents.inputs import Moments, as_vector
from metaopt.agents.network import NetworkAgent
from metaopt.learners.auxiliary import Outcome
from metaopt.networks.layers import Mlp
from metaopt.types import Array, Key, Metrics, Params

_TINY = 1e-8


def _norm(x: Array) -> Array:
    """The Euclidean norm along the last axis, with a finite gradient at zero."""
    return optax.safe_norm(x, _TINY, axis=-1)


def local_slope(function: Callable[[Array], Array], key: Key, x: Array) -> Array:
    """The Jacobian's spectral norm [...] at each point x [..., inputs], from below.

    It takes one power iteration from a random direction, which is exact for a single output.
    """
    output, pull_back = jax.vjp(function, x)
    (steep,) = pull_back(jax.random.normal(key, output.shape, output.dtype))
    direction = jax.lax.stop_gradient(steep / _norm(steep)[..., None])
    # The pull-back's own pull-back is the forward derivative, with no second forward pass.
    (image,) = jax.vjp(pull_back, jnp.zeros_like(output))[1]((direction,))
    return _norm(image)


def gradient_penalty(function: Callable[[Array], Array], key: Key, x: Array) -> Array:
    """The squared excess [...] of the slope over 1. A flatter function is Lipschitz too."""
    return jnp.square(jax.nn.relu(local_slope(function, key, x) - 1))


class LatentMdp(nn.Module):
    """Two deterministic networks, each with one hidden layer."""

    width: int

    @nn.compact
    def __call__(self, latent: Array, action: Array) -> tuple[Array, Array]:
        """The reward [..., 1] and the next latent state."""
        inputs = jnp.concatenate([latent, action], axis=-1)
        reward = Mlp(1, self.width, "tanh", outputs=1, name="reward")
        transition = Mlp(1, self.width, "tanh", outputs=latent.shape[-1], name="transition")
        return reward(inputs), transition(inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepMdp:
    """The features φ(s) must predict the reward and their own successor φ(s′).

    The latent transition is deterministic, so its Wasserstein loss is a Euclidean distance.

    A constant φ has no transition loss, so the metric `latent_error` should lie well below
    `latent_motion`, the mean ‖φ(s′) − φ(s)‖, which should stay away from zero. Neither paper gives
    sizes or weights for these tasks, so the defaults are ours.

    Attributes:
        reward_weight, transition_weight, penalty_weight: The weights of the two losses, and of the
            Lipschitz penalty on both latent models.
        learning_rate, width: The step size, and the latent models' hidden layer.
    """

    reward_weight: float = 1.0
    transition_weight: float = 1.0
    penalty_weight: float = 0.01
    learning_rate: float = 3e-4
    width: int = 64

    def __post_init__(self) -> None:
        checks.non_negative(
            reward_weight=self.reward_weight,
            transition_weight=self.transition_weight,
            penalty_weight=self.penalty_weight,
        )
        checks.positive(learning_rate=self.learning_rate)
        checks.count(1, 8192, width=self.width)

    @property
    def joint(self) -> bool:
        """Always: a constant φ has no transition loss, and the policy's gradient opposes that."""
        return True

    def init(self, key: Key, agent: NetworkAgent, features: Array) -> Params:
        if agent.config.memory != "none" or not agent.config.encoder_layers:
            raise checks.UsageError(
                "DeepMDP learns a memoryless encoder: it needs network.memory = none and "
                "network.encoder_layers of at least 1."
            )
        action = as_vector(agent.spec.action, agent.spec.action.zeros())
        return LatentMdp(self.width).init(key, features, action)

    def loss(
        self,
        agent: NetworkAgent,
        params: Params,
        key: Key,
        features: Array,
        outcome: Outcome,
        rewards: Moments,
    ) -> tuple[Array, Metrics]:
        """The loss and its mean errors, with `reward_error` in the task's units.

        `latent_motion` is the mean ‖φ(s′) − φ(s)‖: the `latent_error` of predicting no change.
        """
        action = as_vector(agent.spec.action, outcome.next_percept.action)
        model: Callable[[Array], Any] = functools.partial(
            LatentMdp(self.width).apply, params["auxiliary"], action=action
        )
        memory = agent.observe(params, None, agent.initial_memory(), outcome.next_percept)
        following = agent.features(params, memory)

        reward, predicted = model(features)
        target = (outcome.reward - rewards.mean) / rewards.std
        reward_loss = outcome.mean(jnp.abs(reward[..., 0] - target))
        transition_loss = outcome.mean(_norm(predicted - following))
        points = jax.lax.stop_gradient(features)
        penalty = outcome.mean(
            gradient_penalty(lambda latent: model(latent)[0], key, points)
            + gradient_penalty(lambda latent: model(latent)[1], key, points)
        )
        loss = self.reward_weight * reward_loss + self.transition_weight * transition_loss
        return loss + self.penalty_weight * penalty, {
            "reward_error": reward_loss * rewards.std,
            "latent_error": transition_loss,
            "latent_motion": outcome.mean(_norm(following - features)),
            "lipschitz_penalty": penalty,
        }
