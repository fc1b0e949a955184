"""An agent whose memory is a world model's state, and which holds each action for a while."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt.baselines.rssm import Latent
from metaopt.baselines.world_model import WorldModel
from metaopt.rollout import select
from metaopt.types import Array, Key, Params, Percept


class LatentMemory(NamedTuple):
    """What the agent keeps. The latent state moves only when a new choice is due.

    Attributes:
        action: The last one applied.
        held: For how many steps the last choice has been applied; 0 when a new one is due.
        earned: The sum of those steps' rewards.
    """

    latent: Latent
    action: Array
    held: Array
    earned: Array


class Choice(NamedTuple):
    """A decision whose randomness came from the key of `decide`, so it is a point mass on `drawn`.

    `best` is the action without that policy's noise.
    """

    best: Array
    drawn: Array

    def mode(self) -> Array:
        return self.best

    def sample(self, *, seed: Key) -> Array:
        return self.drawn

    def log_prob(self, action: Array) -> Array:
        return jnp.where((action == self.drawn).all(), 0.0, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class LatentAgent:
    """It meets the plain task step by step. A subclass says how to `choose`."""

    model: WorldModel

    def choose(self, params: Params, key: Key, latent: Latent) -> Choice:
        """Controls in [−1, 1], for one latent state."""
        raise NotImplementedError

    def init(self, key: Key) -> Params:
        return self.model.init(key)

    def initial_memory(self) -> LatentMemory:
        action = self.model.spec.action.zeros()
        held, earned = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
        return LatentMemory(self.model.initial_latent(), action, held, earned)

    def observe(
        self, params: Params, key: Key, memory: LatentMemory, percept: Percept
    ) -> LatentMemory:
        held = jnp.where(percept.first, 0, (memory.held + 1) % self.model.action_repeat)
        sequence = jax.tree.map(lambda x: jnp.asarray(x)[None], percept)
        latents, _ = self.model.filter(params, key, memory.latent, sequence)
        latent = select(held == 0, jax.tree.map(lambda x: x[0], latents), memory.latent)
        earned = jnp.where(held == 0, 0.0, memory.earned + percept.reward)
        return LatentMemory(latent, percept.action, held, earned)

    def decide(self, params: Params, key: Key, memory: LatentMemory) -> Choice:
        def choose(carry: tuple[Array, Key, Choice]) -> tuple[Array, Key, Choice]:
            _, key, _ = carry
            choice = jax.tree.map(self.model.to_action, self.choose(params, key, memory.latent))
            return jnp.zeros((), bool), jax.random.fold_in(key, 0), choice

        # Under vmap a cond would plan at every step; this loop runs once if any episode is due.
        # The key changes within it, or XLA would move the planning out as loop-invariant.
        holding = memory.held == 0, key, Choice(memory.action, memory.action)
        return jax.lax.while_loop(lambda carry: carry[0], choose, holding)[2]


@dataclasses.dataclass(frozen=True)
class Explorer:
    """`agent` as it gathers data.

    Attributes:
        noise: The standard deviation of Gaussian noise on each new control.
        at_random: Choose uniformly, and spend nothing on planning.
    """

    agent: LatentAgent
    noise: float | Array
    at_random: bool | Array

    def initial_memory(self) -> LatentMemory:
        return self.agent.initial_memory()

    def observe(
        self, params: Params, key: Key, memory: LatentMemory, percept: Percept
    ) -> LatentMemory:
        return self.agent.observe(params, key, memory, percept)

    def decide(self, params: Params, key: Key, memory: LatentMemory) -> Choice:
        model, (own_key, noise_key, random_key) = self.agent.model, jax.random.split(key, 3)
        asked = memory._replace(held=jnp.where(self.at_random, 1, memory.held))
        choice = self.agent.decide(params, own_key, asked)
        control = model.to_control(choice.drawn)
        noisy = control + self.noise * jax.random.normal(noise_key, control.shape, control.dtype)
        uniform = jax.random.uniform(random_key, control.shape, control.dtype, -1.0, 1.0)
        new = model.to_action(jnp.where(self.at_random, uniform, jnp.clip(noisy, -1.0, 1.0)))
        return choice._replace(drawn=jnp.where(memory.held == 0, new, memory.action))
