"""A run learns the task that it was given, whatever its recipe was tuned on."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Box, Discrete, Spec, TimeStep
from metaopt.config import catalogue, endings, task_settings
from metaopt.training.study import load_study

BANDIT = "bandit_bernoulli_uniform"
SPEC = Spec(observation=Box((1,)), action=Discrete(2), horizon=20)


@dataclasses.dataclass(frozen=True)
class Toy:
    """`rule(key, t, action)` gives the observation, the reward and whether it terminates."""

    rule: object
    spec: Spec = SPEC

    def reset(self, key):
        return jnp.int32(0), TimeStep.make(jnp.zeros(1))

    def step(self, key, t, action):
        shown, reward, ends = self.rule(key, t, action)
        shown = jnp.full(1, shown, jnp.float32)
        return t + 1, TimeStep.make(shown, reward, ends, t + 1 >= self.spec.horizon)


def may_quit(key, t, action):
    return 0.0, jnp.where(action == 1, 2.0, 1.0), action == 1


def fixed_length(key, t, action):
    return 0.0, action, t == 19


def share_of_action_1(fit, name, env, settings):
    learner = metaopt.make_learner(name, {"network.width": 4} | settings, env=env)
    state, _ = jax.jit(lambda: fit(learner, jax.random.key(0)))()
    policy, key = metaopt.Policy(learner.agent, learner.params(state)), jax.random.key(1)
    memory = policy.observe(key, policy.initial_memory(), metaopt.Percept.opening(env.spec))
    return policy.decide(key, memory).prob(1)


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        (SPEC, 0.99),
        (dataclasses.replace(SPEC, horizon=5), 0.99),
        (dataclasses.replace(SPEC, discount=SPEC.discount), 0.99),
        (dataclasses.replace(SPEC, discount=1.0), 1.0),
        (dataclasses.replace(SPEC, discount=1), 1.0),
        (dataclasses.replace(SPEC, discount=0.0), 0.0),
    ],
)
def test_a_stated_discount_is_trained_at_even_if_it_is_1(spec, wanted):
    env = Toy(fixed_length, spec)
    assert SPEC.discount == 1
    assert metaopt.make_learner("ppo_discrete", env=env).discount == wanted
    assert metaopt.make_learner("ppo_discrete", {"learner.discount": 0.5}, env=env).discount == 0.5


def test_what_decides_an_episodes_end_is_read_from_the_task():
    @dataclasses.dataclass(frozen=True)
    class Fuse(Toy):
        """An action takes three steps to reach the episode's end."""

        def reset(self, key):
            return (jnp.int32(0),) * 3, TimeStep.make(jnp.zeros(1))

        def step(self, key, past, action):
            return (*past[1:], action), TimeStep.make(jnp.zeros(1), terminated=past[0] == 1)

    by_chance = Toy(lambda key, t, action: (0.0, action, jax.random.bernoulli(key, 1e-9)))
    for env, wanted in [
        (Toy(may_quit), (True, True)),
        (Fuse(None), (True, True)),
        (by_chance, (False, True)),
        (Toy(fixed_length), (False, False)),
        (metaopt.make_env(BANDIT), (False, False)),
    ]:
        assert (endings.by_choice(env), endings.by_choice_or_chance(env)) == wanted


def test_rewards_are_centred_only_where_that_leaves_the_optimum_alone():
    name = f"{BANDIT}/fast"
    assert metaopt.make_learner(name, env=Toy(fixed_length)).config.centre_rewards
    with pytest.raises(metaopt.UsageError, match="centre_rewards would change this task"):
        metaopt.make_learner(name, {"learner.centre_rewards": True}, env=Toy(may_quit))
    assert not metaopt.make_learner(name, env=Toy(may_quit)).config.centre_rewards


@pytest.mark.slow
def test_a_recipe_that_centres_rewards_does_not_learn_to_quit(fit):
    """Quitting at once earns 2, and staying 20."""
    settings = {"steps": 3e5, "learner.batch_size": 16, "learner.learning_rate": 0.02}
    assert share_of_action_1(fit, f"{BANDIT}/fast", Toy(may_quit), settings) < 0.05


