"""Warp builds its kernels for minutes, once, and keeps them in its own cache."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from metaopt import train
from metaopt._utils.checks import UsageError
from metaopt.envs.host_calls import original_errors
from metaopt.envs.registry import make_env

pytest.importorskip("warp")
pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
# Of |ours − Gymnasium| / (1 + |Gymnasium|), for (observation, reward).
TOLERANCES = {
    "half_cheetah": (3e-4, 5e-5),
    "hopper": (1e-4, 5e-5),
    "walker2d": (3e-4, 5e-5),
    "ant": (3e-4, 5e-5),
    "humanoid": (1e-3, 1e-4),
    "swimmer": (1e-4, 5e-5),
}


@pytest.mark.parametrize("task", TOLERANCES)
def test_steps_match_gymnasium(task, compare_with_gymnasium):
    env = make_env(task, backend="warp")
    errors, _ = compare_with_gymnasium(env, 2)
    assert errors.observation < TOLERANCES[task][0]
    assert errors.reward < TOLERANCES[task][1]
    assert env.spec == make_env(task, backend="native").spec


def step_from(env, height):
    """A cheetah's next observation, from a pose that sinks into the floor at negative heights."""
    state, _ = env.place(jax.numpy.zeros(9).at[1].set(height), np.zeros(9))
    return env.step(KEY, state, env.spec.action.zeros())[1].observation


def test_seeds_agree_alone_vmapped_and_sharded_in_one_call():
    run = jax.vmap(functools.partial(step_from, make_env("half_cheetah", backend="warp")))
    heights = np.linspace(-0.2, 0.1, 12, dtype=np.float32).reshape(4, 3)
    alone = jax.lax.map(run, heights)
    assert len(np.unique(alone.reshape(12, -1), axis=0)) == 12
    seeds, mesh = PartitionSpec("seed"), Mesh(np.array(jax.devices()[:2]), ("seed",))
    sharded = jax.shard_map(jax.vmap(run), mesh=mesh, in_specs=seeds, out_specs=seeds)
    for batched in (jax.vmap(run), sharded):
        np.testing.assert_allclose(jax.jit(batched)(heights), alone, 1e-4, 1e-4)
    assert jax.jit(jax.vmap(run)).lower(heights).as_text().count("stablehlo.custom_call") == 1


@pytest.mark.parametrize(
    ("sizes", "heights", "lost"),
    [
        ({"njmax": 16}, [-0.6, 0.5, -0.1], [True, False, False]),
        ({"nconmax": 2}, [-0.6, 0.5, -0.1], [True, True, True]),  # The pool is shared.
        ({"nconmax": 8}, [-0.6, 0.5, -0.1], [False, False, False]),  # So one may borrow.
    ],
)
def test_an_overflow_shows_nan_and_is_reported_once(sizes, heights, lost, caplog, capfd):
    def run(env, heights):
        return np.asarray(jax.vmap(functools.partial(step_from, env))(np.float32(heights)))

    tight = make_env("half_cheetah", backend="warp", warp_options=sizes)
    ours, right = run(tight, heights), run(make_env("half_cheetah", backend="warp"), heights)
    assert np.isfinite(right).all()
    np.testing.assert_allclose(ours, np.where(np.c_[lost], np.nan, right), 1e-4, 1e-4)
    run(tight, heights)
    assert np.isfinite(run(tight, [0.5] * 3)).all()
    assert caplog.text.count("overflowed") == any(lost)
    assert capfd.readouterr().out == ""


def test_a_buffer_that_keeps_overflowing_is_refused():
    env = make_env("half_cheetah", backend="warp", warp_options={"njmax": 12})
    step = jax.jit(functools.partial(step_from, env))
    with pytest.raises(UsageError, match=r"11 of 11 steps.*njmax"), original_errors():
        for _ in range(20):
            jax.block_until_ready(step(np.float32(-0.6)))


def test_the_runner_trains_seeds_through_resets(tmp_path):
    overrides = {"env.backend": "warp", "env.horizon": 3, "steps": 32}
    overrides |= {"learner.num_envs": 2, "learner.unroll_length": 8, "learner.minibatch_size": 8}
    run = train("half_cheetah/ppo", tmp_path, seeds=2, overrides=overrides)
    assert run.manifest["backend"] == "warp"
    returns = [row["return"] for row in run.metrics() if "return" in row]
    assert len(set(returns)) == 4
    assert not any(row.get("diverged") for row in run.metrics())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speed": 1}, "no option speed"), ({"njmax": 0}, "njmax"), ({"solver": 0}, "Warp cannot")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        make_env("hopper", backend="warp", warp_options=options)
