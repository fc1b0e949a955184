import functools
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from metaopt import rollout
from metaopt._utils.checks import UsageError
from metaopt.envs.host_calls import original_errors
from metaopt.envs.registry import make_env
from metaopt.types import Box, Discrete, MultiDiscrete

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces
KEY = jax.random.key(0)


class Counter(gymnasium.Env):
    """Shows its time and a number drawn at the reset, in one array that it overwrites."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, ends=None, breaks=None):
        self.ends, self.breaks, self.shown = ends, breaks, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown[:] = 0, self.np_random.uniform()
        return self.shown, {"kind": "text"}

    def step(self, action):
        self.shown[0] += 1
        if self.shown[0] == self.breaks:
            raise OSError("the robot fell off the table")
        ended = self.ends is not None and self.shown[0] >= self.ends + action
        return self.shown, np.array([1.0]), ended, False, {"kind": [1, 2]}


class Echo(gymnasium.Env):
    """Checks each action against its space, and keeps what it was given and showed."""

    def __init__(self, observation_space, action_space, log):
        self.observation_space, self.action_space, self.log = observation_space, action_space, log

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.log.append((np.copy(action), self.observation_space.sample()))
        return self.log[-1][1], 0, False, False, {}


def collector(env, policy, length):
    return jax.jit(functools.partial(rollout.collect, env, policy, KEY, length=length))


def test_cartpole_steps_as_in_gymnasium_with_its_velocities_hidden(play):
    full, hidden = (
        jax.device_get(play(make_env("gymnasium:CartPole-v1", horizon=20.0, hide=hide), 600))
        for hide in ((), [1, 3])
    )
    steps, stock = full.timestep, gymnasium.make("CartPole-v1").unwrapped
    np.testing.assert_array_equal(hidden.timestep.observation, steps.observation[:, [0, 2]])
    for index, (before, action) in enumerate(
        zip(full.percept.observation, full.action, strict=True)
    ):
        stock.reset()
        stock.state = before.astype(float)
        observation, reward, terminated, *_ = stock.step(action)
        np.testing.assert_allclose(steps.observation[index], observation, atol=1e-5)
        assert (steps.reward[index], steps.terminated[index]) == (reward, terminated)
    np.testing.assert_array_equal(steps.truncated, full.episode_return == 20)
    np.testing.assert_array_equal(full.percept.first[1:], steps.last[:-1])
    assert (steps.truncated & ~steps.terminated).any() and steps.terminated.any()
    firsts = full.percept.observation[full.percept.first]
    assert len(np.unique(firsts, axis=0)) == len(firsts) >= 30
    assert np.abs(firsts).max() <= 0.05


@pytest.mark.parametrize(
    ("observation", "ours", "action", "our_action"),
    [
        (spaces.Discrete(3, start=-1), Discrete(3), spaces.Discrete(3, start=5), Discrete(3)),
        (
            spaces.Dict(a=spaces.Box(0, 255, (2, 2), np.uint8), b=spaces.Discrete(2, start=1)),
            Box((6,)),
            spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]]),
            MultiDiscrete((2, 3)),
        ),
        (
            spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ())]),
            Box((3,)),
            spaces.Box(-0.1, 0.1, (2, 1), np.float64),
            Box((2,), (-0.1, -0.1), (0.1, 0.1)),
        ),
        (spaces.MultiDiscrete([2, 3]), Box((5,)), spaces.MultiBinary(2), MultiDiscrete((2, 2))),
        (spaces.Box(0, 1, (1,)), Box((1,)), spaces.Box(-2, 2, (1,), int), Box((1,), (-2,), (2,))),
    ],
)
def test_spaces(observation, ours, action, our_action, play):
    log = []
    env = make_env(lambda: Echo(observation, action, log))
    assert (env.spec.observation, env.spec.action) == (ours, our_action)
    transitions = jax.device_get(play(env, 40))
    given, shown = zip(*log, strict=True)
    if isinstance(ours, Discrete):
        expected = np.array(shown) - observation.start
    else:
        expected = [spaces.flatten(observation, value) for value in shown]
    np.testing.assert_allclose(transitions.timestep.observation, expected, rtol=1e-6)
    chosen = transitions.next_percept.action.reshape(40, *action.shape)
    chosen = chosen.round() if action.dtype.kind == "i" else chosen
    np.testing.assert_allclose(given, chosen + getattr(action, "start", 0), rtol=1e-6)


def test_seeds_are_independent_and_the_same_alone_vmapped_and_sharded(random_policy):
    env = make_env(Counter(ends=2))
    policy, keys = random_policy(env), jax.random.split(KEY, 4)

    def run(key):
        actors = rollout.start_batch(env, policy.agent, key, 3)
        return rollout.collect(env, policy, key, actors, 12)[1].percept

    alone = jax.jit(lambda keys: jax.lax.map(run, keys))(keys)
    drawn = alone.observation[alone.first][:, 1]
    assert len(np.unique(drawn)) == len(drawn) > 50
    seeds, mesh = PartitionSpec("seed"), Mesh(np.array(jax.devices()[:2]), ("seed",))
    sharded = jax.shard_map(
        jax.vmap(run), mesh=mesh, in_specs=seeds, out_specs=seeds, check_vma=False
    )
    for batched in (jax.vmap(run), sharded):
        jax.tree.map(np.testing.assert_array_equal, jax.jit(batched)(keys), alone)


def test_episodes_go_on_between_rollouts_and_start_afresh_after_a_resume(random_policy):
    env = make_env(Counter)
    policy = random_policy(env)
    collect = collector(env, policy, 3)
    actors, _ = collect(rollout.start_batch(env, policy.agent, KEY, 2))
    saved = pickle.dumps(jax.device_get(actors))
    _, onwards = collect(actors)
    assert onwards.percept.observation[:, 0, 0].tolist() == [3, 4, 5]

    for collect_again in (collect, collector(make_env(Counter), policy, 3)):
        _, resumed = collect_again(pickle.loads(saved))
        assert resumed.percept.first[:, 0].tolist() == [True, False, False]
        assert resumed.percept.observation[:, 0, 0].tolist() == [0, 1, 2]
        assert resumed.episode_return[:, 0].tolist() == [1, 2, 3]
        drawn = resumed.percept.observation[..., 1]
        np.testing.assert_array_equal(resumed.timestep.observation[..., 1], drawn)
        assert not np.isin(drawn, onwards.percept.observation).any()


def test_single_episodes_of_any_length_and_their_environments_are_closed(random_policy):
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    env = make_env(functools.partial(Closing, ends=2), horizon=5)
    closed.clear()

    def play(key, _):
        steps, running = rollout.run_episode(env, random_policy(env), key)
        return steps.timestep.reward.sum(where=running), steps.action[1]

    # The outer axis leaves the reset unbatched, as when several agents meet the same episodes.
    both = jax.vmap(jax.vmap(play, (0, None)), (None, 0))
    returns, second_actions = jax.jit(both)(jax.random.split(KEY, 8), jnp.arange(2))
    np.testing.assert_array_equal(returns, 2 + second_actions)
    assert len(closed) == 8


def test_agents_under_vmap_meet_the_same_episodes():
    env = make_env(Counter(ends=1))

    def play(action):
        state, first = env.reset(KEY)
        return first, env.step(KEY, state, action)[1]

    first, second = jax.jit(jax.vmap(play))(jnp.arange(2))
    assert second.terminated.tolist() == [True, False]
    np.testing.assert_array_equal(second.observation[:, 1], first.observation[:, 1])


def test_time_limits(play, caplog, monkeypatch):
    monkeypatch.setattr("metaopt.envs.adapters.gymnasium.DEFAULT_HORIZON", 4)
    assert make_env(gymnasium.wrappers.TimeLimit(Counter(), 7)).spec.horizon == 7
    assert make_env("gymnasium:CartPole-v1", horizon=900).spec.horizon == 900
    steps = play(make_env(Counter), 8).timestep
    assert steps.truncated.tolist() == [False, False, False, True] * 2
    assert steps.observation[:, 0].tolist() == [1, 2, 3, 4] * 2
    assert caplog.text.count("no time limit") == 1


def test_a_diverged_step_resets_the_host_too(play):
    poisoned = gymnasium.wrappers.TransformReward(Counter(), lambda _: np.nan)
    transitions = play(make_env(poisoned), 3)
    assert transitions.diverged.all() and transitions.percept.first.all()
    assert len(np.unique(transitions.percept.observation[:, 1])) == 3


def test_an_invalid_action_never_reaches_the_environment():
    env = make_env("gymnasium:CartPole-v1")
    assert np.isnan(env.step(KEY, env.reset(KEY)[0], -1)[1].reward)


def test_the_environments_own_exception_comes_through(play):
    with pytest.raises(OSError, match="fell off the table"), original_errors():
        jax.block_until_ready(play(make_env(Counter, breaks=3), 5))


def test_a_state_cannot_be_stepped_twice():
    env = make_env(Counter)
    state, _ = env.step(KEY, env.reset(KEY)[0], 0)
    jax.block_until_ready(env.step(KEY, state, 0))
    with pytest.raises(UsageError, match="only once"), original_errors():
        jax.block_until_ready(env.step(KEY, state, 0))


def test_the_copying_callback_of_accelerators_gives_the_same_steps(play, monkeypatch):
    in_place = play(make_env(Counter(ends=2)), 6).timestep
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.tree.map(
        np.testing.assert_array_equal, play(make_env(Counter(ends=2)), 6).timestep, in_place
    )


def test_mistakes_are_refused():
    locked, shared, box = Counter(), Counter(), spaces.Box(0, 1)
    locked.lock = threading.Lock()
    for task, options, message in [
        ("gymnasium:CartPol-v1", {}, "Did you mean"),
        ("gymnasium:CartPole-v1", {"hide_velocities": True}, "takes `horizon` and `hide`"),
        ("gymnasium:CartPole-v1", {"hide": [4]}, "from 0 to 3"),
        ("gymnasium:CartPole-v1", {"hide": range(4)}, "leaves none"),
        ("gymnasium:FrozenLake-v1", {"hide": [0]}, "needs a vector"),
        (gymnasium.make_vec("CartPole-v1"), {}, "vector environment"),
        (Echo(spaces.Sequence(box), box, []), {}, "fixed size"),
        (Echo(box, spaces.Tuple([box]), []), {}, "Actions must be"),
        (locked, {}, "cannot be copied"),
        (Counter, {"colour": 1}, "colour"),
    ]:
        with pytest.raises(UsageError, match=message):
            make_env(task, **options)
    with pytest.raises(UsageError, match="new environment at each call"), original_errors():
        jax.block_until_ready(jax.vmap(make_env(lambda: shared).reset)(jax.random.split(KEY)))
