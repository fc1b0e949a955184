import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt.bayes.expected import expected_log_loss
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.stationary.predictors import MixturePredictor
from metaopt.envs.priors import Beta, Dirichlet, Gamma, Mixture


@pytest.mark.parametrize(
    ("prior", "entropy"),
    [
        (Beta(1e15, 1e15), np.log(2)),
        (Beta(1e20, 1), 0),
        (Dirichlet((1e300, 1e300, 2e300)), 1.5 * np.log(2)),
        (Gamma(shape=1e15, rate=2e15), 1 + np.log(2)),
    ],
)
def test_a_near_certain_prior_has_the_known_sources_entropy(prior, entropy):
    assert expected_log_loss(prior, 20) == pytest.approx(20 * entropy, abs=1e-9)


def test_a_long_horizon_adds_half_a_log():
    # Under a uniform prior, H = n/2 + ½ log n + ½ (1 − log 2π) + o(1) nats.
    expected = 1e5 / 2 + (np.log(1e5) + 1 - np.log(2 * np.pi)) / 2
    assert expected_log_loss(Beta(1, 1), 100_000) == pytest.approx(expected, abs=1e-3)


def test_a_mixture_of_near_certain_coins_weighs_them_by_their_likelihoods():
    agent = MixturePredictor(Mixture([Beta(8e8, 2e8), Beta(3e8, 7e8)]))
    found = agent.decide(None, jax.random.key(0), jnp.array([3.0, 2.0], jnp.float32)).probs
    biases = np.array([0.8, 0.3])
    weights = biases**3 * (1 - biases) ** 2
    assert found == pytest.approx(weights @ biases / weights.sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian_standard", {"mean": 1e4, "variance": 1e-4, "noise_variance": 1e-4}),
        ("gaussian_standard", {"mean": 5e4, "horizon": 1000}),
        ("bandit_gaussian_wide", {"mean": 1e7}),
        ("bandit_gaussian_wide", {"variance": (1, 1e-9)}),
        ("bandit_bernoulli_uniform", {"alpha": (1, 1e9), "beta": (1, 1e9)}),
    ],
)
def test_a_gap_that_rounding_would_swamp_is_refused(name, options):
    with pytest.raises(metaopt.UsageError, match="float32"):
        optimum_of(metaopt.make_env(name, **options)).references  # noqa: B018
