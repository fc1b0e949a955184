import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from metaopt._utils.checks import UsageError
from metaopt.bayes import gittins

# [alpha, beta, index] at discount 0.9, from the tests of GittinsIndices.jl.
PUBLISHED = [
    [1, 1, 0.7029], [2, 1, 0.8001], [3, 1, 0.8452], [1, 2, 0.5001], [2, 2, 0.6346], [1, 3, 0.3796]
]  # fmt: skip
# {n: index}, from an independent backward induction that agrees with Gittins's table to 2e-5.
GAUSSIAN = {
    0.9: {1: 0.74658, 2: 0.46620, 5: 0.23324, 10: 0.13132, 20: 0.07123},
    0.95: {1: 0.99564, 2: 0.63428, 3: 0.47810, 5: 0.32806, 10: 0.18988, 20: 0.10576, 100: 0.02417},
}


def calibrate(alpha, beta, discount):
    """Root finding over the whole triangle of futures."""
    depth = int(10 / (1 - discount))

    def advantage(reward):
        value = np.zeros(depth + 1)
        for pulls in range(depth - 1, -1, -1):
            mean = (alpha + np.arange(pulls + 1)) / (alpha + beta + pulls)
            playing = mean - reward + discount * (mean * value[1:] + (1 - mean) * value[:-1])
            value = np.maximum(playing, 0)
        return playing[0]

    return optimize.brentq(advantage, 0, 1, xtol=1e-9)


def test_published_bernoulli_indices():
    alpha, beta, index = np.transpose(PUBLISHED)
    np.testing.assert_allclose(gittins.bernoulli_index(alpha, beta, 0.9), index, atol=1e-4)


@pytest.mark.parametrize(
    "discount", [0.0, 0.5, 0.95, 0.99, pytest.param(0.999, marks=pytest.mark.slow)]
)
def test_bernoulli_indices_meet_the_stated_error(discount):
    extremes = [
        (1, 1),
        (50, 50),
        (1, 99),
        (99, 1),
        (0.01, 0.01),
        (0.01, 30),
        (30, 0.01),
        (3e3, 2e3),
    ]
    drawn = np.exp(np.random.default_rng(0).uniform(-3, 5, (8, 2)))
    states = np.concatenate([extremes, drawn])
    expected = [calibrate(*state, discount) for state in states]
    np.testing.assert_allclose(gittins.bernoulli_index(*states.T, discount), expected, atol=1e-5)


def test_a_table_holds_the_indices_of_its_states():
    table = gittins.bernoulli_table(0.5, 2, 0.9, 13)
    for successes, failures in [(0, 0), (12, 3), (4, 12), (12, 12)]:
        expected = calibrate(0.5 + successes, 2 + failures, 0.9)
        assert table[successes, failures] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("discount", GAUSSIAN)
def test_gaussian_indices(discount):
    counts, expected = np.transpose(list(GAUSSIAN[discount].items()))
    table = gittins.gaussian_table(1, discount, 100)
    np.testing.assert_allclose(table[counts.astype(int) - 1], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("count", "discount"), [pytest.param(0.05, 0.8, marks=pytest.mark.slow), (2.5, 0.99)]
)
def test_gaussian_indices_against_a_plain_grid(count, discount):
    width = 7 / count**0.5
    means, spacing = np.linspace(-width, width, 16_385, retstep=True)
    value = np.maximum(means, 0) / (1 - discount)
    for n in count + np.arange(int(8 / (1 - discount)))[::-1]:
        deviation = (n * (n + 1)) ** -0.5 / spacing
        reach = int(7 * deviation) + 1
        kernel = np.exp(-((np.arange(-reach, reach + 1) / deviation) ** 2) / 2)
        padded = np.pad(value, reach, mode="reflect", reflect_type="odd")
        playing = means + discount * np.convolve(padded, kernel / kernel.sum(), "valid")
        value = np.maximum(playing, 0)
    expected = -np.interp(0, playing, means)
    assert gittins.gaussian_table(count, discount, 1)[0] == pytest.approx(expected, abs=1e-5)


def test_under_a_callers_jit_and_vmap():
    def indices(alpha, discount):
        return gittins.bernoulli_index(alpha, 1, discount), gittins.gaussian_table(1, discount, 1)

    coin, gaussian = jax.jit(jax.vmap(indices))(jnp.array([1, 2, 1]), jnp.array([0.9, 0.95, 0.995]))
    np.testing.assert_allclose(coin, [0.7029, 0.838141, np.nan], atol=1e-4)
    np.testing.assert_allclose(gaussian[:, 0], [0.74658, 0.99564, np.nan], atol=1e-4)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gittins.bernoulli_index([1, -1], 1, 0.9), "alpha"),
        (lambda: gittins.bernoulli_index(1, np.nan, 0.9), "beta"),
        (lambda: gittins.bernoulli_index(1, 1, 1.0), "discount"),
        (lambda: gittins.bernoulli_table(1, 1, 0.9, 10**6), "limit"),
        (lambda: gittins.gaussian_table(1, 0.9, 10**9), "limit"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
