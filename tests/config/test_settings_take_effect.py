"""What the user sets is used, or they are told that it is not."""

import dataclasses
import json
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import jax
import optax
import pytest

import metaopt
from metaopt._utils import plugins
from metaopt.config import catalogue, idle_settings
from metaopt.config.catalogue import load_experiment


@pytest.mark.parametrize(
    ("name", "settings", "discount"),
    [
        ("bandit_bernoulli_uniform/varibad", {}, 0.8),
        ("bandit_bernoulli_uniform/varibad", {"task": "bandit_gaussian_wide"}, 0.95),
        ("bandit_bernoulli_uniform/varibad", {"env.horizon": 10}, 0.8),
        ("bandit_bernoulli_uniform/varibad", {"env.discount": 0.95}, 0.95),
        ("hopper/ppo", {"task": "pendulum"}, 0.99),
        ("bandit_bernoulli_uniform/ppo_gru", {"env.discount": 0}, 0.0),
        ("bandit_bernoulli_uniform/ppo_gru", {"env.discount": 1}, 1.0),
        ("bandit_bernoulli_uniform/ppo_gru", {"env.discount": 0, "learner.discount": 0.5}, 0.5),
        ("toy/ais", {"task": "finite_mdp", "env.path": "mdp.json"}, 0.6),
        ("hopper/ppo", {"task": "my_task.py:Lever"}, 1.0),
        ("hopper/ppo", {"task": "patient.py:make"}, 0.7),
    ],
    ids=str,
)
def test_a_learner_follows_the_discount_that_the_user_gave_the_task(
    project, name, settings, discount
):
    mdp = {"transitions": [[[1.0], [1.0]]], "rewards": [[0.0, 1.0]], "discount": 0.6}
    Path("mdp.json").write_text(json.dumps(mdp))
    Path("patient.py").write_text("from my_task import Lever\nmake = lambda: Lever(discount=0.7)")
    assert metaopt.make_learner(name, settings).config.discount == discount


def test_a_run_keeps_the_discount_that_it_began_with(project, tiny, unbroken, caplog):
    Path("swing.py").write_text(
        "import dataclasses, metaopt\n"
        "class Swing:\n"
        "    def __init__(self, horizon):\n"
        "        env = metaopt.make_env('pendulum', horizon=horizon)\n"
        "        self.reset, self.step = env.reset, env.step\n"
        "        self.spec = dataclasses.replace(env.spec, discount=0.5)\n"
    )
    task = f"{project}/swing.py:Swing"
    shutil.copytree(unbroken.path, "run")
    stored = unbroken.manifest["experiment"] | {"task": task}
    Path("run/run.json").write_text(json.dumps(unbroken.manifest | {"experiment": stored}))
    assert metaopt.train(tiny, "run", overrides={"task": task}).experiment.learner.discount == 0.95
    assert "A new one would take 0.5" in caplog.text


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("bernoulli_uniform/fast", "network.head_width", 3),
        ("bernoulli_uniform/fast", "network.initial_std", 0.5),
        ("bandit_bernoulli_uniform/ais", "auxiliary.transition_loss", "kl"),
    ],
)
def test_a_setting_with_no_effect_gets_a_warning(name, path, value, caplog):
    metaopt.make_learner(name, {"network.width": 5})
    assert not caplog.text
    metaopt.make_learner(name, {path: value})
    assert f"{path} has no effect" in caplog.text


def test_a_setting_that_another_overrules_gets_a_warning(caplog):
    settings = {"learner.discount": 0.5, "sweep.learner.discount": [0.9]}
    metaopt.make_learner("bandit_bernoulli_uniform/fast", settings)
    assert "learner.discount has no effect" in caplog.text
    metaopt.make_learner("bernoulli_uniform/fast", {"network.memory": "gru", "network.window": 3})
    assert "network.window has no effect" in caplog.text


