"""A user's own learner or auxiliary loss gets all that the built-in ones get."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import metaopt
from metaopt.cli.main import execute
from metaopt.config.catalogue import load_experiment
from metaopt.runs.run import Run

PLAIN_CLASS = """
from my_learner import Greedy
from metaopt.learners.ppo import Ppo

class Wrapped:
    def __init__(self, env, sizes=(1, 2), rate=0.5, limit=float("inf"), squash=abs, *, depth: int):
        inner = Greedy(env, 64, rate)
        for name in ("agent", "steps_per_update", "updates", "init", "step", "params"):
            setattr(self, name, getattr(inner, name))

class Partial:
    def __init__(self, env):
        pass

class MyPpo(Ppo):
    pass
"""

LOSS = """
import dataclasses
import jax.numpy as jnp

@dataclasses.dataclass(frozen=True)
class Small:
    learning_rate: float = 1e-3
    weight: float = 1.0
    joint: bool = True

    def init(self, key, agent, features):
        return {}

    def loss(self, agent, params, key, features, outcome, rewards):
        size = outcome.mean(jnp.square(features).sum(-1))
        return self.weight * size, {"feature_size": size}
"""


def test_an_own_learner_learns_resumes_exactly_and_is_reported(project, assert_same_run):
    def stop(row):
        if row["step"] == 128:
            raise RuntimeError("The logger is down.")

    unbroken = metaopt.train("own.toml", "unbroken")
    with pytest.raises(RuntimeError, match="logger is down"):
        metaopt.train("own.toml", "lr[0.01]", callback=stop)
    assert Run("lr[0.01]").steps == 128
    seen = []
    run = metaopt.train("own.toml", "lr[0.01]", callback=seen.append)
    assert_same_run(run.path, unbroken.path)
    assert seen == [row for row in run.metrics() if row["step"] > 128]
    last = seen[-1]
    assert last["episodes"] == 32 and last["learner/step"] == 1
    assert last["return"] == pytest.approx(2 * last["spread/rewards"])

    values = metaopt.load("lr[0.01]", seed=1).params
    assert values[1] > values[0] + 0.5
    report = json.loads(execute("report", ["--workdir=lr[0.01]", "--episodes=8", "--json"]))
    assert Path(report["report"]).exists() and len(report["seeds"]) == 2


def test_computed_parameters_and_a_swept_agent_are_each_seeds_own(project):
    settings = {"learner.kind": "my_learner.py:Centred", "sweep.learner.sharpness": [1, 5]}
    run = metaopt.train("own.toml", "run", overrides=settings)
    np.testing.assert_allclose(Run("run").params().sum(1), 0, atol=1e-6)
    assert [policy.agent.sharpness for policy in run.policies()] == [1, 5]
    assert set(run.to_frame()["learner.sharpness"]) == {1, 5}


def test_a_plain_class_takes_its_settings_from_its_signature(project, caplog):
    Path("plain.py").write_text(PLAIN_CLASS)
    settings = {"learner.kind": "plain.py:Wrapped", "learner.depth": 1e1, "learner.sizes": [3]}
    metaopt.train("own.toml", "run", overrides=settings)
    assert vars(Run("run").experiment.learner) == dict(sizes=(3,), rate=0.5, limit=np.inf, depth=10)
    assert "steps has no effect" in caplog.text
    assert metaopt.train("own.toml", "run", overrides=settings).total_steps == 64


def test_a_recipe_passes_on_only_the_settings_that_an_own_class_takes(project):
    Path("plain.py").write_text(PLAIN_CLASS)
    config = load_experiment("pendulum/ais", {"learner.kind": "my_learner.py:Greedy"})
    assert config.auxiliary is None and not vars(config.network) and config.learner.rate == 0.1
    subclass = load_experiment("pendulum/ais", {"learner.kind": "plain.py:MyPpo"})
    assert subclass.learner == load_experiment("pendulum/ais").learner and subclass.auxiliary


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learner.rat": 1}, r"Did you mean learner\.rate"),
        ({"learner.episodes": "many"}, "whole number"),
        ({"network.width": 4}, r"Unknown setting 'network\.width'"),
        ({"shards": 2}, "takes no `shards`"),
        ({"learner.kind": "my_learner.py:Gredy"}, "Did you mean Greedy"),
        ({"learner.kind": "my_constants.py:BEST"}, "a class or a function"),
        ({"learner.kind": "plain.py:Wrapped"}, r"learner\.depth has no default"),
        ({"learner.kind": "plain.py:Partial"}, "lacks agent, steps_per_update"),
    ],
    ids=str,
)
def test_mistakes_are_named(project, change, message):
    Path("plain.py").write_text(PLAIN_CLASS)
    with pytest.raises(metaopt.UsageError, match=message):
        metaopt.train("own.toml", "run", overrides=change)
    assert not Path("run").exists()


def test_an_own_auxiliary_loss_takes_the_place_of_the_recipes(project, tiny):
    Path("loss.py").write_text(LOSS)
    learner = metaopt.make_learner(
        "pendulum/ais", {"auxiliary.kind": "loss.py:Small", "auxiliary.weight": 2}
    )
    assert vars(learner.auxiliary) == {"learning_rate": 1.5e-3, "weight": 2.0, "joint": True}
    key = jax.random.key(0)
    assert "feature_size" in jax.eval_shape(lambda: learner.step(key, learner.init(key)))[1]


def test_an_optimiser_object_works_in_a_loop_but_cannot_be_stored(tmp_path):
    settings = {"learner.optimiser": optax.sgd(0.1)}
    learner = metaopt.make_learner("bernoulli_uniform/fast", settings)
    assert isinstance(learner.config.optimiser, optax.GradientTransformation)
    with pytest.raises(metaopt.UsageError, match=r"learner\.optimiser is a Python object"):
        metaopt.train("bernoulli_uniform/fast", tmp_path, overrides=settings)
