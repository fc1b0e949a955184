"""Gymnasium environments that were changed, keep generators, or return what they should not."""

import random

import jax
import numpy as np
import pytest

import metaopt
from metaopt import rollout
from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import fingerprint
from metaopt.envs import rules
from metaopt.envs.adapters.gymnasium_copies import Copies
from metaopt.envs.host_calls import original_errors
from metaopt.envs.registry import make_env

gymnasium = pytest.importorskip("gymnasium")
spaces, wrappers = gymnasium.spaces, gymnasium.wrappers
KEY = jax.random.key(0)
PAIR = spaces.Box(-np.inf, np.inf, (2,))
LARGEST = float(np.finfo(np.float32).max)


class Shows(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=PAIR, value=(1, 2), outcome=(1.0, False, False, {})):
        self.observation_space, self.value, self.outcome = space, value, outcome

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.value, {}

    def step(self, action):
        return self.value, *self.outcome


class Noisy(Shows):
    def __init__(self):
        super().__init__(spaces.Box(0, 1, (3,)))
        self.sources = {"all": [np.random.default_rng(0), np.random.RandomState(0)]}
        self.plain = random.Random(0)

    def reset(self, *, seed=None, options=None):
        return [source.random() for source in (*self.sources["all"], self.plain)], {}


class Sentences(spaces.Space):
    pass


def first_observation(env):
    return np.asarray(env.reset(KEY)[1].observation).tolist()


def one_step(env):
    with original_errors():
        state = jax.block_until_ready(env.reset(KEY))[0]
        return jax.block_until_ready(env.step(KEY, state, env.spec.action.zeros()))[1]


def test_a_robot_on_the_moon_stays_there():
    pytest.importorskip("mujoco")
    earth, moon = (gymnasium.make("Hopper-v5", reset_noise_scale=0.0) for _ in range(2))
    earth.reset()
    earth.step(np.ones(3))
    assert fingerprint(make_env(earth)) == fingerprint(make_env(moon))
    moon.unwrapped.model.opt.gravity[2] = -1.62
    env = make_env(moon)
    assert fingerprint(env) != fingerprint(make_env(earth))
    # It starts in free fall, and a step lasts 8 ms.
    np.testing.assert_allclose(one_step(env).observation[6], -1.62 * 0.008, rtol=1e-3)
    moon.unwrapped.heights = moon.unwrapped.data.qpos[1:]
    with pytest.raises(UsageError, match="view of a simulator"):
        make_env(moon)


def test_a_wrappers_function_reads_its_own_copy():
    stock = gymnasium.make("CartPole-v1")
    wrapped = wrappers.TransformObservation(stock, lambda _: stock.unwrapped.state, None)
    copy = Copies(wrapped)()
    np.testing.assert_allclose(
        copy.reset(seed=1)[0], gymnasium.make("CartPole-v1").reset(seed=1)[0]
    )


@pytest.mark.parametrize("given", [Noisy, Noisy()])
def test_copies_draw_apart_from_their_own_generators_and_repeat(given):
    reset = jax.vmap(make_env(given).reset)
    once, again = (reset(jax.random.split(KEY, 4))[1].observation for _ in range(2))
    assert len(np.unique(once)) == 12
    np.testing.assert_array_equal(once, again)


def test_a_horizon_outranks_the_time_limit_except_in_an_earlier_run(play):
    def lengths():
        steps = play(make_env(lambda: wrappers.TimeLimit(Shows(), 2), horizon=3), 6)
        return steps.episode_return[steps.timestep.truncated].tolist()

    assert lengths() == [3, 3]
    with rules.of_format(2):
        assert lengths() == [2, 2, 2]


def test_a_score_does_not_rest_on_a_guessed_horizon(random_policy, monkeypatch):
    monkeypatch.setattr("metaopt.envs.adapters.gymnasium.DEFAULT_HORIZON", 4)
    env = make_env(Shows)
    with pytest.raises(UsageError, match="set the option `horizon`"), original_errors():
        jax.block_until_ready(rollout.run_episode(env, random_policy(env), KEY))


def test_true_values_reach_the_agent():
    whole = Shows(spaces.Dict(a=spaces.Box(0, 9, (2,), np.uint8)), {"a": np.array([0.5, 7.25])})
    assert first_observation(make_env(whole)) == [0.5, 7.25]
    with rules.of_format(2):
        assert first_observation(make_env(whole)) == [0, 7]
    assert first_observation(make_env(Shows(value=np.array([1, -1e300])))) == [1, -LARGEST]


