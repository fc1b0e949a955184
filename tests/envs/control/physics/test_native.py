import functools
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from metaopt.envs.control.robots import ROBOTS
from metaopt.envs.registry import make_env

pytest.importorskip("mujoco")
pytest.importorskip("gymnasium")

KEY = jax.random.key(0)


def start(env, key, size=4):
    return jax.vmap(env.reset)(jax.random.split(key, size))[0]


def advance(env, states, actions):
    step = jax.vmap(functools.partial(env.step, KEY))
    return jax.lax.scan(step, states, actions)


def random_actions(env, steps, size=4):
    shape = (steps, size, *env.spec.action.shape)
    return np.random.default_rng(0).uniform(-0.4, 0.4, shape).astype(np.float32)


def assert_identical(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.parametrize("task", ROBOTS)
def test_steps_match_gymnasium(task, compare_with_gymnasium):
    errors, _ = compare_with_gymnasium(make_env(task, backend="native"), 20)
    assert errors.observation < 5e-6
    assert errors.reward < 2e-5


@pytest.mark.parametrize("task", ["half_cheetah", pytest.param("humanoid", marks=pytest.mark.slow)])
def test_resuming_from_a_saved_state_is_exact(task):
    env = make_env(task, backend="native")
    run, actions = jax.jit(functools.partial(advance, env)), random_actions(env, 40)
    halfway, _ = run(start(env, KEY), actions[:20])
    saved = pickle.dumps(jax.device_get(halfway))
    run(start(env, jax.random.key(1)), actions[:20])  # Leaves other simulations on the host.
    resumed, _ = run(pickle.loads(saved), actions[20:])
    assert_identical(resumed, run(start(env, KEY), actions)[0])


@pytest.mark.parametrize("task", [pytest.param("hopper", marks=pytest.mark.slow), "ant"])
def test_seeds_give_the_same_bits_alone_vmapped_and_sharded(task):
    env = make_env(task, backend="native")
    actions = random_actions(env, 50)
    states = jax.vmap(functools.partial(start, env))(jax.random.split(KEY, 4))

    def run(states):
        return advance(env, states, actions)[0].simulation

    alone = jax.jit(lambda states: jax.lax.map(run, states))(states)
    assert_identical(jax.jit(jax.vmap(run))(states), alone)
    seeds = PartitionSpec("seed")
    mesh = Mesh(np.array(jax.devices()[:2]), ("seed",))
    sharded = jax.shard_map(jax.vmap(run), mesh=mesh, in_specs=seeds, out_specs=seeds)
    assert_identical(jax.jit(sharded)(states), alone)


@pytest.mark.cpu
def test_devices_share_the_cores(monkeypatch):
    from metaopt.envs.control.physics import native

    monkeypatch.setattr(native, "usable_cores", lambda: 8)
    mesh = Mesh(np.array(jax.devices()[:2]), ("seed",))
    inside = jax.shard_map(
        native._threads_per_device, mesh=mesh, in_specs=(), out_specs=PartitionSpec()
    )
    assert (native._threads_per_device(), inside()) == (8, 4)


def test_the_copying_callback_of_accelerators_gives_the_same_bits(monkeypatch):
    env = make_env("ant", backend="native")

    def run():
        return advance(env, start(env, KEY), random_actions(env, 10))

    in_place = jax.jit(run)()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    copying = jax.jit(lambda: run())
    assert "buffer_python" not in copying.lower().as_text()
    assert_identical(copying(), in_place)


def test_a_step_is_one_callback():
    env = make_env("humanoid", backend="native")
    lowered = jax.jit(functools.partial(advance, env)).lower(
        start(env, KEY), random_actions(env, 3)
    )
    assert lowered.as_text().count("stablehlo.custom_call") == 1


@pytest.mark.parametrize("task", ["hopper", "ant"])
@pytest.mark.parametrize("speed", [np.nan, np.inf, 1e30, 1e9, 1e6])
def test_divergence_is_shown_quietly_and_leaves_no_trace(task, speed, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = make_env(task, backend="native")
    model = env.physics.scene.model

    def observe(speed):
        state, _ = env.place(model.qpos0, np.full(model.nv, speed))
        return env.step(KEY, state, env.spec.action.zeros())[1].observation

    before = observe(0.1)
    assert np.isnan(observe(speed)).all()
    assert np.isfinite(before).all()
    assert_identical(observe(0.1), before)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
