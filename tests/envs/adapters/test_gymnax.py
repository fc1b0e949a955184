import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs import rules
from metaopt.envs.adapters.gymnax import GymnaxEnv
from metaopt.envs.registry import make_env
from metaopt.types import Box, Discrete

gymnax = pytest.importorskip("gymnax")


@pytest.mark.usefixtures("optimised")
def test_cartpole_shows_its_true_last_observation_and_resets_afresh(play):
    env = make_env("gymnax:CartPole-v1", horizon=20)
    assert (env.spec.observation, env.spec.action, env.spec.horizon) == (Box((4,)), Discrete(2), 20)
    transitions = jax.device_get(play(env, 25_000))
    steps = transitions.timestep
    fallen = np.abs(steps.observation[:, 2]) > np.deg2rad(12)
    np.testing.assert_array_equal(steps.terminated, fallen)
    np.testing.assert_array_equal(steps.truncated, transitions.episode_return == 20)
    assert fallen.any()
    assert (steps.truncated & ~fallen).any()

    firsts = transitions.percept.observation[transitions.percept.first]
    assert len(np.unique(firsts, axis=0)) == len(firsts) > 1000
    np.testing.assert_allclose(firsts.std(axis=0), 0.1 / np.sqrt(12), rtol=0.05)


@pytest.mark.usefixtures("lenient")
def test_an_instance_steps_as_in_gymnax(play):
    stock, params = gymnax.make("Pendulum-v1")
    params = params.replace(g=3.0, max_steps_in_episode=4)
    env = GymnaxEnv(stock, params)
    assert env.spec.action == Box((1,), (-2.0,), (2.0,))
    transitions = play(env, 10)
    _, _, reward, terminated, truncated, info = jax.vmap(stock.step, (None, 0, 0, None))(
        jax.random.key(0),
        transitions.actor.env_state.inner,
        transitions.next_percept.action,
        params,
    )
    expected = info["final_observation"], reward, terminated, truncated
    for ours, theirs in zip(transitions.timestep, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert truncated.sum() == 2


# MNISTBandit downloads its data.
NAMES = [name for name in gymnax.registered_envs if "MNIST" not in name]
LONG_TO_TRACE = ("Asterix", "Freeway", "Seaquest", "SpaceInvaders")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] if n.startswith(LONG_TO_TRACE) else [])
        for n in NAMES
    ],
)
def test_every_registered_environment_fits_the_rollout(name, play):
    env = make_env(f"gymnax:{name}")
    steps = jax.eval_shape(lambda: play(env, 2)).timestep
    assert steps.observation.shape == (2, *env.spec.observation.zeros().shape)
    assert steps.reward.shape == steps.terminated.shape == (2,)


def test_options_reach_the_parameters_and_the_constructor():
    assert make_env("gymnax:CartPole-v1", gravity=1.5).params.gravity == 1.5
    assert make_env("gymnax:DeepSea-bsuite", size=3).spec.observation == Box((9,))


def test_mistakes_are_refused():
    with pytest.raises(UsageError, match="Did you mean CartPole-v1"):
        make_env("gymnax:CartPole")
    with pytest.raises(UsageError, match="gravty"):
        make_env("gymnax:CartPole-v1", gravty=1)
    wrappers = pytest.importorskip("gymnax.wrappers")
    with pytest.raises(UsageError, match="no wrapper"):
        GymnaxEnv(wrappers.LogWrapper(gymnax.make("CartPole-v1")[0]))


def test_a_discrete_observation_is_kept_except_in_an_earlier_run(play):
    env = make_env("gymnax:FrozenLake-misc")
    as_float = make_env("gymnax:FrozenLake-misc", discrete_observations=False)
    with rules.of_format(2):
        assert make_env("gymnax:FrozenLake-misc").spec == as_float.spec
    assert (env.spec.observation, as_float.spec.observation) == (Discrete(16), Box((1,)))
    cells = play(env, 50).timestep.observation
    assert (cells.dtype, cells.any()) == (np.int32, True)
    np.testing.assert_array_equal(cells, play(as_float, 50).timestep.observation[:, 0])
    with pytest.raises(UsageError, match="needs a Discrete"):
        make_env("gymnax:CartPole-v1", discrete_observations=True)


class Corridor(gymnax.environments.environment.Environment):
    """Its state is a bare position, with no `time`."""

    def __init__(self, cells=9, reward=0.0):
        self.cells, self.reward = cells, reward

    @property
    def default_params(self):
        return gymnax.EnvParams(max_steps_in_episode=4)

    def action_space(self, params=None):
        return gymnax.environments.spaces.Discrete(2)

    def observation_space(self, params):
        return gymnax.environments.spaces.Discrete(self.cells)

    def reset_env(self, key, params):
        return jnp.int32(0), jnp.int32(0)

    def step_env(self, key, state, action, params):
        return state + 1, state + 1, self.reward, False, {}


def test_a_state_without_time_is_cut_at_the_horizon(play):
    steps = play(GymnaxEnv(Corridor()), 8).timestep
    assert steps.observation[steps.truncated].tolist() == [4, 4]


def test_mistakes_in_an_environment_of_ones_own_are_named():
    class Overriding(Corridor):
        def step(self, *arguments):
            return super().step(*arguments)

    for env, message in [
        (Corridor(cells=3), r"observation 3, which is not in Discrete\(size=3\)"),
        (Corridor(reward=jnp.ones(2)), r"Corridor.step_env .* `reward`, .* shape \(2,\)"),
        (Overriding(), "only `step_env` is called"),
    ]:
        with pytest.raises(UsageError, match=message):
            GymnaxEnv(env)
