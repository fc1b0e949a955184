import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from metaopt.distributions import Lomax


def test_lomax_matches_scipy():
    x = np.float32([0, 1e-6, 0.3, 7, 1e6, 3e38]).astype(float)
    for shape, scale in [(0.1, 1e-3), (1.0, 0.5), (25.0, 40.0)]:
        methods = jax.jit(lambda d: (d.log_prob(x), d.cdf(x), d.median(), d.entropy()))
        known = stats.lomax(shape, scale=scale)
        expected = known.logpdf(x), known.cdf(x), known.median(), known.entropy()
        for a, b in zip(methods(Lomax(shape, scale)), expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=3e-6)
    assert Lomax(2, 3).log_prob(-1.0) == -np.inf
    assert (Lomax(3, 4).mean(), Lomax(1, 4).mean(), Lomax(1, 4).mode()) == (2, np.inf, 0)
    draws = jax.jit(lambda key: Lomax(1.5, 2.0).sample(seed=key, sample_shape=5000))
    assert stats.kstest(draws(jax.random.key(0)), stats.lomax(1.5, scale=2).cdf).pvalue > 0.01


def test_lomax_gradient_is_right_on_both_sides_of_the_scale():
    x = jnp.array([0.0, 1.0, 2.0, 1e9])
    slope = jax.jit(jax.jacobian(lambda scale: Lomax(3.0, scale).log_prob(x)))(2.0)
    np.testing.assert_allclose(slope, 3 / 2 - 4 / (2 + x), atol=1e-6)
