import dataclasses
import json
import os
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import metaopt
from metaopt._utils.files import to_json
from metaopt.config import task_settings
from metaopt.config.catalogue import experiment_names, load_experiment
from metaopt.config.experiment import Experiment
from metaopt.envs import rules
from metaopt.training.study import load_study

PINS = Path(__file__).with_name("pinned_experiments.jsonl")


def test_every_resolved_config_is_as_pinned():
    """After a deliberate change, rewrite the pins by running this with UPDATE_PINS=1."""
    lines = [to_json(load_experiment(name).to_settings()) for name in experiment_names()]
    if os.environ.get("UPDATE_PINS"):
        PINS.write_text("\n".join(lines) + "\n")
    assert list(map(json.loads, lines)) == list(map(json.loads, PINS.read_text().splitlines()))


def test_every_pinned_experiment_builds_and_survives_storage(env_of):
    for name in experiment_names():
        config = load_experiment(name)
        assert Experiment.from_settings(json.loads(to_json(config.to_settings()))) == config
        if config.task in ("hmm", "pomdp"):  # They wait for the user's file.
            continue
        learner = task_settings.for_new_run(config, env_of(config)).make_learner(env_of(config))
        assert isinstance(learner, metaopt.Learner) and isinstance(learner.agent, metaopt.Agent)
        assert 0.95 * config.steps < learner.updates * learner.steps_per_update <= config.steps


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (  # Mikulik et al., supplement B.2 and D.3.
            "gaussian_precise/paper",
            "steps=1e7 network.width=32 learner.batch_size=128 learner.learning_rate=1e-4 "
            "learner.max_gradient_norm=1",
        ),
        (
            "bandit_gaussian_wide/paper",
            "steps=1e8 network.width=256 learner.batch_size=16 learner.unroll_length=5 "
            "learner.learning_rate=2.5e-5 learner.entropy_cost=0.003 learner.value_cost=0.48",
        ),
        (  # Patil et al., Table 1.
            "humanoid/ais",
            "learner.discount=0.99 learner.epochs=12 learner.clip=0.2 learner.entropy_cost=0 "
            "learner.minibatch_size=512 learner.learning_rate=3.5e-4 network.width=256 "
            "network.head_layers=1 network.head_width=32 auxiliary.learning_rate=1.5e-3 "
            "auxiliary.reward_weight=0.3",
        ),
    ],
)
def test_the_papers_recipes_have_the_papers_numbers(name, wanted):
    found = load_experiment(name).flat
    for path, value in (pair.split("=") for pair in wanted.split()):
        assert found[path] == float(value), path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"steps": "many"}, "steps must be a whole number"),
        ({"steps": float("inf")}, "steps must be a whole number"),
        ({"steps": 1e18}, "steps asks for"),
        ({"seeds": 0}, "seeds must be"),
        ({"seed": -1}, "seed must be"),
        ({"stepz": 1}, "Did you mean steps"),
        ({"learning_rate": 1.0}, r"Did you mean learner\.learning_rate"),
        ({"steps.x": 1}, "not a section"),
        ({"network": 3}, "network is a section"),
        ({"auxiliary": False}, "auxiliary is a section"),
        ({"learner.learning_rat": 1}, r"Did you mean learner\.learning_rate"),
        ({"learner.learning_rate": float("nan")}, r"learner\.learning_rate must be a positive"),
        ({"learner.discount": 1.5}, r"learner\.discount must be"),
        ({"learner.schedule": "cosin"}, "Did you mean cosine"),
        ({"learner.kind": "supervized"}, "Did you mean supervised"),
        ({"network.memory": "lsmt"}, "Did you mean lstm"),
        ({"network.memory": "math:pi"}, "RNNCellBase"),
        ({"network.sees_action": 1}, "true or false"),
        ({"env.alpha": -1}, "alpha must be"),
        ({"env.horizn": 3}, "Did you mean horizon"),
        ({"task": "bernoulli_uniform"}, "use the supervised learner"),
        ({"auxiliary.kind": "ais"}, "takes no auxiliary"),
        ({"sweep.learner.batch_size": [1]}, "setting to sweep"),
        ({"sweep.learner.learning_rate": [1.0, 2.0]}, "divides seeds"),
        ({"sweep.learner.learning_rate": [-1.0]}, r"sweep\.learner\.learning_rate must be"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(change, message):
    with pytest.raises(metaopt.UsageError, match=message):
        assert metaopt.make_learner("bandit_bernoulli_uniform/fast", change).agent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_builds_on_its_base_however_it_was_saved(tmp_path, encoding):
    text = 'base = "hopper/ais"\r\nsteps = 2e5\r\n[learner]\r\nclip = 1\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    wanted = load_experiment("hopper/ais", {"name": "mine", "steps": 200_000, "learner.clip": 1.0})
    assert load_experiment(tmp_path / "mine.toml") == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [("steps = = 1", "line 1"), ("steps = 1", "no `task`"), ('base = "bad.toml"', "its own")],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(metaopt.UsageError, match=message):
        load_experiment(tmp_path / "bad.toml")


@pytest.mark.parametrize(
    "path", [r"C:\Users\me\a.POMDP", r"C:\temp\new", r"tasks\new.json", r"..\tiger", r"D:\a b"]
)
def test_a_windows_path_in_double_quotes_is_told_of_its_backslashes(tmp_path, path):
    file = tmp_path / "mine.toml"
    for load, text in [
        (load_experiment, f'base = "pomdp/fast"\nenv.path = "{path}"'),
        (load_study, f'[[runs]]\nexperiments = ["pomdp/fast"]\ngrid.env.path = ["{path}"]'),
    ]:
        file.write_text(text)
        with pytest.raises(metaopt.UsageError, match="backslashes"):
            load(file)
        file.write_text(text.replace('"', "'"))
        load(file)


def other_choices(config):
    """For each switch and each named choice, the values that `config` does not have."""
    for name, hint in typing.get_type_hints(type(config)).items():
        values = (False, True) if hint is bool else typing.get_args(hint)
        if hint is bool or typing.get_origin(hint) is typing.Literal:
            yield name, [value for value in values if value != getattr(config, name)]


SMALL = {
    "exponential_peaked/fast": {"steps": 80, "learner.batch_size": 2},
    "bandit_gaussian_wide/fast": {"steps": 80, "learner.batch_size": 2},
    "pendulum/ppo_gru": {
        "steps": 64,
        "learner": dict(num_envs=2, unroll_length=16, minibatch_size=16),
    },
}


@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SMALL)
def test_every_choice_of_every_option_runs_two_updates(fit, name, turn):
    config = load_experiment(name, SMALL[name] | {"network.width": 4, "network.head_width": 4})
    changes = {
        f"{part}.{option}": values[turn]
        for part in ("network", "learner")
        for option, values in other_choices(getattr(config, part))
        if turn < len(values)
    }
    changes.pop("network.per_action", None)  # It rules out other switches, and has its own tests.
    if not name.startswith("exponential"):
        changes.pop("network.log_observations", None)
    if name.startswith("bandit"):
        changes.pop("network.sees_reward", None)  # With the action gone, it is the only input.
    memory = [["rnn", "ssm"], ["window", "transformer"], ["lstm", "window"]][
        list(SMALL).index(name)
    ]
    learner = metaopt.make_learner(config, changes | {"network.memory": memory[turn]})
    state, _ = jax.jit(lambda: fit(learner, jax.random.key(0)))()
    assert state.update == 2
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.params))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("bandit_gaussian_wide/fast", marks=pytest.mark.slow),
        "pendulum/ppo",
        pytest.param("pendulum/ais", marks=pytest.mark.slow),
    ],
)
def test_every_memory_fits_every_learner(name):
    for memory in ("lstm", "gru", "rnn", "window", "transformer", "ssm", "flax.linen:GRUCell"):
        learner = metaopt.make_learner(name, {"network.memory": memory, "network.window": 5})
        before = jax.eval_shape(learner.init, jax.random.key(0))
        assert jax.eval_shape(learner.step, jax.random.key(0), before)[0] == before