def test_an_entry_that_cannot_be_read_is_named_and_can_be_hidden():
    room = Shows(spaces.Dict(task=Sentences(), view=PAIR), {"task": "leave", "view": (3, 4)})
    with pytest.raises(UsageError, match=r"hide=\['task'\].*FilterObservation"):
        make_env(room)
    assert first_observation(make_env(room, hide="task")) == [3, 4]
    assert first_observation(make_env(room, hide=["task", 0])) == [4]


class NoInfo(Shows):
    def reset(self, *, seed=None, options=None):
        return np.ones(2)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Shows(spaces.MultiDiscrete([2, 2]), (2, 0)), r"\(2, 0\), which is not in MultiDiscrete"),
        (Shows(spaces.Discrete(3), 0.5), r"0\.5, which is not in Discrete"),
        (Shows(spaces.Dict(a=spaces.Discrete(3)), {"a": -1}), r"observation\['a'\] of -1"),
        (Shows(spaces.Dict(a=PAIR), {}), "no entry 'a'"),
        (Shows(value=np.ones(3)), r"reset .* shape \(3,\), but .* \(2,\)"),
        (Shows(outcome=(np.ones(3), False, False, {})), r"step .* `reward`, .* shape \(3,\)"),
        (wrappers.TimeLimit(Shows(outcome=(1, False, {})), 5), r"Shows.step must return \(obs"),
        (NoInfo(), r"NoInfo.reset must return \(observation, info\)"),
    ],
)
def test_a_wrong_result_is_named(env, message):
    with pytest.raises(UsageError, match=message):
        one_step(make_env(env))


class Centred(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.1 * (np.array(observation) - self.mean)
        return observation - self.mean


class Jittered(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return np.random.default_rng().normal(observation)


def test_running_statistics_are_refused_but_frozen_ones_and_noise_are_not():
    for wrapper in (wrappers.NormalizeObservation, wrappers.NormalizeReward, Centred):
        with pytest.raises(UsageError, match=f"{wrapper.__name__} changes"):
            make_env(wrappers.TimeLimit(wrapper(Shows()), 5))
    make_env(Jittered(Shows()))
    frozen = wrappers.NormalizeObservation(Shows(value=np.array([1.0, 2.0])))
    frozen.obs_rms.mean[:], frozen.update_running_mean = 1, False
    np.testing.assert_allclose(first_observation(make_env(frozen)), [0, 1])


class Flaky(Shows):
    """Shows its time, and NaN beside it at a `share` of its resets."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return (0, np.nan if self.np_random.random() < self.share else 1), {}

    def step(self, action):
        self.time += 1
        return (self.time, 1), 1.0, self.time == 3, False, {}


def test_a_broken_start_ends_on_the_host_too_and_is_refused_if_it_is_the_rule(play):
    steps = jax.device_get(play(make_env(Flaky(0.5)), 60))
    sound = ~steps.diverged
    np.testing.assert_array_equal(sound, steps.percept.observation[:, 1] == 1)
    times = steps.timestep.observation[sound, 0]
    np.testing.assert_array_equal(times, np.resize([1, 2, 3], len(times)))
    assert 5 < steps.diverged.sum() < 30
    with pytest.raises(UsageError, match="entry 1 is not finite"), original_errors():
        jax.block_until_ready(jax.vmap(make_env(Flaky(1)).reset)(jax.random.split(KEY, 100)))


class Sonar(gymnasium.Env):
    """Pays for steering to the side of the reading, which is often the largest float."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-LARGEST, LARGEST, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = self.np_random.choice([-1, 1, LARGEST, np.nan], p=[0.45, 0.4, 0.13, 0.02])
        return [self.reading], {}

    def step(self, action):
        reward = float(np.sign(action[0]) == np.sign(self.reading))
        return [0], -LARGEST if self.np_random.random() < 0.01 else reward, True, False, {}


@pytest.mark.slow
def test_a_seed_survives_extreme_values_and_learns(tmp_path):
    overrides = {"steps": 2e4, "log.rows": 4, "log.snapshots": 1}
    run = metaopt.train("ppo_continuous", tmp_path, env=Sonar, overrides=overrides)
    assert run.metrics()[-1]["return"] > 0.85  # Chance is 0.5.
