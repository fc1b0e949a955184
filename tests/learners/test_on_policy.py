import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import metaopt
from metaopt import rollout
from metaopt.agents.inputs import Moments
from metaopt.capabilities import Capabilities
from metaopt.config.catalogue import load_experiment
from metaopt.learners.auxiliary import Outcome
from metaopt.losses import mean_score
from metaopt.training.monitor import GapMeter
from metaopt.types import Percept, Policy

KEY = jax.random.key(0)
# Episodes of 5 steps in chunks of 4, so that chunks start mid-episode and hold resets.
SMALL = {
    "steps": 64,
    "env.horizon": 5,
    "network": {"width": 8, "head_width": 4, "initialiser": "truncated_normal"},
    "learner": {"num_envs": 4, "unroll_length": 8, "chunk_length": 4, "minibatch_size": 32},
}


def small(experiment, settings):
    return metaopt.make_learner(
        load_experiment(experiment, SMALL | {"learner.epochs": 1}), settings
    )


def movement(learner, fit):
    """How far two updates move each part of the parameters, and their metrics."""
    before, (after, metrics) = jax.jit(lambda: (learner.init(KEY), fit(learner, KEY)))()
    distances = jax.tree.map(lambda a, b: np.abs(a - b).max(), before.params, after.params)
    return {part: jax.tree.leaves(tree) for part, tree in distances.items()}, metrics


@pytest.mark.parametrize("memory", ["gru", pytest.param("transformer", marks=pytest.mark.slow)])
def test_the_first_ratio_is_one_and_the_ppo_loss_moves_the_memory(fit, memory):
    moved, metrics = movement(small("pendulum/ppo_gru", {"network.memory": memory}), fit)
    assert np.abs(metrics["approx_kl"]).max() < 1e-6
    assert max(moved["trunk"]) > 1e-4
    assert min(moved["trunk"]) > 0