def test_configs_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        load_experiment("pendulum/ppo").learner.clip = 1.0


def test_the_fast_control_agents_share_their_ppo_settings():
    """So that what sets them apart, in both studies, is the memory and what trains it."""
    by_task = {}
    for member in (*load_study("control_fast").members, *load_study("control_ablations").members):
        config = member.experiment
        network = config.network
        shared = dataclasses.replace(config.learner, chunk_length=1), config.steps
        shared += network.head_width, network.activation, network.initial_std
        assert network.sees_change == config.env.get("hide_velocities", False), member.folder
        assert by_task.setdefault(config.task, shared) == shared, member.folder
    assert len(by_task) == 7


def test_an_experiment_is_named_after_the_task_that_runs(project):
    def name(**changes):
        return load_experiment("bernoulli_uniform/fast", changes).name

    assert name(task="bernoulli_skewed") == "bernoulli_skewed/fast"
    assert name(task="my_task.py:Lever") == "my_task.py:Lever/fast"
    assert name(task="bernoulli_skewed", name="mine") == "mine"


def test_an_option_that_is_a_table_reaches_the_task_as_a_dict(project):
    Path("weighted.py").write_text(
        "from my_task import Lever\n"
        "def make(weights=None, **others):\n"
        "    return Lever(payoff=weights['win'] - weights['fee'] if weights else 1.0)\n"
    )
    changes = {"task": "weighted.py:make", "env.weights": {"win": 5.0, "fee": 2.0}}
    config = load_experiment("own.toml", changes)
    assert config.make_env().payoff == 3
    assert config.make_env(**{"weights.fee": 1.0}).payoff == 4
    with rules.of_format(2):  # Such a run trained without the table.
        assert config.make_env().payoff == 1
