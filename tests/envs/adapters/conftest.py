import dataclasses
import functools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt import rollout
from metaopt.types import Discrete, MultiDiscrete, Policy, Space


@dataclasses.dataclass(frozen=True)
class RandomAgent:
    action: Space

    def initial_memory(self):
        return ()

    def observe(self, params, key, memory, percept):
        return memory

    def decide(self, params, key, memory):
        if isinstance(self.action, Discrete):
            return distrax.Categorical(jnp.zeros(self.action.size))
        if isinstance(self.action, MultiDiscrete):
            possible = np.arange(max(self.action.sizes)) < np.c_[list(self.action.sizes)]
            return distrax.Independent(distrax.Categorical(probs=jnp.float32(possible)), 1)
        return distrax.MultivariateNormalDiag(self.action.zeros(), self.action.zeros() + 1)


def _play(env, length):
    policy, key = Policy(RandomAgent(env.spec.action)), jax.random.key(0)
    actors = rollout.start_batch(env, policy.agent, key, 1)
    after, transitions = rollout.collect(env, policy, key, actors, length)
    for new, old in zip(jax.tree.leaves(after), jax.tree.leaves(actors), strict=True):
        assert jax.typeof(new) == jax.typeof(old)
    return jax.tree.map(lambda leaf: leaf[:, 0], transitions._replace(decision=None))


@pytest.fixture
def play():
    """Random play in one slot of the rollout: `play(env, length)` gives transitions [length]."""
    return lambda env, length: jax.jit(functools.partial(_play, env, length))()


@pytest.fixture
def random_policy():
    return lambda env: Policy(RandomAgent(env.spec.action))
