"""The learner that fits a linear model, against the true filter and the true optimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt.envs.linear.kalman import kalman_table
from metaopt.envs.linear.lqg import Lqg
from metaopt.envs.linear.system import LinearSystem, read_system, square_root
from metaopt.learners import linear_model

CART = read_system(control=True)


def test_in_the_true_model_it_has_the_optimal_gains():
    noises = CART.process_noise, CART.observation_noise, CART.initial_covariance
    model = linear_model.Dynamics(
        *map(jnp.float32, (CART.A, CART.B, CART.C, *map(square_root, noises)))
    )
    cost = linear_model.Cost(jnp.diag(jnp.array([1, 0.1, 0.1])), jnp.eye(3))
    gain = jax.jit(lambda: linear_model.feedback(model, cost, 0.95, 100))()
    np.testing.assert_allclose(gain, -Lqg(CART).plan.regulator.gain, rtol=1e-4)
    gains = linear_model.kalman_filter(model, 20).gains
    np.testing.assert_allclose(gains, kalman_table(CART, 20).gain, atol=1e-5)


def test_it_refuses_a_task_without_vectors():
    with pytest.raises(metaopt.UsageError, match="needs a vector"):
        metaopt.make_learner("lqg/fast", {"task": "tiger"})


def unstable_system():
    """In units that are far from 1."""
    rng = np.random.default_rng(0)
    moves = rng.normal(size=(5, 5))
    return LinearSystem(
        A=1.2 * moves / np.abs(np.linalg.eigvals(moves)).max(),
        B=100 * rng.normal(size=(5, 2)),
        C=1e-3 * rng.normal(size=(3, 5)),
        process_noise=10,
        observation_noise=1e-4,
        initial_covariance=100,
        Q=1e-3,
        R=1,
        discount=0.9,
    )


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("system", [CART, unstable_system()], ids=repr)
def test_a_tenth_of_the_fast_recipe_comes_within_three_percent(system, fit):
    env = Lqg(system)
    learner = metaopt.make_learner("lqg/fast", {"steps": 1e6}, env=env)
    state, _ = jax.jit(lambda: fit(learner, jax.random.key(0)))()
    policy = metaopt.Policy(learner.agent, learner.params(state))
    found = metaopt.score(policy, env, episodes=200, references=False, worst=0)
    assert found.mean_action_gap < 0.03 * env.plan.cost
