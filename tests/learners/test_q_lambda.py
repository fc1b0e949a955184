import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Percept, UsageError, make_learner, rollout
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.simple_agents import Uniform
from metaopt.evaluation.scores import evaluate
from metaopt.learners.q_lambda import watkins_returns
from metaopt.learners.short_episodes import Shortened, full_episodes_only

KEY = jax.random.key(0)


def test_returns_follow_greedy_actions_and_stop_at_the_others():
    rewards, values = jnp.array([1.0, 2, 4, 8]), jnp.array([10.0, 20, 40, 80])
    discounts, continues = jnp.array([0.5, 0.5, 0.5, 0]), jnp.array([True, False, True, False])
    np.testing.assert_allclose(
        watkins_returns(rewards, discounts, values, continues, 0), [6, 12, 24, 8]
    )
    np.testing.assert_allclose(
        watkins_returns(rewards, discounts, values, continues, 1), [7, 12, 8, 8]
    )


def test_it_learns_the_q_values_from_random_actions_and_tiny_rewards(fit, optimised):
    """One state, in which action 1 pays. Every third step is truncated, which must not matter."""
    scale = 1e-6
    tables = dict(transitions=np.ones((1, 2, 1)), observations=[[1]], rewards=[[0, scale]])
    env = metaopt.make_env("pomdp", **tables, discount=0.5, horizon=3)
    small = {"network.width": 8, "learner.num_envs": 8, "learner.unroll_length": 4}
    learner = make_learner("pomdp/fast", small | {"steps": 2e4, "learner.epsilon": 1.0}, env=env)

    @jax.jit
    def trained(key):
        state, _ = fit(learner, key)
        agent, params = learner.agent, learner.params(state)
        memory = agent.observe(params, key, agent.initial_memory(), Percept.opening(env.spec, 1))
        q_values = state.offset + agent.action_values(params, agent.features(params, memory))
        return q_values * jnp.sqrt(state.rewards.variance), agent.decide(params, key, memory).probs

    q_values, probs = trained(KEY)
    np.testing.assert_allclose(q_values / scale, [1, 2], atol=0.05)
    assert probs.tolist() == [0, 1]


def test_short_episodes_follow_the_discount_and_stay_out_of_the_logged_return():
    env = metaopt.make_env("tiger", discount=0.75, horizon=40)
    short, policy = Shortened(env, 0.5, 0.75), metaopt.Policy(Uniform(3))
    play = jax.jit(jax.vmap(lambda key: rollout.run_episode(short, policy, key)))
    steps, running = play(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(running.mean(0), 0.5 + 0.5 * 0.75 ** np.arange(40), atol=0.03)
    counted = np.asarray(full_episodes_only(steps).timestep.last & running)
    assert counted.sum() == counted[:, -1].sum() == running[:, -1].sum()


def test_it_traces_on_a_gymnasium_task():
    pytest.importorskip("gymnasium")
    learner = make_learner("tiger/fast", env=metaopt.make_env("gymnasium:CartPole-v1"))
    assert "return" in jax.eval_shape(lambda key: learner.step(key, learner.init(key)), KEY)[1]


def test_continuous_actions_are_refused():
    with pytest.raises(UsageError, match="needs discrete actions"):
        make_learner("tiger/fast", env=metaopt.make_env("pendulum"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tiger", "voicemail", "cheese_maze", "t_maze", "reversal_bandit"])
def test_fast_comes_within_one_percent_of_the_optimum(tmp_path, task):
    run = metaopt.train(f"{task}/fast", tmp_path, seeds=3)
    gaps = [seed.value for seed in evaluate(run).seeds]
    assert np.median(gaps) <= 0.01 * optimum_of(run.make_env()).bounds().lower
