"""Dreamer's agent: an actor and a value function on a world model's state."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from metaopt.baselines.gaussian import Gaussian
from metaopt.baselines.latent import Choice, LatentAgent
from metaopt.baselines.rssm import Latent
from metaopt.types import Array, Key, Params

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
