import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt import Policy, UsageError, make_env, rollout
from metaopt.bayes.simple_agents import Uniform
from metaopt.envs import rules
from metaopt.envs.pomdp.task import Hidden

RNG = np.random.default_rng(0)
TABLES = dict(
    transitions=RNG.multinomial(4, [1 / 3] * 3, (3, 2)) / 4,
    observations=RNG.multinomial(4, [1 / 4] * 4, (2, 3)) / 4,
    rewards=RNG.normal(size=(3, 2, 3, 4)),
    start=np.array([0.25, 0, 0.75]),
    discount=0.9,
)


def test_steps_follow_the_tables():
    env, count = make_env("pomdp", **TABLES), 30_000
    states, actions = RNG.integers(3, size=count), RNG.integers(2, size=count)

    @jax.jit
    @jax.vmap
    def draw(key, state, action):
        return env.reset(key)[0].state, *env.step(key, Hidden(state, 0), action)

    first, after, shown = draw(jax.random.split(jax.random.key(0), count), states, actions)
    np.testing.assert_allclose(np.bincount(first) / count, TABLES["start"], atol=0.01)
    outcome = states, actions, np.asarray(after.state), np.asarray(shown.observation)
    counts = np.zeros((3, 2, 3, 4))
    np.add.at(counts, outcome, 1)
    expected = np.einsum("sat,ato->sato", TABLES["transitions"], TABLES["observations"])
    np.testing.assert_allclose(counts / counts.sum((2, 3), keepdims=True), expected, atol=0.025)
    assert not counts[expected == 0].any()
    np.testing.assert_allclose(shown.reward, TABLES["rewards"][outcome], rtol=1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_an_agent_sees_neither_rewards_nor_anything_before_its_first_action(x64):
    with jax.enable_x64(x64):
        env = make_env("tiger", horizon=6)
        steps, _ = rollout.run_episode(env, Policy(Uniform(3)), jax.random.key(0))
    assert steps.percept.observation[0] == 2 > steps.percept.observation[1:].max()
    assert steps.timestep.reward.all() and not steps.next_percept.reward.any()
    assert steps.timestep.truncated.tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("length", [1, 30])
def test_the_t_maze_pays_for_following_its_sign_and_then_ends(length):
    env, key = make_env("t_maze", length=length), jax.random.key(0)
    west, east = 3, 2

    @jax.jit
    def walk(goal, turn):
        actions = jnp.array([west, *[east] * (length + 1), turn])
        return jax.lax.scan(lambda s, a: env.step(key, s, a), Hidden(goal, 0), actions)[1]

    for goal, turn, reward in [(0, 0, 4), (1, 1, 4), (1, 0, -0.1)]:
        shown = walk(goal, turn)
        assert shown.observation.tolist() == [goal, *[2] * length, 3, 4]
        assert shown.terminated.tolist() == [False] * (length + 2) + [True]
        assert shown.reward.sum() == pytest.approx(reward)


@pytest.mark.parametrize(
    ("discount", "horizon"),
    [(0, 1), (0.5, 10), (0.95, 135), (0.999, 6905), (0.9999, 10_000), (1, 1000)],
)
def test_the_default_horizon_follows_the_discount(discount, horizon):
    assert make_env("tiger", discount=discount).spec.horizon == horizon
    with rules.of_format(2):
        assert make_env("tiger", discount=discount).spec.horizon == min(horizon, 1000)


def test_arrays_json_and_npz_give_one_task(tmp_path):
    np.savez(tmp_path / "model.npz", **TABLES)
    lists = {name: np.asarray(table).tolist() for name, table in TABLES.items()}
    (tmp_path / "model.JSON").write_text(json.dumps(lists), encoding="utf-8-sig")
    tasks = [make_env("pomdp", path=path) for path in tmp_path.iterdir()]
    assert len({*tasks, make_env("pomdp", **TABLES), make_env("pomdp", **lists)}) == 1
    other = make_env("pomdp", path=tmp_path / "model.npz", discount=0.5)
    assert other == make_env("pomdp", **TABLES | {"discount": 0.5}) != tasks[0]


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_rewards_may_leave_out_trailing_axes(axes):
    short = TABLES["rewards"][(slice(None),) * axes + (0,) * (4 - axes)]
    full = np.broadcast_to(short.reshape(short.shape + (1,) * (4 - axes)), (3, 2, 3, 4))
    expected = np.einsum("sat,ato,sato->sa", TABLES["transitions"], TABLES["observations"], full)
    model = make_env("pomdp", **TABLES | {"rewards": short}).model
    np.testing.assert_allclose(model.expected_rewards, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": TABLES["transitions"].swapaxes(0, 1)}, "If the actions come first"),
        ({"observations": TABLES["observations"].swapaxes(0, 1)}, r"\[2, 3, observations\] or"),
        ({"observations": TABLES["observations"] / 2}, r"observations\[0\]\[0\] sums to 0.5"),
        ({"rewards": [1, 2]}, r"rewards must have the shape \[3\] or \[3, 2\]"),
        ({"rewards": [1, np.nan, 2]}, r"rewards\[1\] is nan"),
        ({"start": [2, -1, 0]}, r"start\[1\] is -1"),
        ({"discount": 1.1}, "discount must be a number from 0 to 1"),
        ({"rewards": None}, "needs the option `path`"),
        ({"path": "model.npz"}, "either `path` or tables"),
    ],
)
def test_bad_tables_are_refused(change, message):
    with pytest.raises(UsageError, match=message):
        make_env("pomdp", **TABLES | change)
