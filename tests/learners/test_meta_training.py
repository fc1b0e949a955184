import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metaopt
from metaopt import rollout
from metaopt.training.monitor import GapMeter
from metaopt.types import Box, Discrete, Policy, Spec, TimeStep

KEY = jax.random.key(0)


def gaps(learner, params):
    meter = GapMeter.create(learner.env, jax.random.key(99), 1000)
    return meter.measure(Policy(learner.agent, params))


@pytest.mark.slow
def test_supervised_training_closes_most_of_the_gap_under_a_callers_vmap(fit, optimised):
    learner = metaopt.make_learner("bernoulli_uniform/fast", {"steps": 5e5, "network.width": 8})
    states, _ = jax.jit(jax.vmap(lambda key: fit(learner, key)))(jax.random.split(KEY))
    found = [gaps(learner, jax.tree.map(lambda x, i=i: x[i], states.params)) for i in range(2)]
    assert max(found) < 0.3  # Never updating on observations loses 2.7.
    assert found[0] != found[1]


def test_the_supervised_loss_is_the_log_loss_of_the_stepping_agent():
    learner = metaopt.make_learner("exponential_broad/fast", {"network.width": 4})
    params = jax.jit(learner.agent.init)(KEY)
    steps, _ = rollout.run_episode(learner.env, Policy(learner.agent, params), KEY)
    observations = steps.timestep.observation
    wanted = -steps.decision.log_prob(observations).mean()
    assert jax.jit(learner.loss)(params, observations[:, None]) == pytest.approx(
        float(wanted), rel=1e-5
    )


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.slow
def test_impala_learns_and_is_off_policy_only_when_its_actors_lag(fit, optimised, lag):
    # Unrolls of 7 cut the episodes of 20 anywhere, so the carried memory must be right.
    settings = {"steps": 4e5, "network.width": 12, "learner.unroll_length": 7}
    learner = metaopt.make_learner(
        "bandit_bernoulli_uniform/fast", settings | {"learner.actor_lag": lag}
    )
    state, metrics = jax.jit(lambda: fit(learner, KEY))()
    assert gaps(learner, state.params) < 0.5  # Random play loses 1.45.
    assert (metrics["off_policy"].max() > 1e-3) == (lag > 0)


@dataclasses.dataclass(frozen=True)
class Annuity:
    """Pays 1 a step and ends after each. It is worth 1, or 1/(1 − γ) if that is a time limit."""

    truncates: bool

    @property
    def spec(self):
        return Spec(observation=Box((1,)), action=Discrete(2), horizon=1, truncates=self.truncates)

    def reset(self, key):
        return jnp.zeros(()), TimeStep.make(jnp.ones(1))

    def step(self, key, state, action):
        return state, TimeStep.make(jnp.ones(1), 1.0, not self.truncates, self.truncates)


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        (
            "bandit_bernoulli_uniform/fast",
            {"batch_size": 2, "unroll_length": 4, "centre_rewards": False},
        ),
        (
            "pendulum/ppo",
            {"num_envs": 2, "unroll_length": 4, "minibatch_size": 8, "scale_rewards": False},
        ),
    ],
)
def test_critics_bootstrap_at_a_time_limit_and_not_at_a_termination(
    fit, experiment, settings, truncates
):
    network = {"memory": "none", "sees_action": False, "sees_reward": False, "head_width": 4}
    learner = metaopt.make_learner(
        experiment,
        {
            "steps": 3000,
            "network": network | {"initialiser": "truncated_normal"},
            "learner": settings | {"discount": 0.5, "learning_rate": 0.02},
        },
        env=Annuity(truncates),
    )
    state, _ = jax.jit(lambda: fit(learner, KEY))()
    percept = metaopt.Percept.opening(learner.env.spec, jnp.ones(1))
    value = learner.agent.value_after(state.params, learner.agent.initial_memory(), percept)
    np.testing.assert_allclose(value, 2 if truncates else 1, atol=0.05)


@pytest.mark.slow
def test_cooling_divides_the_logits_by_the_temperature(fit):
    still = {"steps": 400, "learner.batch_size": 2, "learner.learning_rate": 1e-12}
    settings = still | {"learner.final_temperature": 0.25, "network.head_layers": 1}
    learner = metaopt.make_learner("bandit_bernoulli_uniform/fast", settings)
    states = jax.jit(lambda: (learner.init(KEY), fit(learner, KEY)[0]))()
    before, after = (np.diff(learner.agent.decision(s.params, jnp.ones(32)).logits) for s in states)
    np.testing.assert_allclose(after, 4 * before, rtol=1e-4)


@pytest.mark.parametrize("task", ["bernoulli_uniform", "bandit_bernoulli_uniform"])
def test_the_trained_agent_is_a_running_average_at_the_final_temperature(task):
    settings = {"steps": 200, "learner.batch_size": 2, "learner.averaging": 0.5}
    learner = metaopt.make_learner(f"{task}/fast", settings | {"network.width": 2})
    step, state, seen = jax.jit(learner.step), jax.jit(learner.init)(KEY), []

    def logit_bias(params):
        return np.asarray(params["actor"]["params"]["Mlp_0"]["Dense_0"]["bias"])

    for update in (1, 2, 3):
        state, _ = step(jax.random.key(update), state)
        final = getattr(learner.config, "final_temperature", 1.0)
        seen.append(logit_bias(state.params) * (1 + (final - 1) * update / 5) / final)
    # With a share of ½, each update counts in proportion to its number.
    wanted = np.average(seen, axis=0, weights=[1, 2, 3])
    np.testing.assert_allclose(logit_bias(learner.params(state)), wanted, rtol=1e-4)


def test_the_program_does_not_grow_with_the_unroll_length():
    def size(length):
        learner = metaopt.make_learner(
            "bandit_gaussian_wide/paper", {"learner.unroll_length": length}
        )
        return str(jax.make_jaxpr(learner.step)(KEY, jax.eval_shape(learner.init, KEY))).count(
            " = "
        )

    assert size(20) == size(200)  # Both have enough rows for the dense layers' tuned product.


def test_returns_run_on_across_unrolls_while_gradients_stop_between_them():
    def make(unroll_length):
        settings = {"batch_size": 3, "unroll_length": unroll_length, "return_length": 11}
        return metaopt.make_learner(
            "bandit_gaussian_wide/paper", {"network.width": 4, "learner": settings}
        )

    cut, whole = make(4), make(12)
    assert cut.steps_per_update == whole.steps_per_update == 3 * 12

    def loss_and_gradient(learner, params, memories, transitions):
        return jax.value_and_grad(lambda x: learner.loss(x, memories, transitions, 0.1)[0])(params)

    @jax.jit
    def both():
        state = cut.init(KEY)
        policy = Policy(cut.agent, state.params)
        _, transitions = rollout.collect(cut.env, policy, KEY, state.actors, 12)
        starts = [jax.tree.map(lambda x, n=n: x[::n], transitions.actor.memory) for n in (4, 12)]
        return [
            loss_and_gradient(learner, state.params, memories, transitions)
            for learner, memories in zip((cut, whole), starts, strict=True)
        ]

    (loss, gradient), (wanted, uncut) = both()
    np.testing.assert_allclose(loss, wanted, rtol=1e-5)
    for head in ("actor", "critic"):
        chex.assert_trees_all_close(gradient[head], uncut[head], rtol=1e-3, atol=1e-6)
    assert optax.tree.norm(optax.tree.sub(gradient["trunk"], uncut["trunk"])) > 1e-3
