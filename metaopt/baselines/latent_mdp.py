"""DeepMDP's latent model: the reward and the next latent state, from a latent state and action."""

import flax.linen as nn
import jax.numpy as jnp

from metaopt.networks.layers import Mlp
from metaopt.types import Array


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
