"""DeepMDP (Gelada et al. 2019), as an auxiliary loss of the on-policy learners."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.agents.inputs import Moments, as_vector, size_of
from metaopt.agents.network import NetworkAgent
from metaopt.baselines.latent_mdp import LatentMdp
from metaopt.baselines.lipschitz import gradient_penalty, length
from metaopt.learners.auxiliary import Outcome
from metaopt.types import Array, Key, Metrics, Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepMdp:
    """The features φ(s) must predict the reward and their own successor φ(s′).

    The latent transition is deterministic, so its Wasserstein loss is a Euclidean distance.

    Attributes:
        penalty_weight: Of the gradient penalty on both latent models, as functions of φ.
        learning_rate: Of the encoder and the latent models.
        width: Of the latent models' hidden layer.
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
        return LatentMdp(self.width).init(key, features, jnp.zeros(size_of(agent.spec.action)))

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
        transition_loss = outcome.mean(length(predicted - following))
        points = jax.lax.stop_gradient(features)
        penalty = outcome.mean(
            gradient_penalty(lambda latent: model(latent)[0], key, points)
            + gradient_penalty(lambda latent: model(latent)[1], key, points)
        )
        loss = self.reward_weight * reward_loss + self.transition_weight * transition_loss
        return loss + self.penalty_weight * penalty, {
            "reward_error": reward_loss * rewards.std,
            "latent_error": transition_loss,
            "latent_motion": outcome.mean(length(following - features)),
            "lipschitz_penalty": penalty,
        }
