import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs.control.physics.backends import auto_means
from metaopt.envs.mjcf import FIELDS, from_mjcf

mujoco = pytest.importorskip("mujoco")

KEY = jax.random.key(0)
# A puck on the floor, driven through a filter, so that it has contacts and an actuator state.
PUCK = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom type="plane" size="5 5 .1" friction=".1"/>
    <body pos="0 0 .099">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom size=".1" mass="1" friction=".1"/>
      <site name="top" pos="0 0 .1"/>
    </body>
  </worldbody>
  <tendon><fixed><joint joint="x" coef="2"/></fixed></tendon>
  <actuator>
    <general joint="x" gear="10" dyntype="filter" dynprm=".05" ctrlrange="-1 2"/>
    <motor joint="z"/>
  </actuator>
  <sensor><framelinvel objtype="site" objname="top"/></sensor>
</mujoco>
"""


def progress(before, action, after):
    return after["qpos"][0] - before["qpos"][0] - 0.1 * action[0]


@pytest.fixture
def puck(tmp_path):
    (tmp_path / "puck.xml").write_text(PUCK)
    return tmp_path / "puck.xml"


@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [("native", 1e-6), ("mjx", 1e-3), pytest.param("warp", 1e-3, marks=pytest.mark.slow)],
)
def test_every_field_and_the_reward_match_a_plain_mujoco_loop(puck, backend, tolerance):
    env = from_mjcf(
        puck,
        reward=progress,
        observe=lambda readings: readings["site_xpos"],
        terminated=lambda readings: readings["qpos"][0] > 0.1,
        initial=lambda key: (jnp.zeros(2), jnp.array([0.5, 0.0])),
        fields=FIELDS,
        substeps=3,
        horizon=12,
        backend=backend,
    )
    assert (env.backend, env.spec.observation.shape) == (backend, (3,))
    assert (env.spec.action.low, env.spec.action.high) == ((-1, -np.inf), (2, np.inf))
    actions = np.random.default_rng(0).uniform(0, 1, (12, 2)).astype(np.float32)

    def step(state, action):
        state, timestep = env.step(KEY, state, action)
        return state, (state.readings, timestep)

    readings, timesteps = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[0], actions)[1])()
    close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    model = mujoco.MjModel.from_xml_string(PUCK)
    data = mujoco.MjData(model)
    data.qvel[0] = 0.5
    for index, action in enumerate(actions):
        before, data.ctrl = data.qpos[0], action
        mujoco.mj_step(model, data, nstep=3)
        mujoco.mj_rnePostConstraint(model, data)
        for name, values in readings.items():
            close(values[index], getattr(data, name), err_msg=name)
        close(timesteps.observation[index], data.site_xpos[0])
        close(timesteps.reward[index], data.qpos[0] - before - 0.1 * action[0])
        assert timesteps.terminated[index] == (data.qpos[0] > 0.1)
    assert set(readings) == {"qpos", "qvel", *FIELDS}
    assert np.abs(readings["cfrc_ext"]).max() > 1
    assert timesteps.terminated[-1]
    assert timesteps.truncated.tolist() == [False] * 11 + [True]


def test_defaults_reset_near_the_models_pose_and_flag_divergence(puck):
    env = from_mjcf(puck, reward=progress)
    states, first = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 100))
    assert len(np.unique(first.observation, axis=0)) == 100
    assert 0.009 < np.abs(first.observation).max() <= 0.01
    actions = jnp.zeros((100, 2)).at[0, 1].set(1e9)
    observations = jax.jit(jax.vmap(env.step, (None, 0, 0)))(KEY, states, actions)[1].observation
    assert np.isnan(observations).any(axis=1).tolist() == [True] + [False] * 99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda before, action, after: action}, "reward must return a scalar"),
        ({"reward": lambda before, action, after: None}, "reward must return a scalar"),
        ({"reward": 1.0}, "reward must be a function"),
        ({"observe": lambda readings: readings["xpos"]}, "no reading 'xpos'"),
        ({"terminated": lambda readings: readings["qpos"] > 0}, "terminated must return"),
        ({"initial": lambda key: (jnp.zeros(3), jnp.zeros(2))}, "initial qpos"),
        ({"fields": ["xposs"]}, "Did you mean xpos"),
        ({"substeps": 0}, "substeps"),
        ({"backend": "mjx", "mjx_options": {"speed": 1}}, "no option speed"),
        ({"backend": "mjx", "mjx_options": {"solver": 0}}, "MJX cannot run"),
    ],
)
def test_mistakes_are_refused_when_building(puck, options, message):
    with pytest.raises(UsageError, match=message):
        from_mjcf(puck, **{"reward": progress, **options})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no MJCF file"),
        ("<mujoco><bogus/></mujoco>", "cannot load"),
        ("<mujoco/>", "no actuators"),
        (PUCK.replace('"0.005"/>', '"0.005"><flag sleep="enable"/></option>'), "sleep"),
    ],
    ids=["absent", "malformed", "passive", "sleeping"],
)
def test_unusable_files_are_refused(tmp_path, content, message):
    if content:
        (tmp_path / "model.xml").write_text(content)
    with pytest.raises(UsageError, match=message):
        from_mjcf(tmp_path / "model.xml", reward=progress, backend="native")


def test_a_runs_back_end_reaches_a_factory_that_leaves_the_choice_open(puck):
    with auto_means("mjx"):
        assert from_mjcf(puck, reward=progress).backend == "mjx"
        assert from_mjcf(puck, reward=progress, backend="native").backend == "native"
    with auto_means("native"):
        assert from_mjcf(puck, reward=progress).backend == "native"