def test_a_rare_large_reward_is_not_clipped():
    """One step in 1,024 pays, so that reward is 32 standard deviations."""

    def rule(key, t, action):
        return 0.0, t == 500, False

    env = Toy(rule, dataclasses.replace(SPEC, horizon=1024, discount=0.0))
    settings = {"learner.num_envs": 1, "learner.unroll_length": 1024, "network.memory": "none"}
    learner = metaopt.make_learner("ppo_discrete", settings, env=env)

    @jax.jit
    def scaled(key):
        state = learner.init(key)
        return learner._scale_rewards(state.scale, learner.step_with_rollout(key, state)[2])[0]

    np.testing.assert_allclose(scaled(jax.random.key(0)).max(), 1024 / 1023**0.5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("impala_discrete", {}),
        pytest.param("ppo_discrete", {}, marks=pytest.mark.slow),
        pytest.param("tiger/fast", {"learner.num_envs": 4}, marks=pytest.mark.slow),
        pytest.param("delayed_reward/ais_pg", {"steps": 4e5}, marks=pytest.mark.slow),
    ],
    ids=["impala", "ppo", "q_lambda", "policy_gradient"],
)
def test_breaking_the_simulation_does_not_pay(fit, name, settings):
    """Action 0 costs 1, action 2 costs 2, and action 1 diverges."""

    def rule(key, t, action):
        return jnp.where(action == 1, jnp.nan, 0.0), -1.0 - action / 2, False

    env = Toy(rule, dataclasses.replace(SPEC, action=Discrete(3)))
    settings = {"steps": 4e4, "learner.learning_rate": 0.01, "network.memory": "none"} | settings
    assert share_of_action_1(fit, name, env, settings) < 0.1


@pytest.mark.parametrize(
    ("name", "changes", "wanted"),
    [
        ("hopper/planet", {}, True),
        ("half_cheetah/planet", {}, False),
        ("half_cheetah/dreamer_small", {"task": "hopper"}, True),
        ("hopper/planet", {"network.continuation": False}, False),
    ],
    ids=str,
)
def test_a_world_model_counts_terminations_where_the_task_has_them(name, changes, wanted):
    assert metaopt.make_learner(name, changes).network.continuation is wanted


@pytest.mark.parametrize("name", ["pendulum/planet", "pendulum/dreamer"])
def test_a_run_that_ends_within_its_prefill_is_refused(name, tmp_path):
    # A prefill of 1,900 takes five updates of 400 steps.
    with pytest.raises(metaopt.UsageError, match="at least 2,000"):
        metaopt.train(name, tmp_path / "run", overrides={"steps": 1950, "learner.prefill": 1900})
    assert not (tmp_path / "run").exists()
    assert metaopt.make_learner(name, {"steps": 2000}).updates == 5


def test_a_replay_buffer_has_room_for_episodes_of_one_step():
    env = Toy(
        lambda key, t, action: (0.0, 0.0, action[0] > -2),
        dataclasses.replace(SPEC, action=Box((1,), -1.0, 1.0)),
    )
    learner = metaopt.make_learner("pendulum/planet", {"steps": 2000}, env=env)
    replay = jax.eval_shape(learner.init, jax.random.key(0)).replay
    assert replay.records.terminated.shape == (1, 4000)  # An opening and an end for each step.


def test_reinforce_sees_whole_episodes():
    learner = metaopt.make_learner("delayed_reward/ais_pg", {"env.delay": 9})
    assert learner.config.unroll_length == 10


def test_ais_fast_sees_the_change_however_velocities_came_to_be_hidden():
    def sees_change(source, changes=None, env=None):
        return metaopt.make_learner(source, changes, env=env).network.sees_change

    name, hidden = "pendulum/ais_fast", {"env.hide_velocities": True}
    assert sees_change(name, hidden)
    assert sees_change(catalogue.load_experiment(name), hidden)
    assert sees_change("ais_fast", env=metaopt.make_env("pendulum", hide_velocities=True))
    assert not sees_change(name)
    assert not sees_change(catalogue.load_experiment(name, hidden), {"env.hide_velocities": False})
    assert not sees_change(name, hidden | {"network.sees_change": False})
    assert not sees_change("pendulum/ais", hidden)


def test_the_recorded_studies_train_with_the_settings_that_their_records_hold(env_of):
    for name in catalogue.study_names():
        study = load_study(name)
        for member in () if study.header.accelerator else study.members:
            config = member.experiment
            assert task_settings.for_new_run(config, env_of(config)) == config, member.folder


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


@pytest.mark.slow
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
    ("name", "settings", "path", "wanted"),
    [
        ("markov_chain/fast", {"env.order": 3}, "lags", 3),
        ("markov_chain/fast", {"env.order": 3, "network.lags": 1}, "lags", 1),
        ("regression/fast", {"env.dimension": 2}, "width", 32),
        ("regression/fast", {"env.dimension": 8}, "width", 48),
        ("regression/fast", {"env.dimension": 40}, "width", 48),
    ],
)
def test_a_transformer_grows_with_the_order_and_the_inputs(name, settings, path, wanted):
    assert getattr(metaopt.make_learner(name, settings).network, path) == wanted
