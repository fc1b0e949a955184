import dataclasses

import jax
import numpy as np
import pytest
from scipy import special, stats

from metaopt import UsageError, make_env
from metaopt.analysis import behaviour, episodes
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.stationary.bandit_players import Random
from metaopt.types import Policy


def key():
    return jax.random.key(0)


@pytest.mark.parametrize("task", ["exponential_broad", "bandit_bernoulli_uniform"])
def test_the_optimal_agent_does_not_differ_from_itself(task):
    env = make_env(task)
    reference = behaviour.reference_agent(env).policy
    assert behaviour.dissimilarity(env, reference, reference, key()) == pytest.approx(0, abs=1e-7)


def test_prediction_terms_match_enumeration():
    env = make_env("bernoulli_uniform")
    other = optimum_of(make_env("bernoulli_skewed")).policy
    (terms,) = behaviour.shortfalls(env, optimum_of(env).policy, [other], key(), 20_000)
    exact = []
    for seen in range(20):  # Under Beta(1, 1), every count of ones is equally likely.
        ones = np.arange(seen + 1)
        p, q = (1 + ones) / (2 + seen), (1 + ones) / (6 + seen)
        exact.append(np.mean(special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)))
    np.testing.assert_allclose(terms, exact, rtol=0.03)


def test_bandit_dissimilarity_is_the_difference_of_returns():
    env = make_env("bandit_bernoulli_uniform")
    name, gittins = behaviour.reference_agent(env)
    random = Policy(Random(env.arms))
    found = behaviour.dissimilarity(env, gittins, random, key(), episodes=20_000)
    # The two players' returns, by exact recursion in float64.
    assert name == "gittins" and found == pytest.approx(7.863115 - 6.415141, abs=0.04)

    shown = behaviour.examples(env, gittins, random, key())
    assert (shown.agent == 0.5).all() and set(np.unique(shown.reference)) == {0, 0.5, 1}
    np.testing.assert_array_equal(
        shown.history.outcomes[:, :-1], shown.history.percepts.reward[:, 1:]
    )


def test_examples_show_the_prediction_made_before_each_observation():
    env = make_env("gaussian_standard")
    shown = behaviour.examples(env, optimum_of(env).policy, optimum_of(env).policy, key())
    seen = shown.history.outcomes
    count = np.arange(20)
    mean = (seen.cumsum(1) - seen) / (1 + count)
    upper = stats.norm.ppf(0.75, mean, np.sqrt(1 + 1 / (1 + count)))
    np.testing.assert_allclose(shown.reference[..., 2], upper, atol=1e-4)


def test_a_bandit_without_a_gittins_index_is_compared_with_its_optimum():
    env = dataclasses.replace(make_env("bandit_bernoulli_uniform"), discount=1.0, horizon=4)
    assert behaviour.reference_agent(env).name == "optimal"


def test_control_tasks_are_refused():
    env = make_env("pendulum")
    assert behaviour.reference_agent(env) is None
    with pytest.raises(UsageError, match="discrete actions"):
        behaviour.dissimilarity(env, None, None, key())


@pytest.mark.parametrize(("count", "horizon"), [(1, 20), (251, 20), (600, 100)])
def test_a_mean_takes_each_episode_once(count, horizon):
    def measure(keys):
        return jax.random.key_data(keys)[:, 0]

    expected = np.asarray(measure(episodes.episode_keys(key(), count)), float).mean()
    found = episodes.mean_over_episodes(measure, key(), count, horizon)
    assert found == pytest.approx(expected, rel=1e-12)
