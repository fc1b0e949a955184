"""Mistakes and extreme values in a user's JAX environment."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import rollout
from metaopt._utils.checks import UsageError
from metaopt.bayes.simple_agents import RandomActions
from metaopt.envs import rules
from metaopt.types import Box, Discrete, MultiDiscrete, Policy, Space, Spec, TimeStep

KEY = jax.random.key(0)
LARGEST = float(np.finfo(np.float32).max)
PAIR = Box((2,))


@dataclasses.dataclass(frozen=True)
class Custom:
    """Its state is the time, and it never ends an episode."""

    first: Callable = lambda key: (jnp.int32(0), TimeStep.make(jnp.zeros(2)))
    later: Callable = lambda time: (time + 1, TimeStep.make(jnp.ones(2), -1.0))
    observation: Space = PAIR

    @property
    def spec(self):
        return Spec(observation=self.observation, action=Discrete(2), horizon=3)

    def reset(self, key):
        return self.first(key)

    def step(self, key, state, action):
        return self.later(state)


def counting(space, shown):
    def at(time):
        return time, TimeStep.make(shown(time))

    return Custom(lambda _: at(jnp.int32(0)), lambda time: at(time + 1), space)


def crashing(penalty):
    def later(time):
        return time + 1, TimeStep.make(time, jnp.where(time == 1, penalty, 0.0), time == 1)

    return Custom(lambda _: (jnp.int32(0), TimeStep.make(jnp.int32(0))), later, Discrete(3))


def play(env, length):
    policy = Policy(RandomActions(env.spec.action))
    actors = rollout.start_batch(env, policy.agent, KEY, 1)
    steps = rollout.collect(env, policy, KEY, actors, length)[1]
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, 0], steps._replace(decision=None))


ZEROS = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Custom(first=lambda _: TimeStep.make(ZEROS)), r"reset must return \(state, TimeStep\)"),
        (Custom(later=lambda t: (t, ZEROS)), r"step must return \(state, TimeStep\)"),
        (Custom(observation=Box((3,))), r"reset .* `observation` .* \(3,\), got .* \(2,\)"),
        (Custom(later=lambda t: (t, TimeStep.make(ZEROS, ZEROS))), r"step .* `reward` .* \(2,\)"),
        (Custom(later=lambda t: (t[None], TimeStep.make(ZEROS))), r"\(\), but .*step with \(1,\)"),
        (Custom(later=lambda t: ((t, t), TimeStep.make(ZEROS))), "one structure"),
        (Custom(later=lambda t: (t / 2, TimeStep.make(ZEROS))), "state as int32, but .* float32"),
        (Custom(first=lambda _: (0, TimeStep.make(ZEROS * np.nan))), r"reset .* \[nan nan\]"),
        (crashing(-1e30), r"the reward -1e\+30, .* Make the penalty smaller"),
        (counting(Discrete(2), lambda t: t), "step returned the observation 2"),
        (counting(Discrete(9), lambda t: t / 2), r"step returned the observation 0\.5"),
        (counting(MultiDiscrete((9, 9)), lambda t: jnp.stack([t, t - 1])), r"reset .* \[ 0 -1\]"),
    ],
)
def test_a_mistake_is_named_unless_a_stored_run_has_it(env, message):
    with pytest.raises(UsageError, match=message):
        metaopt.make_env(env)
    with rules.of_format(2):
        assert metaopt.make_env(env) is env


def test_an_episode_is_cut_at_the_horizon():
    steps = play(metaopt.make_env(Custom()), 7)
    assert steps.episode_return[steps.timestep.truncated].tolist() == [-3, -3]
    assert not steps.diverged.any()


def test_a_first_observation_that_is_not_finite_costs_its_episode_alone():
    def first(key):
        bad = jax.random.bernoulli(key)
        return bad.astype(jnp.int32), TimeStep.make(jnp.where(bad, jnp.nan, jnp.ones(2)))

    steps = play(metaopt.make_env(Custom(first)), 40)
    began_badly = steps.percept.first & (steps.actor.env_state == 1)
    np.testing.assert_array_equal(steps.diverged, began_badly)
    assert 3 < began_badly.sum() < steps.percept.first.sum()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(steps))


def test_a_huge_reward_diverges_and_is_no_bargain():
    def later(time):
        return time + 1, TimeStep.make(jnp.ones(2), jnp.where(time == 1, -LARGEST, -1.0))

    steps = play(Custom(later=later), 4)
    assert steps.diverged.tolist() == [False, True] * 2
    assert steps.timestep.reward.tolist() == [-1] * 4


def test_a_large_penalty_is_paid_in_full():
    assert play(metaopt.make_env(crashing(-(2.0**50))), 2).episode_return[-1] == -(2.0**50)


def test_a_choice_out_of_range_diverges():
    assert play(counting(Discrete(2), lambda t: t), 4).diverged.tolist() == [False, True] * 2


def test_the_largest_float_is_no_bound():
    box = Box((2,), (-LARGEST, 0.0), np.finfo(np.float64).max)
    assert box.bounds == ((-np.inf, 0.0), np.inf)


def test_an_edit_to_a_built_in_robot_is_refused_and_reaches_no_other():
    pytest.importorskip("mujoco")
    env = metaopt.make_env("swimmer", backend="native")
    env.physics.scene.model.opt.gravity[2] = -1.62
    with pytest.raises(UsageError, match="changed after"):
        env.reset(KEY)
    assert metaopt.make_env("swimmer", backend="native").physics.scene.model.opt.gravity[2] == -9.81
