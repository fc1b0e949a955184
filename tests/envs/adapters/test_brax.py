"""brax and MuJoCo Playground, which share a protocol."""

import inspect
import sys

import jax
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs.adapters.brax import BraxEnv
from metaopt.envs.adapters.playground import PlaygroundEnv
from metaopt.envs.registry import make_env

pytestmark = pytest.mark.usefixtures("lenient")  # These build and step stock environments.


def assert_steps_as_in_its_library(env, transitions):
    states, actions = transitions.actor.env_state.inner, transitions.next_percept.action
    expected = jax.jit(jax.vmap(env.env.step))(states, actions)
    steps = transitions.timestep
    np.testing.assert_allclose(steps.observation, expected.obs, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(steps.reward, expected.reward, atol=1e-5)
    np.testing.assert_array_equal(steps.terminated, expected.done)
    np.testing.assert_array_equal(steps.truncated, transitions.actor.env_state.steps == 3)
    assert (steps.truncated & ~steps.terminated).any()
    firsts = transitions.percept.observation[transitions.percept.first]
    assert len(np.unique(firsts, axis=0)) == len(firsts) >= 50


@pytest.mark.slow
def test_brax_has_true_resets_and_time_limits(play):
    pytest.importorskip("brax")
    env = make_env("brax:inverted_pendulum", horizon=4)
    transitions = play(env, 200)
    assert_steps_as_in_its_library(env, transitions)
    assert transitions.timestep.terminated.any()


@pytest.mark.slow
def test_playground_has_true_resets_and_time_limits(play):
    pytest.importorskip("mujoco_playground")
    env = make_env("playground:PendulumSwingup", episode_length=4)
    assert_steps_as_in_its_library(env, play(env, 200))


def test_an_instance_with_dict_observations_shows_the_chosen_entry():
    envs = pytest.importorskip("brax.envs")
    stock = envs.get_environment("fast", asymmetric_obs=True, obs_mode="dict_state")
    assert BraxEnv(stock).spec.observation.shape == (2,)
    assert BraxEnv(stock, observation_key="privileged_state").spec.observation.shape == (4,)
    with pytest.raises(UsageError, match="observation_key"):
        BraxEnv(stock, observation_key="pixels")


def test_brax_mistakes_are_refused():
    envs = pytest.importorskip("brax.envs")
    with pytest.raises(UsageError, match="without AutoResetWrapper"):
        BraxEnv(envs.create("fast"))
    with pytest.raises(UsageError, match="Did you mean halfcheetah"):
        make_env("brax:half_cheetah")
    with pytest.raises(UsageError, match="colour"):
        make_env("brax:inverted_pendulum", colour=1)


def test_a_pipeline_that_mujoco_has_outgrown_is_explained():
    pytest.importorskip("brax")
    from brax.io import mjcf
    from mujoco import MjModel

    if hasattr(MjModel, "geom_solmix") or "geom_solmix" not in inspect.getsource(mjcf):
        pytest.skip("this brax and this MuJoCo agree")
    with pytest.raises(UsageError, match="backend='mjx'"):
        make_env("brax:inverted_pendulum", backend="generalized")


def test_playground_mistakes_are_refused():
    playground = pytest.importorskip("mujoco_playground")
    stock = playground.registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    with pytest.raises(UsageError, match="without BraxAutoResetWrapper"):
        PlaygroundEnv(playground.wrapper.wrap_for_brax_training(stock))
    for option in ({"colour": 1}, {"action_repeat": 2}, {"impl": "warp"}):
        with pytest.raises(UsageError, match=next(iter(option))):
            make_env("playground:PendulumSwingup", **option)


@pytest.mark.parametrize(
    ("prefix", "module"),
    [("gymnax", "gymnax"), ("brax", "brax.envs"), ("playground", "mujoco_playground")],
)
def test_a_missing_package_is_named(prefix, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"{module}.*\[adapters\]"):
        make_env(f"{prefix}:anything")


def test_a_state_that_starts_as_integers_keeps_what_steps_add():
    base = pytest.importorskip("brax.envs.base")

    class Relay:
        """Passes a running sum along two entries that both start as the integer 0."""

        action_size = 1

        def reset(self, key):
            return base.State(None, np.zeros(1), 0, 0, {}, {"sum": 0, "lagged": 0})

        def step(self, state, action):
            info = {"sum": state.info["sum"] + action[0], "lagged": state.info["sum"]}
            return state.replace(reward=state.info["lagged"], info=info)

    env, key = BraxEnv(Relay()), jax.random.key(0)
    actions = np.full((5, 1), 0.25, np.float32)
    steps = jax.lax.scan(lambda s, a: env.step(key, s, a), env.reset(key)[0], actions)[1]
    assert steps.reward.tolist() == [0, 0, 0.25, 0.5, 0.75]
    assert env.slow_reset


@pytest.mark.slow
def test_a_playground_instance_keeps_its_length_and_loses_no_change():
    registry = pytest.importorskip("mujoco_playground").registry
    stock = registry.load("PendulumSwingup", config_overrides={"impl": "jax", "episode_length": 7})
    assert PlaygroundEnv(stock).spec.horizon == 7
    stock.mj_model.opt.gravity[2] = -1.62
    with pytest.raises(UsageError, match=r"differ in opt\.gravity"):
        PlaygroundEnv(stock)