@pytest.mark.parametrize(
    "auxiliary",
    [
        {"transition_loss": "mean"},
        pytest.param({"transition_loss": "energy"}, marks=pytest.mark.slow),
        pytest.param({"transition_loss": "gaussian"}, marks=pytest.mark.slow),
        pytest.param({"transition_loss": "laplace", "joint": True}, marks=pytest.mark.slow),
        pytest.param({"transition_loss": "kl"}, marks=pytest.mark.slow),
        pytest.param({"transition_loss": "kl", "components": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_transition_loss_lowers_the_held_out_errors(fit, auxiliary):
    settings = {"steps": 6000, "learner.learning_rate": 1e-9, "env.hide_velocities": True}
    learner = small("pendulum/ais", settings | {"auxiliary": auxiliary | {"learning_rate": 0.01}})
    _, metrics = jax.jit(lambda: fit(learner, KEY))()
    for error in ("reward_error", "transition_error"):
        assert metrics[error][-20:].mean() < 0.7 * metrics[error][1:4].mean()


@pytest.mark.parametrize("size", [0.3, 3.0])
def test_a_standardised_change_weighs_the_same_at_any_size(size):
    """A predictor of zero has the change as its error, so its loss is known."""
    settings = dict.fromkeys(("predict_change", "standardise_change", "per_dimension"), True)
    learner = small("pendulum/ais", {"auxiliary": settings | {"reward_weight": 0.0}})
    params = jax.jit(learner.init)(KEY).params
    params["auxiliary"] = jax.tree.map(np.zeros_like, params["auxiliary"])
    change = size * np.float32([1, 2, 0.5]) * np.float32([[[1]], [[-1]]])
    before = Percept(0 * change, np.zeros((2, 1, 1)), np.zeros((2, 1)), np.zeros((2, 1), bool))
    valid = np.ones((2, 1), bool)
    outcome = Outcome(before, before.reward, before._replace(observation=change), valid)
    loss, errors = learner.auxiliary.loss(
        learner.agent, params, KEY, np.zeros((2, 1, 8)), outcome, Moments.empty()
    )
    lengths = np.abs(change[0, 0])
    zero = np.zeros(3)
    assert loss == pytest.approx(mean_score(zero, lengths / (lengths + 0.01)) / 3, rel=1e-4)
    assert errors["transition_error"] == pytest.approx(np.linalg.norm(lengths), rel=1e-4)


@pytest.mark.slow
def test_memory_and_policy_have_their_own_step_sizes(fit):
    moved, _ = movement(small("pendulum/ais", {"steps": 32}), fit)
    # Adam's first step is its step size.
    for part, rate in dict(trunk=1.5e-3, auxiliary=1.5e-3, actor=3.5e-4, critic=3.5e-4).items():
        assert max(moved[part]) == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "reaches"),
    [
        pytest.param({}, False, marks=pytest.mark.slow),
        ({"network": {"critic_memory": True, "heads_see_input": True}}, False),
        pytest.param({"auxiliary.joint": True}, True, marks=pytest.mark.slow),
        pytest.param(
            {"auxiliary": {"joint": True, "separate_clipping": True}}, True, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_ppos_loss_reaches_the_memory_only_when_joint(settings, reaches):
    """With plain gradient descent, the memory's step shows every gradient that got to it."""

    plain = {"learner.optimiser": "sgd", "learner.max_gradient_norm": 1e9}
    learner = small("pendulum/ais", settings | plain)

    def after(value_cost):
        config = dataclasses.replace(learner.config, value_cost=value_cost)
        return dataclasses.replace(learner, config=config).step(KEY, learner.init(KEY))[0].params

    params = jax.jit(jax.vmap(after))(np.float32([0, 100]))
    differs = {
        part: max(np.ptp(x, axis=0).max() for x in jax.tree.leaves(tree)) > 1e-7
        for part, tree in params.items()
    }
    assert differs["critic"] and differs.get("critic_trunk", True) and not differs["auxiliary"]
    assert differs["trunk"] == reaches


@pytest.mark.slow
def test_predictors_can_measure_a_frozen_memory_on_episodes_that_are_cut_short():
    settings = {"auxiliary.trains_memory": False, "env.horizon": 50, "learner.episode_limit": 2}
    learner = small("lqg/ais", settings)

    @jax.jit
    def update():
        after, metrics = learner.step(KEY, before := learner.init(KEY))
        return before.params, after.params, metrics, learner.agent.encode_action(np.float32([4]))

    before, after, metrics, encoded = update()
    for part, moves in {"trunk": False, "auxiliary": True, "actor": True}.items():
        assert any(jax.tree.leaves(jax.tree.map(_differs, before[part], after[part]))) == moves
    assert metrics["episodes"].total == 32 // 2
    assert encoded == pytest.approx(4 / (0.1 * 16))  # The cart's actions run from −16 to 16.


def _differs(a, b):
    return not np.array_equal(a, b)


@pytest.mark.slow
def test_epochs_stop_once_the_policy_has_moved_by_the_target(fit):
    learner = small("pendulum/ppo", {"steps": 32, "learner": {"epochs": 5, "target_kl": 1.0}})

    def run(target_kl):
        config = dataclasses.replace(learner.config, target_kl=target_kl, epochs=5)
        return fit(dataclasses.replace(learner, config=config), KEY)

    state, metrics = jax.jit(jax.vmap(run))(np.float32([1e-12, 1e3]))
    # The first epoch has one minibatch, on which the policy has not moved yet.
    assert metrics["epochs"][0, 0] <= 2 and metrics["epochs"][1, 0] == 5
    unlimited = jax.jit(lambda: run(None))()[0].params
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a[1], b, atol=1e-5), state.params, unlimited
    )


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.slow
def test_noise_can_be_in_units_of_the_range_and_clipped_actions_are_counted(fit, scaled):
    network = {"initialiser": "orthogonal", "scale_actions": scaled}
    settings = {"learner.num_envs": 512, "learner.minibatch_size": 4096, "network": network}
    _, metrics = jax.jit(lambda: fit(small("pendulum/ppo", settings), KEY))()
    outside = 2 * stats.norm.sf(1 if scaled else 2)  # Pendulum's torque runs from −2 to 2.
    assert metrics["actions_clipped"][0] == pytest.approx(outside, abs=0.025)
    assert metrics["policy_gradient_norm"][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ais_pg", "ais_actor_critic"])
def test_the_multi_timescale_learners_solve_a_delayed_reward(fit, optimised, recipe):
    learner = metaopt.make_learner(f"delayed_reward/{recipe}")
    state, _ = jax.jit(lambda: fit(learner, KEY))()
    policy = Policy(learner.agent, state.params)
    steps, _ = jax.vmap(lambda key: rollout.run_episode(learner.env, policy, key))(
        jax.random.split(jax.random.key(1), 500)
    )
    assert steps.episode_return[:, -1].mean() > 0.95  # Random play earns 0.5.


def test_the_policy_gradient_logs_the_returns_of_episodes_that_its_rollout_cuts_off():
    settings = {"unroll_length": 5, "log_partial_returns": True}
    learner = metaopt.make_learner("pendulum/ais_pg", {"learner": settings})
    _, metrics, steps = jax.jit(lambda: learner.step_with_rollout(KEY, learner.init(KEY)))()
    total, count = metrics["return"]
    assert count == learner.config.num_envs
    assert total == pytest.approx(float(steps.timestep.reward.sum()), rel=1e-5)


def test_a_task_that_is_cut_off_keeps_its_slow_reset():
    assert Capabilities(metaopt.make_learner("hopper/ais_pg").training_env).slow_reset


def test_step_sizes_decay_and_their_timescales_separate():
    learner = metaopt.make_learner("delayed_reward/ais_actor_critic")
    early, late = learner.rates(0), learner.rates(10**8)
    assert all(late[name] < early[name] / 100 for name in early)
    for fast, slow in (("auxiliary", "critic"), ("critic", "policy")):
        assert late[slow] / late[fast] < 0.5 * early[slow] / early[fast] < 0.5


@pytest.mark.slow
def test_ais_learns_a_bandit_with_discrete_actions(fit):
    learner = metaopt.make_learner("bandit_bernoulli_uniform/ais", {"steps": 1.5e5})
    state, _ = jax.jit(lambda: fit(learner, KEY))()
    meter = GapMeter.create(learner.env, jax.random.key(99), 1000)
    assert meter.measure(Policy(learner.agent, state.params)) < 0.5  # Random play loses 1.45.


@pytest.mark.slow
def test_preprocessing_can_be_switched_off(fit):
    off = {"network.normalise_observations": False, "learner.scale_rewards": False}
    state, _ = jax.jit(lambda: fit(small("pendulum/ais", off), KEY))()
    assert "normaliser" not in state.params
    assert state.scale.returns.count == 0
