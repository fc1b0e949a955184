import jax
import numpy as np
import pytest
from scipy import stats

from metaopt._utils.checks import UsageError
from metaopt.envs.registry import make_env
from metaopt.envs.tasks import PREDICTION
from metaopt.types import Discrete


def test_there_are_ten_hashable_tasks():
    tasks = {make_env(name) for name in PREDICTION}
    assert len(tasks) == 10
    assert {(task.spec.horizon, task.spec.truncates) for task in tasks} == {(20, False)}


@pytest.mark.parametrize(
    ("name", "statistic", "known"),
    [
        # Sums depend on the draws sharing one parameter, as single observations do not.
        ("bernoulli_skewed", lambda x: x.sum(1), stats.betabinom(4, 1, 5)),
        ("categorical_jeffreys", lambda x: (x == 2).sum(1), stats.betabinom(4, 0.5, 1)),
        ("exponential_broad", lambda x: x.sum(1), stats.betaprime(4, 1, scale=0.5)),
        ("gaussian_precise", lambda x: x.sum(1), stats.norm(4, (16 + 4 / 5) ** 0.5)),
    ],
)
def test_stepping_and_whole_episodes_follow_the_marginal(name, statistic, known):
    env = make_env(name, horizon=4)

    def episode(key):
        keys = jax.random.split(key, 6)
        state, first = env.reset(keys[0])
        steps = jax.lax.scan(lambda state, key: env.step(key, state, 0), state, keys[2:])[1]
        return first, steps, env.sample_observations(keys[1])

    first, steps, whole = jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), 20_000))
    assert not first.observation.any()
    assert not steps.reward.any()
    assert (np.asarray(steps.terminated) == [False, False, False, True]).all()
    cuts = known.ppf([0.1, 0.4, 0.7, 0.9])
    for observations in (steps.observation, whole):
        assert observations.dtype == env.spec.observation.zeros().dtype
        below = (statistic(np.asarray(observations))[:, None] <= cuts).mean(0)
        np.testing.assert_allclose(below, known.cdf(cuts), atol=0.012)


def test_categories_follow_the_options():
    assert make_env("categorical_uniform", categories=7).spec.action == Discrete(7)
    assert make_env("categorical_skewed", concentration=(1, 2)).spec.action == Discrete(2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bernoulli_uniform", {"alpha": -1}, "alpha must be a positive"),
        ("bernoulli_uniform", {"horizon": 0}, "horizon"),
        ("bernoulli_uniform", {"alpah": 1}, "Did you mean alpha"),
        ("categorical_skewed", {"categories": 5}, "3 entries for 5 categories"),
        ("categorical_uniform", {"concentration": "high"}, "concentration"),
        ("exponential_broad", {"shape": 0.01}, "overflow"),
        ("gaussian_standard", {"variance": 0}, "variance"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UsageError, match=message):
        make_env(name, **options)
