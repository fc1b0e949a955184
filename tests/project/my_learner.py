"""Learners that meet the protocol and nothing more, with states of awkward kinds."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp

import metaopt
from metaopt import rollout


@dataclasses.dataclass(frozen=True)
class Softmax:
    sharpness: float

    def initial_memory(self):
        return ()

    def observe(self, params, key, memory, percept):
        return memory

    def decide(self, params, key, memory):
        return distrax.Categorical(logits=self.sharpness * params)


@dataclasses.dataclass(frozen=True)
class Greedy:
    env: metaopt.Environment
    steps: int
    rate: float = 0.1
    episodes: int = 8
    sharpness: float = 1.0

    @property
    def agent(self):
        return Softmax(self.sharpness)

    @property
    def steps_per_update(self):
        return self.episodes * self.env.spec.horizon

    @property
    def updates(self):
        return max(1, self.steps // self.steps_per_update)

    def init(self, key):
        values = 0.01 * jax.random.normal(key, (2,))
        odd = {"a-b": jnp.ones(2, jnp.bfloat16), "a": {"b": 0}, "file": None}
        return [values, {"target": values, "key": key} | odd]

    def step(self, key, state):
        values, extra = state
        own_key, draw = jax.random.split(extra["key"])
        policy = metaopt.Policy(self.agent, values)
        actors = rollout.start_batch(self.env, self.agent, key, self.episodes)
        _, steps = rollout.collect(self.env, policy, draw, actors, self.env.spec.horizon)
        rewards, ended = steps.timestep.reward, steps.timestep.last
        values += self.rate * (jax.nn.one_hot(steps.action, 2) * rewards[..., None]).mean((0, 1))
        metrics = {
            "return": (rewards.sum(), ended.sum()),
            "episodes": (ended.sum(),),
            "diverged": (steps.diverged.sum(),),
            "step": 1.0,
            "spread": {"rewards": jnp.sort(rewards.ravel())},
        }
        extra = extra | {"key": own_key, "a": {"b": extra["a"]["b"] + 1}, "a-b": extra["a-b"] + 1}
        return [values, extra], metrics

    def params(self, state):
        return state[0]


class Centred(Greedy):
    """Its parameters are computed from the state of one seed."""

    def params(self, state):
        return state[0] - state[0].mean()


class Cooling(Greedy):
    def step(self, key, state):
        (values, extra), metrics = super().step(key, state)
        return [values * (1 - 1 / self.updates), extra], metrics