FINISHED = {"learner.optimiser": optax.adam(1e-3)}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bernoulli_uniform/fast", {"network.window": 3}, "Set network.memory too"),
        ("pendulum/ais", {"auxiliary.bandwidth": 2}, "Set auxiliary.transition_loss too"),
        ("pendulum/ais", {"auxiliary.standardise_change": True}, "Set auxiliary.predict_change"),
        ("pendulum/ais", {"auxiliary.separate_clipping": True}, "Set auxiliary.joint too"),
        ("pendulum/ais", {"sweep.auxiliary.bandwidth": [2]}, "sweep.auxiliary.bandwidth would"),
        ("tiger/fast", {"network.sees_reward": True}, "hides its rewards"),
        ("pendulum/ais", FINISHED | {"sweep.learner.learning_rate": [0.1]}, "finished"),
        ("pendulum/ais", FINISHED | {"sweep.auxiliary.learning_rate": [0.1]}, "finished"),
        ("pendulum/ais", FINISHED | {"auxiliary.learning_rate": 0.0}, "finished"),
        ("pendulum/ppo", FINISHED | {"learner.schedule": "cosine"}, "finished"),
        ("pendulum/dreamer", FINISHED | {"learner.actor_learning_rate": 0.1}, "finished"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(name, settings, message):
    with pytest.raises(metaopt.UsageError, match=message):
        metaopt.make_learner(name, settings)


def test_two_answers_to_one_question_are_refused():
    with pytest.raises(metaopt.UsageError, match="seeds is given twice"):
        catalogue.with_seeds({"seeds": 7}, 3)
    with pytest.raises(metaopt.UsageError, match=r"env\.horizon cannot change"):
        metaopt.make_learner("ppo_fast", {"env.horizon": 5}, env=metaopt.make_env("pendulum"))
    assert metaopt.make_learner("pendulum/ais", FINISHED).config.optimiser != "adam"


COIN = """
import numpy as np
import metaopt
from my_task import Lever


class Coin:
    spec, reset = Lever().spec, Lever().reset

    def __init__(self, biases):
        self._biases, self.labels = np.array(biases), {"heads", "tails", "edge"}

    def step(self, key, state, action):
        return Lever(payoff=self._biases[1]).step(key, state, action)


if __name__ == "__main__":
    metaopt.train("own.toml", "run", env=Coin([0.1, 0.9]))
"""


@pytest.mark.slow
def test_a_folder_resumes_for_an_equal_object_and_refuses_any_other(project):
    Path("coin.py").write_text(COIN)
    subprocess.run([sys.executable, "coin.py"], check=True)
    coin = plugins.resolve(f"{project}/coin.py:Coin")([0.1, 0.9])
    assert metaopt.train("own.toml", "run", env=coin).finished
    assert metaopt.load("run").env is coin

    coin._biases[1] = 0.2
    with pytest.raises(metaopt.UsageError, match="object has other attributes"):
        metaopt.train("own.toml", "run", env=coin)
    assert metaopt.load("run").env is not coin


def test_an_experiment_is_named_after_the_task_that_runs(project):
    def name(**changes):
        return load_experiment("bernoulli_uniform/fast", changes).name

    assert name(task="bernoulli_skewed") == "bernoulli_skewed/fast"
    assert name(task="my_task.py:Lever") == "my_task.py:Lever/fast"
    assert name(task="bernoulli_skewed", name="mine") == "mine"


def another_value(config, name):
    value, hint = getattr(config, name), typing.get_type_hints(type(config))[name]
    if typing.get_origin(hint) is typing.Literal:
        return next(other for other in typing.get_args(hint) if other != value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return 2 * value or 1
    if isinstance(value, float):
        return value / 2 or 0.5
    return {"memory": "rnn", "optimiser": "sgd", "window": 3, "starts": 2}.get(name, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bernoulli_uniform/fast", "bandit_bernoulli_uniform/paper"])
def test_every_setting_changes_the_program_or_gets_a_warning(name):
    def program(config):
        learner = config.make_learner(env)
        update = jax.jit(lambda key: learner.step(key, learner.init(key)))
        return update.lower(jax.random.key(0)).as_text()

    base = load_experiment(name)
    env, silent = base.make_env(), []
    unchanged = program(base)
    for part in ("network", "learner", "auxiliary"):
        config = getattr(base, part)
        for field in dataclasses.fields(config) if config else ():
            path, value = f"{part}.{field.name}", another_value(config, field.name)
            try:
                changed = load_experiment(name, {path: value})
                warned = path in idle_settings.idle(changed, env.spec)
                if not warned and value != field.default and program(changed) == unchanged:
                    silent.append(path)
            except metaopt.UsageError:
                continue
    assert silent == []
