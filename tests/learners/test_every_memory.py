"""Every memory trains under every learner, and PPO keeps it once for each chunk."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import rollout
from metaopt.learners.experience import collect_features
from metaopt.networks.registry import MEMORIES

KEY = jax.random.key(0)
OWN = """
import flax.linen as nn
import jax
import jax.numpy as jnp

import metaopt


class Fading(metaopt.MemoryModule):
    decay: float = 0.9

    def setup(self):
        self.project = nn.Dense(self.width)

    def update(self, memory, x):
        return self.decay * memory + self.project(x)


class Leaking(Fading):
    def unroll(self, memory, x, first):
        return super().unroll(memory, x, None)
"""
EXPERIMENTS = ["mess3/fast", "bandit_gaussian_wide/fast", "tiger/fast", "pendulum/ais"]


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)


def cases():
    """The quick ones meet each memory once, and each learner several times."""
    for index, memory in enumerate([*MEMORIES, "flax.linen:GRUCell", "own.py:Fading"]):
        for turn, experiment in enumerate(EXPERIMENTS):
            marks = [] if index % len(EXPERIMENTS) == turn else [pytest.mark.slow]
            yield pytest.param(experiment, memory, marks=marks)


@pytest.mark.parametrize(("experiment", "memory"), list(cases()))
def test_an_update_of_a_stack_keeps_the_types_of_the_state(experiment, memory, own):
    settings = {"network.memory": memory, "network.layers": 2}
    learner = metaopt.make_learner(experiment, settings, preset="debug")
    before = jax.eval_shape(learner.init, KEY)
    assert jax.eval_shape(learner.step, KEY, before)[0] == before


def test_a_run_stores_the_settings_and_the_size_of_an_own_memory(own):
    settings = {"memory": "own.py:Fading", "decay": 0.5, "parameters": 900}
    run = metaopt.train("mess3/fast", "run", overrides={"network": settings}, preset="debug")
    stored = json.loads(Path("run/run.json").read_text())
    policy = metaopt.load("run")
    assert stored["experiment"]["network"]["decay"] == policy.agent.memory_module.decay == 0.5

    def count(width):  # An encoder of 3 symbols, the memory, a decoder and 3 logits.
        return 4 * width + 2 * (width + 1) * width + 3 * (width + 1)

    width = min(range(1, 64), key=lambda width: abs(count(width) - 900))
    assert stored["size"] == {"parameters": count(width), "memory_size": width, "width": width}
    assert policy.parameter_count == run.size.parameters == count(width)


def test_a_wrong_parallel_form_is_refused_before_there_is_a_run(own):
    with pytest.raises(metaopt.UsageError, match="leaks into the next"):
        settings = {"network.memory": "own.py:Leaking"}
        metaopt.train("tiger/fast", "run", overrides=settings, preset="debug")
    assert not Path("run/run.json").exists()


def test_the_kept_features_are_those_of_a_memory_for_each_step():
    """Episodes of 5 steps are truncated within chunks, and at the rollout's last step."""
    settings = {"env.horizon": 5, "network": {"memory": "gru", "width": 4}}
    learner = metaopt.make_learner("tiger/ppo_gru", settings)
    env, agent = learner.env, learner.agent

    @jax.jit
    def both():
        params, actors = agent.init(KEY), rollout.start_batch(env, agent, KEY, 2)
        actors = actors._replace(steps=jnp.int32([0, 3]))
        _, steps = rollout.collect(env, metaopt.Policy(agent, params), KEY, actors, 12)
        after = agent.observe(params, None, steps.memory, steps.next_percept)
        features = (agent.features(params, memory) for memory in (steps.memory, after))
        wanted = *features, steps.actor.memory[::4]
        return steps.timestep, wanted, collect_features(env, agent, params, KEY, actors, 12, 4)[2]

    timestep, wanted, found = both()
    assert timestep.truncated[-1].tolist() == [False, True]
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@dataclasses.dataclass(frozen=True)
class Waiting:
    horizon: int

    @property
    def spec(self):
        space = metaopt.Discrete(4)
        return metaopt.Spec(observation=space, action=space, horizon=self.horizon)

    def reset(self, key):
        return (), metaopt.TimeStep.make(jnp.int32(0))

    def step(self, key, state, action):
        return (), metaopt.TimeStep.make(action, action == 1)


def test_chunks_can_be_whole_episodes():
    settings = {"num_envs": 6, "unroll_length": 16, "minibatch_size": 50, "chunk_length": "episode"}
    learner = metaopt.make_learner("tiger/ppo_gru", {"learner": settings}, env=Waiting(10))
    config = learner.config
    assert (config.chunk_length, config.unroll_length, config.minibatch_size) == (10, 20, 40)
    assert learner.steps_per_update == 120
    before = jax.eval_shape(learner.init, KEY)
    assert jax.eval_shape(learner.step, KEY, before)[0] == before


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("chunk", [16, "episode"])
def test_ppo_with_a_transformer_on_long_episodes_needs_under_a_gigabyte(chunk):
    settings = {
        "network": {"memory": "transformer", "layers": 2, "width": 64},
        "learner": {"num_envs": 32, "unroll_length": 512, "chunk_length": chunk},
    }
    learner = metaopt.make_learner("tiger/ppo_gru", settings, env=Waiting(512))
    update = jax.jit(learner.step).lower(KEY, jax.eval_shape(learner.init, KEY)).compile()
    assert update.memory_analysis().temp_size_in_bytes < 1e9
