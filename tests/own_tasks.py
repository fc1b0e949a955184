"""Tasks as a user would write them, each with its Bayes agent."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp

from metaopt import Discrete, Policy, Spec, TimeStep


@dataclasses.dataclass(frozen=True)
class Filter:
    """Remembers the probability that the coin is in its heads-heavy state."""

    switch: float = 0.1

    def initial_memory(self):
        return jnp.array([0.5], jnp.float32)

    def observe(self, params, key, memory, percept):
        fit = jnp.where(percept.observation == 1, 0.9, 0.1).astype(jnp.float32)
        heavy = memory * fit / (memory * fit + (1 - memory) * (1 - fit))
        return jnp.where(percept.first, memory, self.switch + (1 - 2 * self.switch) * heavy)

    def decide(self, params, key, memory):
        return distrax.Bernoulli(probs=0.1 + 0.8 * memory[0])


@dataclasses.dataclass(frozen=True)
class BareCoin:
    """Lands heads with probability 0.9 or 0.1, and swaps the two one time in ten."""

    horizon: int = 6

    @property
    def spec(self):
        coin = Discrete(2)
        return Spec(observation=coin, action=coin, horizon=self.horizon, forecast="bernoulli")

    def reset(self, key):
        return (jax.random.bernoulli(key), jnp.int32(0)), TimeStep.make(jnp.int32(0))

    def step(self, key, state, action):
        (heavy, time), (flip, swap) = state, jax.random.uniform(key, (2,), jnp.float32)
        heads = (flip < jnp.where(heavy, 0.9, 0.1)).astype(jnp.int32)
        return (heavy ^ (swap < 0.1), time + 1), TimeStep.make(heads, 0, time + 1 >= self.horizon)


class Coin(BareCoin):
    def optimal(self):
        return Policy(Filter())


@dataclasses.dataclass(frozen=True)
class Peeker:
    """Remembers the probability that door 1 pays. `params` scales what it expects of a peek."""

    def initial_memory(self):
        return jnp.array(0.5, jnp.float32)

    def observe(self, params, key, memory, percept):
        return jnp.where(percept.observation == 2, memory, percept.observation.astype(jnp.float32))

    def q_values(self, params, memory):
        return jnp.array([1 - memory, memory, params * (0.9 - 0.1)])

    def decide(self, params, key, memory):
        return distrax.Categorical(probs=jax.nn.one_hot(self.q_values(params, memory).argmax(), 3))


@dataclasses.dataclass(frozen=True)
class Doors:
    """One of two doors pays 1, and opening either ends the episode. A peek costs 0.1."""

    spec = Spec(observation=Discrete(3), action=Discrete(3), horizon=4, discount=0.9)

    def reset(self, key):
        door = jax.random.bernoulli(key).astype(jnp.int32)
        return (door, jnp.int32(0)), TimeStep.make(jnp.int32(2))

    def step(self, key, state, action):
        (door, time), opens = state, action < 2
        reward = jnp.where(opens, (action == door).astype(jnp.float32), -0.1)
        return (door, time + 1), TimeStep.make(door, reward, opens, ~opens & (time >= 3))

    def optimal(self):
        return Policy(Peeker(), 1.0)
