import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt import rollout
from metaopt.bayes.simple_agents import Uniform
from metaopt.learners.experience import Experience
from metaopt.types import Box, Discrete, Policy, Spec, TimeStep

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Toll:
    """Each of six steps costs 2, and the third diverges."""

    spec = Spec(observation=Box((1,)), action=Discrete(2), horizon=6)

    def reset(self, key):
        return jnp.zeros(1), TimeStep.make(jnp.zeros(1))

    def step(self, key, time, action):
        return time + 1, TimeStep.make(jnp.where(time == 2, jnp.nan, time), -2.0)


@pytest.fixture(scope="module")
def steps():
    policy = Policy(Uniform(2))

    def collect():
        actors = rollout.start_batch(Toll(), policy.agent, KEY, 1)
        return rollout.collect(Toll(), policy, KEY, actors, 3)[1]

    return jax.jit(collect)()


def targets(steps, discount, values, truncates=False):
    spec = dataclasses.replace(Toll.spec, truncates=truncates)
    experience = Experience.create(steps, steps.timestep.reward, discount, spec)
    return (experience.reward + experience.discount * experience.next_values(values, values))[:, 0]


@pytest.mark.parametrize("discount", [0.5, 1.0])
def test_a_divergence_costs_each_step_that_it_takes_away_once(steps, discount):
    four_steps = -2 * sum(discount**t for t in range(4))
    for value in (0.0, -3.0):  # The critic has yet to learn the costs, or knows of some.
        wanted = [-2 + discount * value] * 2 + [four_steps]
        np.testing.assert_allclose(targets(steps, discount, jnp.full((3, 1), value)), wanted)


def test_beyond_a_time_limit_the_value_goes_on_as_it_would_have(steps):
    found = targets(steps, 0.5, jnp.full((3, 1), -3.0), truncates=True)[2]
    assert found == -2 * (1 + 0.5 + 0.25 + 0.125) - 3 * 0.5**4


def test_a_divergence_does_not_escape_a_cost_that_only_the_critic_foresees(steps):
    assert targets(steps, 1.0, jnp.full((3, 1), -100.0))[2] == -102


def test_an_episode_of_unknown_age_loses_no_more_than_the_horizon(steps):
    """Such as one that a run of format 2 was in the middle of."""
    actor = steps.actor._replace(steps=jnp.full((3, 1), -(2**31), jnp.int32))
    assert targets(steps._replace(actor=actor), 1.0, jnp.zeros((3, 1)))[2] == -2 - 2 * 6
