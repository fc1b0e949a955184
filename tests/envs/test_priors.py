import jax
import numpy as np
import pytest
from scipy import stats

from metaopt._utils.checks import UsageError
from metaopt.envs import likelihoods
from metaopt.envs.density import Density
from metaopt.envs.priors import Beta, Dirichlet, Gamma, Mixture, Normal, Sampled

COIN = likelihoods.Bernoulli()


def two_normals(x):
    return 0.25 * stats.norm.cdf(x, -2, 1) + 0.75 * stats.norm.cdf(x, 3, 0.5)


@pytest.mark.parametrize(
    ("prior", "cdf"),
    [
        (Beta(2, 1), stats.beta(2, 1).cdf),
        (Beta(1, 5), stats.beta(1, 5).cdf),
        (Beta(0.5, 0.5), stats.beta(0.5, 0.5).cdf),
        (Beta(0.3, 2.5), stats.beta(0.3, 2.5).cdf),
        (Gamma(shape=5, rate=0.5), stats.gamma(5, scale=2).cdf),
        (Gamma(shape=0.5, rate=1), stats.gamma(0.5).cdf),
        (Dirichlet((1, 2, 0.1)), stats.beta(0.1, 3).cdf),
        (
            Mixture([Normal(mean=-2, variance=1), Normal(mean=3, variance=0.25)], [1, 3]),
            two_normals,
        ),
        (Density(COIN, stats.beta(0.5, 3).logpdf, 0, 1), stats.beta(0.5, 3).cdf),
        (Density(likelihoods.Exponential(), lambda rate: 0.0, 1, 9), stats.uniform(1, 8).cdf),
    ],
)
def test_draws_follow_the_prior(prior, cdf):
    draws = jax.jit(jax.vmap(prior.sample))(jax.random.split(jax.random.key(0), 20_000))
    assert draws.dtype == np.float32
    assert stats.kstest(np.reshape(draws, (20_000, -1))[:, -1], cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mixture([Beta(1, 1), Gamma(shape=1, rate=1)]), "share one likelihood"),
        (lambda: Mixture([Beta(1, 1)], [1, 2]), "2 weights for 1"),
        (lambda: Mixture([Beta(1, 1)], [-1]), "weights must be"),
        (lambda: Mixture([]), "components must be"),
        (lambda: Sampled(COIN, lambda key: np.zeros(3)), r"shape \(\)"),
        (lambda: Sampled("coin", jax.random.uniform), "likelihood"),
        (lambda: Density(COIN, lambda x: x * np.nan, 0, 1), "never NaN"),
        (lambda: Density(COIN, lambda x: 0.0, 0, 2), "high must be"),
        (lambda: Density(likelihoods.Exponential(), lambda x: 0.0, 0, 2), "low must be"),
        (lambda: Density(COIN, stats.norm(0.4, 1e-3).logpdf, 0, 1), "own detail"),
        (
            lambda: Density(likelihoods.Gaussian(), lambda x: 0.0, -99, 99).quadrature(20),
            "after 20",
        ),
    ],
)
def test_bad_priors_are_refused(build, message):
    with pytest.raises(UsageError, match=message):
        build()
