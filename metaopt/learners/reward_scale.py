"""The running spread of a task's returns, in which a learner can measure its rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt.agents.inputs import Moments
from metaopt.learners.base import Shards
from metaopt.rollout import Actor, Transition
from metaopt.types import Array


class RewardScale(NamedTuple):
    rewards: Moments
    returns: Moments
    running_return: Array

    @classmethod
    def empty(cls, actors: Actor) -> "RewardScale":
        return cls(Moments.empty(), Moments.empty(), jnp.zeros_like(actors.episode_return))

    def updated(self, transitions: Transition, discount: float, shards: Shards) -> "RewardScale":
        def accumulate(running: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, first = step
            running = jnp.where(first, 0.0, discount * running) + reward
            return running, running

        reward = transitions.timestep.reward
        steps = reward, transitions.percept.first
        running, returns = jax.lax.scan(accumulate, self.running_return, steps)
        return RewardScale(
            self.rewards.updated(reward, shards.mean),
            self.returns.updated(returns, shards.mean),
            running,
        )
