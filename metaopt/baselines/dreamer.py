"""Dreamer (Hafner et al. 2020): actor and value learn in a world model's imagination."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
import rlax

from metaopt._utils import checks
from metaopt.baselines.model_based import Choice, LatentAgent, ModelBasedConfig, ModelBasedLearner
from metaopt.baselines.replay import Record
from metaopt.baselines.world_model import Gaussian, Latent
from metaopt.learners.base import Discount, check_discount
from metaopt.types import Array, Key, Metrics, Params

# The authors' parametrisation, before the tanh.
_MEAN_LIMIT = 5.0
_INITIAL_STD = 5.0
_MIN_STD = 1e-4


@dataclasses.dataclass(frozen=True)
class DreamerAgent(LatentAgent):
    """Adds the parameters `actor` and `critic`. `choose` and `value` take any batch axes."""

    def init(self, key: Key) -> Params:
        model_key, actor_key, critic_key = jax.random.split(key, 3)
        config, features = self.model.config, self.model.initial_latent().features
        return self.model.init(model_key) | {
            "actor": config.mlp(2 * self.model.control_size).init(actor_key, features),
            "critic": config.mlp(1).init(critic_key, features),
        }

    def choose(self, params: Params, key: Key, latent: Latent) -> Choice:
        """A tanh of a Gaussian. The draw is differentiable in the actor's parameters."""
        actor = self.model.config.mlp(2 * self.model.control_size)
        mean, std = jnp.split(jnp.asarray(actor.apply(params["actor"], latent.features)), 2, -1)
        mean = _MEAN_LIMIT * jnp.tanh(mean / _MEAN_LIMIT)
        std = jax.nn.softplus(std + math.log(math.expm1(_INITIAL_STD))) + _MIN_STD
        return Choice(jnp.tanh(mean), jnp.tanh(Gaussian(mean, std).draw(key)))

    def value(self, params: Params, latent: Latent) -> Array:
        critic = self.model.config.mlp(1)
        return jnp.asarray(critic.apply(params["critic"], latent.features))[..., 0]


def imagined_returns(
    r_t: Array, discount_t: Array, v_t: Array, lambda_: float | Array
) -> tuple[Array, Array]:
    """V_λ (eq. 6 of Hafner et al. 2020) of the state before each step, and that state's weight.

    The returns keep their gradients, through which the actor learns. A weight is the product of
    the discounts so far, and is a constant to the gradient.
    """
    returns = rlax.lambda_returns(r_t, discount_t, v_t, lambda_, stop_target_gradients=False)
    weights = jnp.cumprod(jnp.append(1.0, discount_t[:-1]))
    return returns, jax.lax.stop_gradient(weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DreamerConfig(ModelBasedConfig):
    """The defaults are the authors'.

    Attributes:
        horizon, starts: The held actions in an imagined trajectory, and how many of a batch's
            states start one, by default all.
        discount, trace_decay: γ for each held action, and λ.
        actor_learning_rate, value_learning_rate: The step sizes of the actor and the critic.
    """

    horizon: int = 15
    discount: Discount = 0.99
    trace_decay: float = 0.95
    actor_learning_rate: float = 8e-5
    value_learning_rate: float = 8e-5
    starts: int | None = None

    step_sizes: ClassVar[str] = "learning_rate actor_learning_rate value_learning_rate"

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
        model_key, starts_key, imagine_key = jax.random.split(key, 3)
        model_loss, metrics, latents = self.model_loss(params, model_key, batch)
        starts = jax.lax.stop_gradient((latents, ~batch.terminated))
        starts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), starts)
        if self.config.starts:
            shape = (self.shards.share("starts", self.config.starts),)
            chosen = jax.random.choice(starts_key, batch.terminated.size, shape, replace=False)
            starts = jax.tree.map(lambda x: x[chosen], starts)
        actor_loss, value_loss = self.behaviour_losses(params, imagine_key, *starts)
        metrics |= {"actor_loss": actor_loss, "value_loss": value_loss}
        return model_loss + actor_loss + value_loss, metrics

    def behaviour_losses(
        self, params: Params, key: Key, starts: Latent, alive: Array
    ) -> tuple[Array, Array]:
        """Eq. 7 and 8, on trajectories from those `starts` [batch] that are `alive`."""
        agent, config = self.agent, self.config
        # The actor's gradient passes through the model and the value, and changes neither.
        fixed = jax.lax.stop_gradient(params) | {"actor": params["actor"]}

        def imagine(latent: Latent, keys: Key) -> tuple[Latent, Any]:
            seen = jax.lax.stop_gradient(latent)
            control = agent.choose(fixed, keys[0], seen).drawn
            following = self.model.imagine(fixed, keys[1], latent, control)
            return following, (seen, following)

        _, (before, after) = jax.lax.scan(
            imagine, starts, jax.random.split(key, (config.horizon, 2))
        )
        reward, goes_on = self.model.reward_and_continuation(fixed, after)
        returns, weights = jax.vmap(imagined_returns, in_axes=(1, 1, 1, None), out_axes=1)(
            reward, self._discount * goes_on, agent.value(fixed, after), config.trace_decay
        )
        weights = jnp.where(alive[None], weights, 0.0)
        errors = optax.l2_loss(agent.value(params, before), jax.lax.stop_gradient(returns))
        return -(weights * returns).mean(), (weights * errors).mean()
