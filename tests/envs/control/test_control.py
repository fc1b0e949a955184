"""What the control tasks have in common. physics/ holds their steps to Gymnasium's."""

import dataclasses
import functools
import subprocess
import sys
import types

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from metaopt import rollout
from metaopt._utils.checks import UsageError
from metaopt.envs.registry import make_env
from metaopt.envs.stock_gymnasium import gymnasium_returns
from metaopt.envs.tasks import CONTROL
from metaopt.types import Policy, TimeStep

pytest.importorskip("mujoco")
gymnasium = pytest.importorskip("gymnasium")

KEY = jax.random.key(0)
# The entries of Gymnasium's observations that its documentation calls velocities.
VELOCITIES = {
    "half_cheetah": range(8, 17),
    "hopper": range(5, 11),
    "walker2d": range(8, 17),
    "ant": range(13, 27),
    "humanoid": [*range(22, 45), *range(175, 253)],
    "swimmer": range(3, 8),
    "pendulum": [2],
}


@dataclasses.dataclass(frozen=True)
class Twitcher:
    """Acts on its memory and on every part of a percept, often beyond the action's range."""

    size: int

    def initial_memory(self):
        return jnp.zeros(self.size)

    def observe(self, params, key, memory, percept):
        drive = percept.observation.sum() + 0.1 * percept.reward + 3.0 * jnp.float32(percept.first)
        return 0.5 * memory - 0.3 * percept.action + drive

    def decide(self, params, key, memory):
        return distrax.MultivariateNormalDiag(memory, jnp.ones(self.size))


def twitcher(env):
    return Policy(Twitcher(*env.spec.action.shape))


@pytest.mark.parametrize("task", CONTROL)
def test_spec_and_resets_match_gymnasium(task):
    env = make_env(task, backend="native")
    stock = gymnasium.make(env.gymnasium_id)
    assert env.spec.horizon == stock.spec.max_episode_steps
    assert env.spec.observation.shape == stock.observation_space.shape
    assert env.spec.action.shape == stock.action_space.shape
    np.testing.assert_allclose(env.spec.action.low, stock.action_space.low)
    np.testing.assert_allclose(env.spec.action.high, stock.action_space.high)

    ours = np.asarray(jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 1000))[1].observation)
    theirs = np.float32([stock.reset(seed=seed)[0] for seed in range(1000)])
    assert len(np.unique(ours, axis=0)) == 1000
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-3 / ours.shape[1]


@pytest.mark.parametrize("task", CONTROL)
def test_hiding_drops_the_velocities_and_nothing_else(task):
    def first_step(env):
        state, _ = env.reset(KEY)
        return env.step(KEY, state, env.spec.action.zeros() + 0.3)[1]

    env = make_env(task, backend="native", hide_velocities=True)
    full, hidden = (
        jax.jit(first_step, static_argnums=0)(e) for e in (make_env(task, backend="native"), env)
    )
    np.testing.assert_array_equal(hidden.observation, np.delete(full.observation, VELOCITIES[task]))
    assert hidden.reward == full.reward
    assert hidden.observation.shape == env.spec.observation.shape
    assert np.flatnonzero(~env.visible).tolist() == list(VELOCITIES[task])


@pytest.mark.parametrize("task", ["swimmer", "pendulum"])
def test_the_time_limit_is_a_truncation(task):
    env = make_env(task, backend="native", horizon=5)
    transitions, _ = jax.jit(rollout.run_episode, static_argnums=0)(env, twitcher(env), KEY)
    assert transitions.timestep.truncated.tolist() == [False] * 4 + [True]
    assert not transitions.timestep.terminated.any()


@pytest.mark.parametrize("task", ["half_cheetah", "pendulum"])
def test_one_poisoned_environment_of_eight_is_reset_and_counted(task):
    env = make_env(task, backend="native")
    policy = twitcher(env)
    collect = jax.jit(functools.partial(rollout.collect, env, policy, KEY, length=6))
    actors = rollout.start_batch(env, policy.agent, KEY, 8)
    actors, transitions = collect(actors._replace(memory=actors.memory.at[3].set(jnp.nan)))
    assert np.argwhere(transitions.diverged).tolist() == [[0, 3]]
    assert transitions.percept.first[1].tolist() == [index == 3 for index in range(8)]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((actors, transitions.timestep)))
    collect(actors)
    assert collect._cache_size() == 1


