import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from metaopt.bayes.solving import TooLargeError
from metaopt.bayes.stationary import bernoulli_optimum, gaussian_optimum


def test_every_bernoulli_q_value_equals_the_plain_recursion(monkeypatch):
    monkeypatch.setattr(bernoulli_optimum, "_BLOCK", 50)  # So that steps span several blocks.
    prior, horizon, discount = np.array([[0.5, 0.5], [2, 1], [1.3, 4]]), 6, 0.9

    @functools.cache
    def q_values(counts):
        if sum(counts) == horizon:
            return [0.0]

        def later(index):
            return discount * max(q_values(tuple(n + (i == index) for i, n in enumerate(counts))))

        belief = prior + np.reshape(counts, (3, 2))
        means = belief[:, 0] / belief.sum(1)
        return [m * (1 + later(2 * a)) + (1 - m) * later(2 * a + 1) for a, m in enumerate(means)]

    states = [c for c in itertools.product(range(horizon), repeat=6) if sum(c) < horizon]
    optimum = bernoulli_optimum.solve(prior, horizon, discount)
    look_up = jax.jit(jax.vmap(lambda belief: (optimum.q_values(belief), optimum.regrets(belief))))
    q, regrets = look_up(prior + np.reshape(states, (-1, 3, 2)))
    expected = np.array([q_values(counts) for counts in states])
    np.testing.assert_allclose(q, expected, atol=1e-6)
    np.testing.assert_allclose(regrets, expected.max(1)[:, None] - expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(("arms", "horizon"), [(2, 100), (5, 10)])
def test_large_undiscounted_bernoulli_problems(arms, horizon):
    prior = np.ones((arms, 2))
    value = bernoulli_optimum.first_q_values(prior, horizon, 1.0).max()
    assert value == pytest.approx(plain_value(arms, horizon), abs=1e-9)


def plain_value(arms, horizon):
    if arms == 2:  # Dense arrays over [successes, failures, the other arm's successes].
        value = np.zeros((horizon + 1,) * 3)
        for time in range(horizon - 1, -1, -1):
            s, f, other = np.ogrid[: time + 1, : time + 1, : time + 1]
            first, second = (s + 1) / (s + f + 2), (other + 1) / np.maximum(time - s - f + 2, 1)
            second = np.minimum(second, 1)  # Only in states that cannot be reached.
            value = np.maximum(
                first * (1 + value[1:, :-1, :-1]) + (1 - first) * value[:-1, 1:, :-1],
                second * (1 + value[:-1, :-1, 1:]) + (1 - second) * value[:-1, :-1, :-1],
            )
        return value.item()

    @functools.cache
    def best(beliefs, left):
        def pull(arm, alpha, beta):
            others, mean = beliefs[:arm] + beliefs[arm + 1 :], alpha / (alpha + beta)
            won = best(tuple(sorted([*others, (alpha + 1, beta)])), left - 1)
            lost = best(tuple(sorted([*others, (alpha, beta + 1)])), left - 1)
            return mean * (1 + won) + (1 - mean) * lost

        return max(pull(arm, *belief) for arm, belief in enumerate(beliefs)) if left else 0.0

    return best(((1, 1),) * arms, horizon)


def test_gaussian_q_values_two_pulls_from_the_end():
    prior, noise, discount = np.array([[0.4, 2.0], [-0.1, 0.5]]), 0.7, 0.9
    optimum = gaussian_optimum.solve(prior, noise, 5, discount)
    rng = np.random.default_rng(0)
    means = np.concatenate([rng.normal(size=(19, 2)), [[40.0, -3.0]]])
    pulls = rng.integers(4, size=20)
    precisions = prior[:, 1] + np.stack([pulls, 3 - pulls], -1) / noise
    move = np.sqrt(1 / precisions - 1 / (precisions + 1 / noise))
    lead = (means - means[:, ::-1]) / move
    best_later = means[:, ::-1] + move * (lead * stats.norm.cdf(lead) + stats.norm.pdf(lead))
    expected = means + discount * best_later
    look_up = jax.jit(jax.vmap(lambda belief: (optimum.q_values(belief), optimum.regrets(belief))))
    q, regrets = look_up(np.stack([means, precisions], -1))
    np.testing.assert_allclose(q, expected, atol=2e-5)
    np.testing.assert_allclose(regrets, expected.max(1)[:, None] - expected, atol=2e-5)


def test_solvers_under_a_callers_jit_and_vmap():
    def values(discount):
        coins, normals = jnp.ones((2, 2)), jnp.array([[0.0, 1], [0, 1]])
        first = bernoulli_optimum.solve(coins, 20, discount).q_values(coins)
        return first[0], gaussian_optimum.solve(normals, 1.0, 20, discount).q_values(normals)[0]

    got = jax.jit(jax.vmap(values))(jnp.array([0.0, 0.95]))
    np.testing.assert_allclose(got, [[0.5, 7.869421], [0, 5.36792]], atol=1e-4)


def test_oversize_tables_are_refused():
    with pytest.raises(TooLargeError, match="arms=5 and horizon=100"):
        bernoulli_optimum.solve(np.ones((5, 2)), 100, 1.0)
    with pytest.raises(TooLargeError, match="horizon=1000"):
        gaussian_optimum.solve(np.ones((2, 2)), 1.0, 1000, 1.0)
