import jax
import numpy as np
import pytest

from metaopt.baselines.dreamer import imagined_returns


def mixture_of_n_step_returns(rewards, discounts, values, decay):
    """Eq. 6 of Hafner et al. 2020, for the first state."""
    total, weight, estimates = 0.0, 1.0, []
    for reward, discount, value in zip(rewards, discounts, values, strict=True):
        total, weight = total + weight * reward, weight * discount
        estimates.append(total + weight * value)
    shorter = sum((1 - decay) * decay**n * estimate for n, estimate in enumerate(estimates[:-1]))
    return shorter + decay ** (len(estimates) - 1) * estimates[-1]


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.95, 1.0])
def test_lambda_returns_match_a_slow_loop(decay):
    rewards, discounts, values = np.random.default_rng(0).uniform(0.2, 1, (3, 9))
    discounts[5] = 0
    returns, weights = jax.jit(imagined_returns)(rewards, discounts, values, decay)
    for t in range(9):
        slow = mixture_of_n_step_returns(rewards[t:], discounts[t:], values[t:], decay)
        assert returns[t] == pytest.approx(slow, rel=1e-5)
        assert weights[t] == pytest.approx(np.prod(discounts[:t]), rel=1e-5)


def test_gradients_flow_back_from_later_rewards():
    ones = np.ones(4, np.float32)
    gradient = jax.jit(jax.grad(lambda r: imagined_returns(r, 0.9 * ones, ones, 0.5)[0][0]))(ones)
    np.testing.assert_allclose(gradient, 0.45 ** np.arange(4), rtol=1e-5)
