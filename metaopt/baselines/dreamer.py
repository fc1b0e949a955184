"""Dreamer (Hafner et al. 2020): actor and value learn in a world model's imagination."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks
from metaopt.baselines.dreamer_agent import DreamerAgent
from metaopt.baselines.imagination import imagined_returns
from metaopt.baselines.model_based import ModelBasedConfig, ModelBasedLearner
from metaopt.baselines.replay import Record
from metaopt.baselines.rssm import Latent
from metaopt.learners.base import Discount, check_discount
from metaopt.types import Array, Key, Metrics, Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class DreamerConfig(ModelBasedConfig):
    """The defaults are the authors'.

    Attributes:
        horizon: The length of an imagined trajectory, in repeats.
        discount: For each repeat. None takes the task's, compounded over the repeat.
        trace_decay: λ.
        starts: Imagine from this many of a batch's states, to save time. None: from all.
    """

    horizon: int = 15
    discount: Discount = 0.99
    trace_decay: float = 0.95
    actor_learning_rate: float = 8e-5
    value_learning_rate: float = 8e-5
    starts: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(horizon=self.horizon)
        check_discount(self.discount)
        checks.fraction(trace_decay=self.trace_decay)
        checks.positive(
            actor_learning_rate=self.actor_learning_rate,
            value_learning_rate=self.value_learning_rate,
        )
        if self.starts is not None:
            checks.count(1, self.batch_size * self.batch_length, starts=self.starts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dreamer(ModelBasedLearner[DreamerConfig]):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.shards.share("starts", self.config.starts or 0)

    @property
    def agent(self) -> DreamerAgent:
        return DreamerAgent(self.model)

    @property
    def rates(self) -> Mapping[str, float]:
        return {
            "model": self.config.learning_rate,
            "actor": self.config.actor_learning_rate,
            "critic": self.config.value_learning_rate,
        }

    @property
    def _discount(self) -> float:
        given = self.config.discount
        if given is None or isinstance(given, str):
            return self.env.spec.discount**self.config.action_repeat
        return given

    def kl_beyond_free_nats(self, kl: Array) -> Array:
        """Dreamer's rule: the batch's mean KL is free up to `free_nats`."""
        return jnp.maximum(self.shards.mean(kl.mean()), self.config.free_nats)

    def loss(self, params: Params, key: Key, batch: Record) -> tuple[Array, Metrics]:
        """Three losses, of which each reaches its own parameters alone."""
        model_key, starts_key, dream_key = jax.random.split(key, 3)
        model_loss, metrics, latents = self.model_loss(params, model_key, batch)
        starts = jax.lax.stop_gradient((latents, ~batch.terminated))
        starts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), starts)
        if self.config.starts:
            shape = (self.shards.share("starts", self.config.starts),)
            chosen = jax.random.choice(starts_key, batch.terminated.size, shape, replace=False)
            starts = jax.tree.map(lambda x: x[chosen], starts)
        actor_loss, value_loss = self.behaviour_losses(params, dream_key, *starts)
        metrics |= {"actor_loss": actor_loss, "value_loss": value_loss}
        return model_loss + actor_loss + value_loss, metrics

    def behaviour_losses(
        self, params: Params, key: Key, starts: Latent, alive: Array
    ) -> tuple[Array, Array]:
        """Eq. 7 and 8, on trajectories from those `starts` [batch] that are `alive`."""
        agent, config = self.agent, self.config
        # The actor's gradient passes through the model and the value, and changes neither.
        fixed = jax.lax.stop_gradient(params) | {"actor": params["actor"]}

        def dream(latent: Latent, keys: Key) -> tuple[Latent, Any]:
            seen = jax.lax.stop_gradient(latent)
            control = agent.choose(fixed, keys[0], seen).drawn
            following = self.model.imagine(fixed, keys[1], latent, control)
            return following, (seen, following)

        _, (before, after) = jax.lax.scan(dream, starts, jax.random.split(key, (config.horizon, 2)))
        reward, goes_on = self.model.payoff(fixed, after)
        returns, weights = jax.vmap(imagined_returns, in_axes=(1, 1, 1, None), out_axes=1)(
            reward, self._discount * goes_on, agent.value(fixed, after), config.trace_decay
        )
        weights = jnp.where(alive, weights, 0.0)
        errors = optax.l2_loss(agent.value(params, before), jax.lax.stop_gradient(returns))
        return -(weights * returns).mean(), (weights * errors).mean()
