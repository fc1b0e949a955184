import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Percept, UsageError, make_learner, rollout
from metaopt.agents.inputs import Moments
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.simple_agents import Uniform
from metaopt.evaluation.scores import evaluate
from metaopt.learners.exploration import Exploration, explore, rarity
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


@pytest.mark.slow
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


def test_each_environment_explores_at_its_own_rate_and_more_at_a_rare_observation():
    """The cue shows once in 21 steps, in one of two entries, so its rarity is 10.5."""
    network = {"width": 4, "activation": "tanh", "initialiser": "truncated_normal"}
    learner = make_learner("passive_t_maze/fast", {"env.length": 20, "network": network})
    env, agent, epsilon = learner.env, learner.agent, jnp.float32([0.8, 0.1, 0.02, 0])
    seen = Moments(jnp.zeros(2), jnp.float32([1, 1 / 21]), jnp.float32(1))

    @jax.jit
    def least_probabilities():
        exploration = Exploration(agent.init(KEY), epsilon, jnp.full(4, 1e-9, jnp.float32), seen)
        actors = rollout.start_batch(env, agent, KEY, 4)
        return explore(env, agent, exploration, KEY, actors, 2)[1].decision.probs.min(-1)

    wanted = [[0.8, 0.3, 0.21, 0], epsilon]
    np.testing.assert_allclose(4 * least_probabilities(), wanted, atol=1e-5)


def test_a_symbol_is_as_rare_as_the_inverse_of_its_share():
    symbols = jnp.repeat(jnp.eye(4), np.array([1, 333, 333, 333]), axis=0)
    found = rarity(Moments.empty(4).updated(symbols), symbols[:2])
    np.testing.assert_allclose(found, [1000 / 4, 1000 / (4 * 333)], rtol=0.01)


def test_epsilon_falls_from_1_to_each_environments_rung():
    settings = dict(num_envs=3, epsilon=0.5, least_exploration=0.01, exploration_fraction=0.5)
    learner = make_learner("tiger/fast", {"steps": 100 * 3 * 32, "learner": settings})
    state = jax.eval_shape(learner.init, KEY)
    state = state._replace(actors=state.actors._replace(steps=np.zeros(3)))
    for update, wanted in {0: 1, 25: [0.75, 0.525, 0.5025], 60: [0.5, 0.05, 0.005]}.items():
        found = learner.exploration(state._replace(update=jnp.int32(update)))
        np.testing.assert_allclose(found.epsilon, wanted, rtol=1e-5)
        np.testing.assert_allclose(found.temperature / found.temperature[0], [1, 0.1, 0.01], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("joint", [True, False])
def test_the_q_values_train_the_memory_only_if_the_auxiliary_loss_is_joint(joint):
    auxiliary = {"kind": "ais", "joint": joint, "learning_rate": 0.0, "width": 4}
    learner = make_learner("tiger/fast", {"auxiliary": auxiliary}, preset="debug")
    before = jax.jit(learner.init)(KEY)
    after, metrics = jax.jit(learner.step)(KEY, before)
    same = jax.tree.map(np.array_equal, before.params, after.params)
    moved = {name for name, part in same.items() if not jax.tree.all(part)}
    assert moved == {"actor", "critic"} | ({"trunk"} if joint else set())
    assert metrics["reward_error"] > 0


@pytest.mark.slow
@pytest.mark.cpu
def test_no_cache_of_a_transformer_is_kept_for_each_step():
    """Those of this update would take 2.8 GB."""
    settings = {"env.level": "hard", "network": {"memory": "transformer", "layers": 1}}
    learner = make_learner("repeat_first/fast", settings)
    update = jax.jit(learner.step).lower(KEY, jax.eval_shape(learner.init, KEY)).compile()
    assert update.memory_analysis().temp_size_in_bytes < 3e8


def test_it_traces_on_a_gymnasium_task():
    pytest.importorskip("gymnasium")
    learner = make_learner("tiger/fast", env=metaopt.make_env("gymnasium:CartPole-v1"))
    assert "return" in jax.eval_shape(lambda key: learner.step(key, learner.init(key)), KEY)[1]


def test_continuous_actions_are_refused():
    with pytest.raises(UsageError, match="needs discrete actions"):
        make_learner("tiger/fast", env=metaopt.make_env("pendulum"))


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("task", ["tiger", "voicemail", "cheese_maze", "t_maze", "reversal_bandit"])
def test_fast_comes_within_one_percent_of_the_optimum(tmp_path, task):
    run = metaopt.train(f"{task}/fast", tmp_path, overrides={"seed": 100})
    share = evaluate(run, references=False).seeds[0].value / optimum_of(run.env).bounds().lower
    print(f"The gap on {task} is {share:.3%} of the optimal value.")
    assert share <= 0.01
