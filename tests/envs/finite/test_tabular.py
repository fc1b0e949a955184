import json

import jax
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs.finite.tabular import Position
from metaopt.envs.registry import make_env
from metaopt.types import Discrete


def test_toy_spec_and_hash():
    env = make_env("toy", horizon=7, discount=0.9)
    assert (env.spec.observation, env.spec.action) == (Discrete(4), Discrete(3))
    assert (env.spec.horizon, env.spec.discount) == (7, 0.9)
    assert len({env, make_env("toy", horizon=7, discount=0.9), make_env("toy")}) == 2


def test_steps_follow_the_file_and_are_truncated_at_the_horizon(tmp_path):
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(3), (3, 2)), rng.normal(size=(3, 2))
    transitions[1, 1], start = [0.25, 0, 0.75], [0, 0.3, 0.7]
    path = tmp_path / "mdp.npz"
    np.savez(path, transitions=transitions, rewards=rewards, discount=0.8, start=start)
    env = make_env("finite_mdp", path=str(path), horizon=2)
    keys = jax.random.split(jax.random.key(0), 10_000)

    def shares(timestep):
        return np.bincount(timestep.observation, minlength=3) / len(keys)

    _, first = jax.jit(jax.vmap(env.reset))(keys)
    np.testing.assert_allclose(shares(first), start, atol=0.02)
    step = jax.jit(jax.vmap(env.step, (0, None, None)))
    for state, action in np.ndindex(3, 2):
        time = action
        _, timestep = step(keys, Position(state, time), action)
        np.testing.assert_allclose(shares(timestep), transitions[state, action], atol=0.02)
        assert (shares(timestep)[transitions[state, action] == 0] == 0).all()
        np.testing.assert_allclose(timestep.reward, rewards[state, action], rtol=1e-6)
        assert (np.asarray(timestep.truncated) == (time == 1)).all()
        assert not np.any(timestep.terminated)


def test_a_file_with_an_abstraction_is_a_task_too(tmp_path):
    entries = {"transitions": [[[1]]], "rewards": [1], "discount": 0.5, "features": [0]}
    (tmp_path / "mdp.json").write_text(json.dumps(entries))
    assert make_env("finite_mdp", path=tmp_path / "mdp.json").spec.discount == 0.5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("finite_mdp", {}, "needs the option `path`"),
        ("finite_mdp", {"path": "absent.json"}, "no MDP file at absent.json"),
        ("toy", {"horizon": 0}, "horizon"),
        ("toy", {"discount": 1}, "discount"),
        ("toy", {"penalty": "high"}, "penalty"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(UsageError, match=message):
        make_env(name, **options)
