"""Cut training episodes short, so that each step is seen about as often as it counts.

A discounted objective depends most on an episode's first steps, which are a small share of a long
episode. An episode that ends with probability 1 − γ at each step visits them in due proportion.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt.capabilities import Capabilities
from metaopt.rollout import Transition
from metaopt.types import Array, Environment, Key, Spec, State, TimeStep


@dataclasses.dataclass(frozen=True)
class Limited:
    """The task with a shorter horizon, at which the rollout truncates it."""

    env: Environment
    horizon: int

    @property
    def slow_reset(self) -> bool:
        return Capabilities(self.env).slow_reset

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.env.spec, horizon=self.horizon, truncates=True)

    def reset(self, key: Key) -> tuple[State, TimeStep]:
        return self.env.reset(key)

    def step(self, key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        return self.env.step(key, state, action)


class Countdown(NamedTuple):
    state: State
    steps_left: Array  # Infinite in an episode that is played in full.


@dataclasses.dataclass(frozen=True)
class Shortened:
    """Truncates a `share` of the episodes of `env`, each with probability 1 − `discount` a step."""

    env: Environment
    share: float
    discount: float

    @property
    def slow_reset(self) -> bool:
        return Capabilities(self.env).slow_reset

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.env.spec, truncates=True)

    def reset(self, key: Key) -> tuple[Countdown, TimeStep]:
        env_key, own_key = jax.random.split(key)
        state, timestep = self.env.reset(env_key)
        to_choose, to_end = jax.random.uniform(own_key, (2,), jnp.float32)
        length = jnp.log1p(-to_end) / jnp.log(jnp.float32(self.discount))
        is_short = (to_choose < self.share) & (self.discount < 1)
        return Countdown(state, jnp.where(is_short, length, jnp.inf)), timestep

    def step(self, key: Key, countdown: Countdown, action: Array) -> tuple[Countdown, TimeStep]:
        state, timestep = self.env.step(key, countdown.state, action)
        steps_left = countdown.steps_left - 1
        truncated = timestep.truncated | ((steps_left <= 0) & ~timestep.terminated)
        return Countdown(state, steps_left), timestep._replace(truncated=truncated)


def full_episodes_only(transitions: Transition) -> Transition:
    """Hide the ends of the short episodes, whose returns would say little about the task's."""
    if not isinstance(transitions.actor.env_state, Countdown):
        return transitions
    full, timestep = jnp.isinf(transitions.actor.env_state.steps_left), transitions.timestep
    ends = {"terminated": timestep.terminated & full, "truncated": timestep.truncated & full}
    return transitions._replace(timestep=timestep._replace(**ends))
