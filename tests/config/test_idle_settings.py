"""What the user sets is used, or they are told that it is not."""

import dataclasses
import typing
from pathlib import Path

import jax
import optax
import pytest

import metaopt
from metaopt.config import catalogue, idle_settings
from metaopt.config.catalogue import load_experiment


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


def test_a_users_setting_is_not_taken_for_a_built_in_one_of_the_same_name(project, caplog):
    Path("mine.py").write_text(
        "from my_learner import Greedy\n"
        "def make(env, steps, epochs=1, target_kl=0.1):\n"
        "    return Greedy(env, steps)\n"
    )
    metaopt.make_learner("own.toml", {"learner.kind": "mine.py:make", "learner.target_kl": 0.2})
    assert not caplog.text
    metaopt.make_learner("tiger/ppo_gru", {"learner.epochs": 1, "learner.target_kl": 0.2})
    assert "learner.target_kl has no effect" in caplog.text