def test_pendulum_steps_match_gymnasium():
    env, stock = make_env("pendulum"), gymnasium.make("Pendulum-v1").unwrapped
    step, (state, _) = jax.jit(env.step), env.reset(KEY)
    speeds = []
    for torque in np.random.default_rng(0).uniform(-1, 3, (200, 1)):
        stock.state = np.array([state.angle, state.velocity], float)
        action = torque * np.sign(stock.state[1])  # Pumps until the speed is clipped.
        observation, reward, *_ = stock.step(action)
        state, timestep = step(KEY, state, action)
        np.testing.assert_allclose(timestep.observation, observation, atol=2e-6)
        np.testing.assert_allclose(timestep.reward, reward, rtol=1e-6)
        speeds.append(abs(observation[2]))
    assert max(speeds) == 8


def test_poses_put_back_the_distance_travelled():
    env = make_env("swimmer", backend="native", horizon=30)
    transitions, _ = jax.jit(rollout.run_episode, static_argnums=0)(env, twitcher(env), KEY)
    poses = env.poses(jax.device_get(transitions.actor.env_state))
    cost = 1e-4 * np.square(transitions.next_percept.action).sum(axis=1)
    speeds = (transitions.timestep.reward + cost)[:-1]
    np.testing.assert_allclose(np.diff(poses[:, 0]) / 0.04, speeds, atol=1e-6)


@pytest.mark.parametrize(("task", "hide"), [("hopper", False), ("pendulum", True)])
def test_stock_gymnasium_gives_our_returns_from_the_same_first_states(task, hide):
    options = {"hide_velocities": hide, "horizon": 12}
    env = make_env(task, backend="native", **options)
    returns = gymnasium_returns(task, twitcher(env), episodes=18, seed=5, **options)

    stock, starts = gymnasium.make(env.gymnasium_id).unwrapped, []
    for seed in np.random.SeedSequence(5).generate_state(18):
        stock.reset(seed=int(seed))
        starts.append(stock.state if task == "pendulum" else stock.state_vector())

    def play(start):
        if task == "pendulum":
            state = env.reset(KEY)[0]._replace(angle=start[0], velocity=start[1])
            first = state, TimeStep.make(env._observe(state))
        else:
            first = env.place(*jnp.split(start, 2))
        fixed = types.SimpleNamespace(spec=env.spec, step=env.step, reset=lambda _: first)
        transitions, mask = rollout.run_episode(fixed, twitcher(env), KEY, greedy=True)
        return transitions.timestep.reward.sum(where=mask)

    np.testing.assert_allclose(returns, jax.jit(jax.vmap(play))(np.float32(starts)), rtol=1e-3)
    assert len(set(returns)) == 18


def test_stock_gymnasium_refuses_other_tasks():
    with pytest.raises(UsageError, match="Gymnasium has only"):
        gymnasium_returns("bernoulli_uniform", Policy(Twitcher(1)), episodes=1, seed=0)


@pytest.mark.cpu
def test_equal_options_give_equal_hashable_environments():
    assert (
        len({make_env("ant"), make_env("ant", backend="native"), make_env("ant", horizon=5)}) == 2
    )
    assert make_env("ant").backend == "native"


def test_auto_is_mjx_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert make_env("swimmer").backend == "mjx"


@pytest.mark.parametrize("task", ["hopper", "pendulum"])
@pytest.mark.parametrize(
    "option", [{"backend": "bullet"}, {"horizon": 0}, {"hide_velocities": "yes"}, {"noise": 1}]
)
def test_bad_options_are_refused(task, option):
    with pytest.raises(UsageError, match=next(iter(option))):
        make_env(task, **option)


@pytest.mark.parametrize("task", ["hopper", "pendulum"])
def test_a_batch_of_actions_is_refused(task):
    env = make_env(task, backend="native")
    with pytest.raises(UsageError, match="vmap"):
        env.step(KEY, env.reset(KEY)[0], jnp.zeros((2, *env.spec.action.shape)))


@pytest.mark.parametrize("missing", ["mujoco", "gymnasium"])
def test_a_missing_extra_is_named(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(UsageError, match=r'pip install "\.\[control\]"'):
        make_env("hopper")


def test_pendulum_imports_no_physics():
    code = (
        "import sys; from metaopt.envs.registry import make_env; make_env('pendulum');"
        "assert not {'mujoco', 'gymnasium'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
