import jax
import numpy as np
import pytest
from scipy.spatial import distance

from metaopt import make_env
from metaopt.analysis import behaviour, convergence
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.policies import reference_players
from metaopt.bayes.stationary.bandit_players import Random
from metaopt.types import Policy


def test_scaling_recovers_a_plane():
    points = np.random.default_rng(0).normal(size=(9, 2))
    found, kept = convergence.scale_to_plane(distance.cdist(points, points))
    np.testing.assert_allclose(distance.pdist(found), distance.pdist(points), atol=1e-9)
    assert kept == pytest.approx(1) and not found[0].any()
    assert convergence.scale_to_plane(1 - np.eye(5))[1] == pytest.approx(0.5)
    assert not convergence.scale_to_plane(np.zeros((2, 2)))[0].any()


def test_predictors_are_a_jensen_shannon_distance_apart():
    env = make_env("bernoulli_uniform")
    tasks = ("bernoulli_uniform", "bernoulli_skewed")
    constant = [reference_players(make_env(task))["prior"] for task in tasks]
    found = convergence.distances(env, [*constant, constant[0]], jax.random.key(0))
    apart = np.sqrt(20) * distance.jensenshannon([1 / 2, 1 / 2], [1 / 6, 5 / 6])
    expected = [[0, apart, 0], [apart, 0, apart], [0, apart, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_players_are_their_cumulative_regrets_apart():
    env, key = make_env("bandit_bernoulli_uniform"), jax.random.key(0)
    gittins, random = behaviour.reference_agent(env).policy, Policy(Random(env.arms))
    regret = behaviour.shortfalls(env, gittins, [random], key, 500).cumsum()
    found = convergence.distances(env, [gittins, random], key)
    assert found[0, 1] == pytest.approx(np.sqrt(np.mean(regret**2)))


def test_the_exponential_task_is_finite_out_to_30_steps():
    longer, reference = convergence.extended(make_env("exponential_broad"))
    other = optimum_of(make_env("exponential_peaked")).policy
    (terms,) = behaviour.shortfalls(longer, reference, [other], jax.random.key(0), 500)
    assert terms.shape == (30,) and np.isfinite(terms).all() and (terms > 0).all()


def test_a_finite_horizon_optimum_is_not_extended():
    env = make_env("bandit_bernoulli_uniform", discount=1.0, horizon=4)
    assert convergence.extended(env)[0] == env
