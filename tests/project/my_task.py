"""A task that imports a file beside it, and keeps a random key in its state."""

import dataclasses

import jax.numpy as jnp
import my_constants

from metaopt import Box, Discrete, Spec, TimeStep


@dataclasses.dataclass(frozen=True)
class Lever:
    horizon: int = 2
    payoff: float = 1.0
    discount: float = 1.0
    best: int = my_constants.BEST

    @property
    def spec(self):
        return Spec(
            observation=Box((1,)), action=Discrete(2), horizon=self.horizon, discount=self.discount
        )

    def reset(self, key):
        return {"key": key, "t": jnp.int32(0)}, TimeStep.make(jnp.zeros(1))

    def step(self, key, state, action):
        reward, t = self.payoff * jnp.float32(action == self.best), state["t"] + 1
        timestep = TimeStep.make(jnp.zeros(1), reward, truncated=t >= self.horizon)
        return state | {"t": t}, timestep
