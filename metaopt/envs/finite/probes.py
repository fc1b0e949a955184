"""Tiny tasks with known answers, to check that a learner works at all."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.types import Array, Box, Discrete, Key, Spec, TimeStep


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedReward:
    """The first action should repeat a binary cue. That pays 1, `delay` steps later.

    The observation is a Markov state: the cue, the time, and whether the action was right. The
    best return is 1, and random play earns ½.
    """

    delay: int = 3

    prevalidated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.count(1, 1000, delay=self.delay)

    @property
    def spec(self) -> Spec:
        return Spec(observation=Box((3,)), action=Discrete(2), horizon=self.delay + 1)

    def reset(self, key: Key) -> tuple[Array, TimeStep]:
        state = jnp.array([jax.random.bernoulli(key), 0, 0], jnp.float32)
        return state, TimeStep.make(state)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, TimeStep]:
        cue, time, right = state
        right = jnp.where(time == 0, jnp.float32(action) == cue, right == 1).astype(jnp.float32)
        state, ends = jnp.stack([cue, time + 1, right]), time == self.delay
        return state, TimeStep.make(state, jnp.where(ends, right, 0.0), terminated=ends)
