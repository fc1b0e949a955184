"""Reference agents that suit any task."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import lazy
from metaopt.bayes.agent import BayesAgent
from metaopt.rollout import select
from metaopt.types import Agent, Array, Box, Discrete, Distribution, Key, Memory, Params, Percept


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Takes each of `actions` actions with equal probability."""

    actions: int

    def initial_memory(self) -> Array:
        return jnp.zeros(0, jnp.float32)

    def observe(self, params: Params, key: Key, memory: Array, percept: Percept) -> Array:
        return memory

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        return lazy.distrax.Categorical(
            logits=jnp.zeros(self.actions, jnp.float32), dtype=jnp.int32
        )


@dataclasses.dataclass(frozen=True)
class RandomActions:
    """Draws any kind of action with the key of `decide`, so that its mode is random too.

    The draw is uniform, or standard normal for an entry that is not bounded on both sides.
    """

    space: Any

    def initial_memory(self) -> None:
        return None

    def observe(self, params: Params, key: Key, memory: None, percept: Percept) -> None:
        return None

    def decide(self, params: Params, key: Key, memory: None) -> Distribution:
        space, shape = self.space, self.space.zeros().shape
        if not isinstance(space, Box):
            sizes = np.array(space.size if isinstance(space, Discrete) else space.sizes)
            return lazy.distrax.Deterministic(jax.random.randint(key, shape, 0, sizes, jnp.int32))
        low, high = jnp.asarray(space.low), jnp.asarray(space.high)
        uniform = jax.random.uniform(key, shape, jnp.float32, low, high)
        normal = jax.random.normal(key, shape, jnp.float32)
        return lazy.distrax.Deterministic(jnp.where(jnp.isfinite(high - low), uniform, normal))


@dataclasses.dataclass(frozen=True)
class Unchanging(BayesAgent):
    """Repeats another predictor's first prediction, and takes that one's parameters."""

    predictor: Agent
    predicts = True

    def initial_memory(self) -> Memory:
        return self.predictor.initial_memory()

    def observe(self, params: Params, key: Key, memory: Memory, percept: Percept) -> Memory:
        opening = percept._replace(first=jnp.ones((), bool))
        first = self.predictor.observe(params, key, self.initial_memory(), opening)
        return select(percept.first, first, memory)

    def decide(self, params: Params, key: Key, memory: Memory) -> Distribution:
        return self.predictor.decide(params, key, memory)


def best_actions(scores: Array) -> Distribution:
    """The action with the highest score [action], with ties split evenly."""
    return lazy.distrax.Categorical(probs=is_best(scores).astype(jnp.float32), dtype=jnp.int32)


def is_best(scores: Array) -> Array:
    # The argmax keeps one action in play even if XLA computes the scores twice, differently.
    return (scores == scores.max()) | (jnp.arange(len(scores)) == scores.argmax())
