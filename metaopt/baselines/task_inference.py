"""VariBAD's networks: a recurrent posterior over a latent task, and decoders that explain it."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.baselines.gaussian import Gaussian
from metaopt.networks.config import NetworkConfig
from metaopt.networks.layers import Mlp
from metaopt.networks.memories import MemoryModule
from metaopt.networks.recurrent import Gru
from metaopt.types import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaribadNetwork:
    """The defaults are the authors' for MuJoCo.

    Attributes:
        width: Of the encoder's GRU.
        latent: The size of the task variable m.
        embedding: The size of the state's embedding. Action and reward get half of it.
        decoder_width: Of each decoder's first hidden layer. The second has half of it.
        head_layers: Hidden layers of `head_width` that actor and critic each have.
    """

    width: int = 128
    latent: int = 5
    embedding: int = 32
    decoder_width: int = 64
    head_layers: int = 2
    head_width: int = 128
    normalise_observations: bool = True

    def __post_init__(self) -> None:
        checks.count(1, 8192, latent=self.latent)
        checks.count(2, 8192, embedding=self.embedding, decoder_width=self.decoder_width)
        checks.count(1, 8192, width=self.width, head_width=self.head_width)
        checks.count(0, 64, head_layers=self.head_layers)

    @property
    def policy(self) -> NetworkConfig:
        """The inputs and the heads, as PPO's agent takes them."""
        return NetworkConfig(
            memory="gru",
            width=self.width,
            head_layers=self.head_layers,
            head_width=self.head_width,
            activation="tanh",
            initialiser="orthogonal",
            sees_action=True,
            sees_reward=True,
            normalise_observations=self.normalise_observations,
        )


class TaskMemory(NamedTuple):
    hidden: Array
    observation: Array


class TaskEncoder(MemoryModule):
    """q(m | history), from inputs that are the observation, action and reward side by side.

    It reads out the observation and the posterior's mean and standard deviation, and lets no
    gradient back through them.
    """

    observation_size: int
    latent: int
    embedding: int

    def setup(self) -> None:
        half = self.embedding // 2
        state = self.embedding if self.observation_size else 0
        self.embed_observation = Mlp(int(state > 0), state)
        self.embed_action, self.embed_reward = Mlp(1, half), Mlp(1, half)
        self.cell = Gru(state + 2 * half, self.width, "orthogonal")
        self.head = nn.Dense(2 * self.latent)

    @nn.nowrap
    def initial(self) -> TaskMemory:
        return TaskMemory(*(jnp.zeros(n, jnp.float32) for n in (self.width, self.observation_size)))

    def _embed(self, x: Array) -> tuple[Array, Array]:
        observation, action, reward = jnp.split(x, [self.observation_size, self.inputs - 1], -1)
        embeddings = [
            self.embed_observation(observation),
            self.embed_action(action),
            self.embed_reward(reward),
        ]
        return jnp.concatenate(embeddings, axis=-1), observation

    def update(self, memory: TaskMemory, x: Array) -> TaskMemory:
        embedded, observation = self._embed(x)
        return TaskMemory(self.cell.update(memory.hidden, embedded), observation)

    def posterior(self, hidden: Array) -> Gaussian:
        mean, log_variance = jnp.split(self.head(hidden), 2, axis=-1)
        return Gaussian(mean, jnp.exp(0.5 * log_variance))

    def read(self, memory: TaskMemory) -> Array:
        features = jnp.concatenate([memory.observation, *self.posterior(memory.hidden)], axis=-1)
        return jax.lax.stop_gradient(features)

    def posteriors(self, x: Array) -> Gaussian:
        """After each input of episodes [time, batch] that start with the sequence."""
        empty = jnp.zeros((x.shape[1], self.width), jnp.float32)
        return self.posterior(self.cell.unroll(empty, self._embed(x)[0], None)[1])


class TaskDecoders(nn.Module):
    """The means of p(r | s, a, s′; m) and p(s′ | s, a; m). Leading axes broadcast."""

    width: int

    @nn.compact
    def __call__(
        self, task: Array, observation: Array, action: Array, following: Array
    ) -> tuple[Array, Array]:
        def decode(name: str, outputs: int, *step: Array) -> Array:
            # A sum of two projections, so that tasks × steps are paired only after them.
            from_task = nn.Dense(self.width, name=f"{name}_task")(task)
            from_step = nn.Dense(self.width, use_bias=False, name=f"{name}_step")
            paired = jnp.broadcast_arrays(from_task, from_step(jnp.concatenate(step, axis=-1)))
            hidden = nn.relu(paired[0] + paired[1])
            return Mlp(1, self.width // 2, outputs=outputs, name=name)(hidden)

        reward = decode("reward", 1, observation, action, following)[..., 0]
        if not following.shape[-1]:  # A bandit has no state.
            return reward, following
        return reward, decode("state", following.shape[-1], observation, action)
