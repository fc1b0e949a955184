import dataclasses
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt import make_env
from metaopt.analysis.behaviour import reference_agent
from metaopt.analysis.components import Plan, fit_components
from metaopt.analysis.state_maps import StateMap
from metaopt.analysis.structure import compare_states
from metaopt.bayes.stationary.bandit_players import Random
from metaopt.types import Policy


@dataclasses.dataclass(frozen=True)
class Scrambled:
    """Another agent, whose memory is stored through an invertible map that is not linear."""

    inner: Any

    @property
    def mixing(self):
        size = jax.eval_shape(self.inner.initial_memory).size
        return (np.eye(size) + 0.4 * np.random.default_rng(0).normal(size=(size, size))) / 20

    def hide(self, memory):
        return jnp.sinh(memory.ravel() @ self.mixing) + 5

    def reveal(self, memory):
        plain = jnp.arcsinh(memory - 5) @ np.linalg.inv(self.mixing)
        return self.inner.nearest_valid(plain.reshape(self.inner.initial_memory().shape))

    def initial_memory(self):
        return self.hide(self.inner.initial_memory())

    def observe(self, params, key, memory, percept):
        return self.hide(self.inner.observe(params, key, self.reveal(memory), percept))

    def decide(self, params, key, memory):
        return self.inner.decide(params, key, self.reveal(memory))


@dataclasses.dataclass(frozen=True)
class Forgetful:
    """Remembers the last observation and the time, but no counts."""

    def initial_memory(self):
        return jnp.zeros(2)

    def observe(self, params, key, memory, percept):
        return jnp.array([percept.observation.astype(memory.dtype), memory[1] + 1])

    def decide(self, params, key, memory):
        return distrax.Bernoulli(probs=(1 + memory[0].clip(0, 1)) / 3)


@pytest.mark.slow
def test_a_scrambled_copy_is_recognised_and_a_forgetful_agent_is_not():
    env = make_env("bernoulli_uniform")
    optimal = reference_agent(env).policy
    agents = [Policy(Scrambled(optimal.agent)), Policy(Forgetful())]
    copy, forgetful = compare_states(env, optimal, agents, jax.random.key(0))
    assert copy.to_reference.state < 0.01 and copy.from_reference.state < 0.01
    assert copy.to_reference.output < 0.01 and copy.from_reference.output < 0.01
    assert copy.explained_variance == pytest.approx(1)
    assert forgetful.to_reference.state > 0.2
    assert copy.to_reference.implanted.coordinates.shape == (250, 20, 2)


@pytest.mark.slow
def test_a_bandit_is_compared_on_the_drivers_histories():
    env = make_env("bandit_bernoulli_uniform")
    gittins, random = reference_agent(env).policy, Policy(Random(env.arms))
    (found,) = compare_states(
        env, gittins, [random], jax.random.key(0), 5000, drivers=[gittins], state_map=StateMap()
    )
    # Both keep the same counts, so only their decisions differ: by the difference of their
    # returns (exact recursion in float64), provided that Gittins chose the histories.
    for way in found.to_reference, found.from_reference:
        assert way.state < 0.01
        assert way.output == pytest.approx(7.863115 - 6.415141, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["bandit_bernoulli_uniform", "bandit_gaussian_wide"])
def test_a_scrambled_gittins_player_is_recognised(task):
    env = make_env(task)
    gittins = reference_agent(env).policy
    copy = Policy(Scrambled(gittins.agent), gittins.params)
    (found,) = compare_states(env, gittins, [copy], jax.random.key(0))
    assert found.to_reference.state < 0.01 and found.from_reference.state < 0.01


@dataclasses.dataclass(frozen=True)
class Spread(Scrambled):
    """Another agent, whose two numbers are spread linearly over 10,000."""

    @property
    def mixing(self):
        return np.linalg.qr(np.random.default_rng(0).normal(size=(10_000, 2)))[0].astype(np.float32)

    def hide(self, memory):
        return self.mixing @ memory

    def reveal(self, memory):
        return self.inner.nearest_valid(memory @ self.mixing)


def test_a_large_memory_is_compared_as_the_small_one_that_it_holds():
    env = make_env("bernoulli_uniform", horizon=4)
    optimal, key = reference_agent(env).policy, jax.random.key(0)
    large = Policy(Spread(optimal.agent))
    plan = Plan.of(4, optimal, [large])
    assert plan.sampled
    (ours, exact), coordinates = fit_components(
        env, plan._replace(episodes=50, sampled=2), (large, optimal), optimal, key
    )
    np.testing.assert_allclose(ours.scale, exact.scale, rtol=1e-4)
    np.testing.assert_allclose(np.cov(coordinates[0].T, bias=True), np.eye(2), atol=1e-3)
    restored = ours.restore(coordinates[0]) @ large.agent.mixing
    np.testing.assert_allclose(restored, exact.restore(coordinates[1]), atol=1e-3)
    assert ours.explained == pytest.approx(1, abs=1e-4)
