import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import rollout
from metaopt.baselines.replay import Replay, records_per_env
from metaopt.types import Box, Policy, Spec, TimeStep

KEY = jax.random.key(0)
TINY = {
    "network": {"deterministic": 4, "stochastic": 2, "layers": 1, "width": 4},
    "learner": {"batch_size": 2, "batch_length": 2, "gradient_steps": 1},
}


@dataclasses.dataclass(frozen=True)
class Counter:
    """Shows (length, time, last action) and pays the time. Length 9 is cut at 8; 4 diverges."""

    spec: Spec = Spec(observation=Box((3,)), action=Box((1,), 1.0, 5.0), horizon=8)  # noqa: RUF009

    def reset(self, key):
        state = jnp.array([jax.random.randint(key, (), 1, 10), 0, 0], jnp.float32)
        return state, TimeStep.make(state)

    def step(self, key, state, action):
        length, time = state[0], state[1] + 1
        state = jnp.array([length, time, action[0]])
        shown = jnp.where((length == 4) & (time == 4), jnp.nan, state)
        return state, TimeStep.make(shown, time, time == length, time == 8)


@dataclasses.dataclass(frozen=True)
class Constant:
    def initial_memory(self):
        return ()

    def observe(self, params, key, memory, percept):
        return memory

    def decide(self, params, key, memory):
        return distrax.MultivariateNormalDiag(jnp.full(1, 3.0), jnp.ones(1))


def filled(capacity, rollouts, length):
    """A buffer of two environments, and what a slow loop says that each should hold."""
    env, expected = Counter(), ([], [])

    @jax.jit
    def add(key, actors, replay):
        actors, steps = rollout.collect(env, Policy(Constant()), key, actors, length)
        return actors, replay.with_rollout(steps), steps

    actors = jax.jit(lambda: rollout.start_batch(env, Constant(), KEY, 2))()
    replay = Replay.empty(env.spec, 2, capacity)
    for key in jax.random.split(KEY, rollouts):
        actors, replay, steps = add(key, actors, replay)
        steps = jax.device_get(steps._replace(decision=None))
        for at in np.ndindex(length, 2):
            if steps.percept.first[at]:
                expected[at[1]].append(tuple(steps.percept.observation[at]))
            if not steps.diverged[at]:
                expected[at[1]].append(tuple(steps.timestep.observation[at]))
    return replay, [ring[-capacity:] for ring in expected]


@pytest.fixture(scope="module", params=[(100, 3, 7), (23, 9, 7), (12, 2, 30)], ids=str)
def buffer(request):
    """Partly full, wrapped around, and smaller than one rollout."""
    return filled(*request.param)


def test_sequences_are_the_stored_runs_and_all_of_them(buffer):
    replay, rings = buffer
    drawn = jax.jit(lambda: replay.sequences(KEY, 2000, 5))().percept.observation
    runs = {tuple(ring[i : i + 5]) for ring in rings for i in range(len(ring) - 4)}
    assert {tuple(map(tuple, run)) for run in np.swapaxes(np.asarray(drawn), 0, 1)} == runs


def test_episodes_run_from_their_opening_to_their_last_stored_step(buffer):
    replay, rings = buffer
    records, within = jax.device_get(jax.jit(lambda: replay.episodes(KEY, 500, 9))())
    expected = set()
    for ring in rings:
        openings = [i for i, (_, time, _) in enumerate(ring) if time == 0]
        expected |= {tuple(ring[a:b]) for a, b in zip(openings, [*openings[1:], None], strict=True)}
    drawn = (records.percept.observation[within[:, i], i] for i in range(500))
    assert {tuple(map(tuple, episode)) for episode in drawn} == expected


@pytest.mark.slow
def test_a_record_sums_one_repeat_across_updates_and_stops_at_the_episodes_end(fit, optimised):
    changes = {"steps": 400, "learner.unroll_length": 10, "learner.num_envs": 2}
    changes |= {"learner.prefill": 300, "learner.action_repeat": 3, "network.continuation": True}
    changes |= {"learner.starts": 2, "learner.horizon": 2, "learner.episodes_end_early": False}
    learner = metaopt.make_learner("pendulum/dreamer", TINY | changes, env=Counter())
    state, metrics = jax.jit(lambda: fit(learner, KEY))()
    assert learner.updates * learner.steps_per_update == 400
    assert metrics["kl"].weight.tolist() == [0] * 14 + [1] * 6
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.params))

    length = state.replay.capacity
    records = jax.device_get(jax.jit(lambda: state.replay.sequences(KEY, 8, length))())
    (size, time, applied), percept = (
        np.moveaxis(records.percept.observation, -1, 0),
        records.percept,
    )
    np.testing.assert_array_equal(percept.first, time == 0)
    np.testing.assert_array_equal(records.terminated, time == size)
    np.testing.assert_array_equal(percept.action[..., 0], applied)
    assert 1 <= applied[time > 0].min() < 1.5 and 4.5 < applied.max() <= 5
    before, after, end = time[:-1], time[1:], np.minimum(size[:-1], 8)
    last = (before == end) | ((end == 4) & (before == 3))
    np.testing.assert_array_equal(after, np.where(last, 0, np.minimum(before + 3, end)))
    paid = (after * (after + 1) - before * (before + 1)) / 2
    np.testing.assert_array_equal(percept.reward[1:], np.where(last, 0, paid))


@pytest.mark.parametrize("repeat", [1, 2, 3, 8, 11])
def test_no_more_is_allocated_than_a_run_fills(repeat):
    made = 0
    for step in range(50):
        time = step % 8 + 1
        made += (time == 1) + (time % repeat == 0 or time == 8)
        assert records_per_env(Counter().spec, 60, 2, step + 1, repeat) == min(made, 30)


@pytest.mark.parametrize("recipe", ["planet", "dreamer", "varibad"])
def test_where_episodes_end_early_there_is_room_for_an_opening_at_every_step(recipe):
    learner = metaopt.make_learner(f"pendulum/{recipe}", {"steps": 5e4}, env=Counter())
    records = jax.eval_shape(learner.init, KEY).replay.records.terminated.size
    assert records == 2 * learner.updates * learner.steps_per_update


@pytest.mark.parametrize(
    ("recipe", "changes", "bytes_per_record"),
    [
        ("planet", TINY | {"learner.rounds": 1}, 1),  # Less than the smallest column.
        # Drawing episodes counts the openings, but takes less than the observations' column.
        pytest.param("varibad", {"learner.capacity": 1e7}, 12, marks=pytest.mark.slow),
    ],
)
def test_an_update_writes_the_buffer_in_place(recipe, changes, bytes_per_record):
    learner = metaopt.make_learner(f"pendulum/{recipe}", changes | {"steps": 1e8})
    state = jax.eval_shape(learner.init, KEY)
    records = state.replay.records.terminated.size
    assert records == learner.config.capacity

    def updates(state):
        return jax.lax.scan(lambda s, key: learner.step(key, s), state, jax.random.split(KEY, 3))

    memory = jax.jit(updates, donate_argnums=0).lower(state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < bytes_per_record * records


@pytest.mark.parametrize("recipe", ["planet", "dreamer", "varibad"])
def test_a_buffer_too_large_for_memory_is_refused_with_its_size(tmp_path, recipe):
    changes = {"steps": 1e10, "learner.capacity": 1e9, "seeds": 1000}
    with pytest.raises(metaopt.UsageError, match=r"replay\.records.*observation, at 12,000.0 GB"):
        metaopt.train(f"pendulum/{recipe}", tmp_path / "run", overrides=changes)
    assert not (tmp_path / "run").exists()
