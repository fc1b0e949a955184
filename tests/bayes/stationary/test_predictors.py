import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from metaopt import rollout
from metaopt.bayes.stationary.predictors import optimal_predictor
from metaopt.envs import likelihoods
from metaopt.envs.density import Density
from metaopt.envs.priors import Beta, Dirichlet, Gamma, Mixture, Normal
from metaopt.families import NAMED
from metaopt.rollout import prediction_percepts

UNIT = (np.arange(20_000) + 0.5) / 20_000
# Observations, a fine grid of parameters, and the likelihood.
COIN = [1, 1, 0, 1, 1, 1, 0], UNIT, stats.bernoulli.pmf
WAITS = [0.3, 2.5, 0.01, 1.2], 40 * UNIT, lambda x, rate: rate * np.exp(-rate * x)
NOISY = [1.5, -0.2, 2.4, 0.9], 20 * UNIT - 10, lambda x, mean: stats.norm.pdf(x, mean, 0.5)


def normal(mean, variance):
    return Normal(mean=mean, variance=variance, noise_variance=0.25)


def blend(first, second):
    return lambda x: first.pdf(x) + 3 * second.pdf(x)


def predict(prior, observations):
    log_loss = NAMED[prior.likelihood.forecast].log_loss

    @jax.jit
    def run(x):
        policy, key = optimal_predictor(prior, len(x)), jax.random.key(0)
        memories, decisions = rollout.replay(policy, key, prediction_percepts(x))
        mangled = jnp.stack([-7.3 * memories[-1], 0 * memories[-1], *memories])
        valid = jax.vmap(policy.agent.nearest_valid)(mangled)
        implanted = jax.vmap(lambda memory: -log_loss(policy.decide(key, memory), x[0]))(valid)
        return memories, -log_loss(decisions, x), valid, implanted

    memories, log_probs, valid, implanted = run(jnp.array(observations))
    assert memories.dtype == np.float32
    assert np.isfinite(implanted).all()
    np.testing.assert_array_equal(valid[2:], memories)
    return memories, log_probs


@pytest.mark.parametrize(
    ("prior", "density", "setting"),
    [
        (Beta(1, 5), stats.beta(1, 5).pdf, COIN),
        (Gamma(shape=5, rate=2), stats.gamma(5, scale=0.5).pdf, WAITS),
        (normal(1, 2), stats.norm(1, 2**0.5).pdf, NOISY),
        (
            Mixture([Beta(9, 2), Beta(2, 5)], [1, 3]),
            blend(stats.beta(9, 2), stats.beta(2, 5)),
            COIN,
        ),
        (
            Mixture([Gamma(shape=2, rate=4), Gamma(shape=6, rate=1)], [1, 3]),
            blend(stats.gamma(2, scale=0.25), stats.gamma(6)),
            WAITS,
        ),
        (
            Mixture([normal(2, 0.25), normal(-1, 1)], [1, 3]),
            blend(stats.norm(2, 0.5), stats.norm(-1, 1)),
            NOISY,
        ),
        (Density(likelihoods.Bernoulli(), np.sin, 0, 1), lambda x: np.exp(np.sin(x)), COIN),
        (
            Density(likelihoods.Exponential(), stats.lognorm(0.7).logpdf, 1e-3, 40),
            stats.lognorm(0.7).pdf,
            WAITS,
        ),
        (
            Density(likelihoods.Gaussian(noise_variance=0.25), stats.cauchy.logpdf, -10, 10),
            stats.cauchy.pdf,
            NOISY,
        ),
    ],
)
def test_predictions_follow_from_bayes_rule_on_a_fine_grid(prior, density, setting):
    observations, grid, likelihood = setting
    joint = np.cumprod([density(grid), *(likelihood(x, grid) for x in observations)], axis=0)
    memories, log_probs = predict(prior, observations)
    assert memories.shape == (len(observations), 2)
    np.testing.assert_allclose(log_probs, np.diff(np.log(joint.sum(1))), atol=3e-5)


def test_categorical_predictions_follow_the_urn():
    observations, first, second = [2, 0, 2, 2, 1], (1, 1, 0.1), (3, 0.5, 2)

    def urn(concentration):
        chances = [
            (concentration[x] + observations[:t].count(x)) / (sum(concentration) + t)
            for t, x in enumerate(observations)
        ]
        return np.cumprod(chances)

    memories, log_probs = predict(Dirichlet(first), observations)
    np.testing.assert_allclose(memories[-1], [2, 1, 3.1])
    np.testing.assert_allclose(np.exp(log_probs.cumsum()), urn(first), rtol=1e-5)
    _, log_probs = predict(Mixture([Dirichlet(first), Dirichlet(second)]), observations)
    np.testing.assert_allclose(np.exp(log_probs.cumsum()), (urn(first) + urn(second)) / 2, 1e-5)
