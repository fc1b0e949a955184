import functools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import metaopt
from metaopt import families
from metaopt.analysis.gap import gap_function, reference_players
from metaopt.distributions import Lomax
from metaopt.families.base import QUARTILES


@functools.partial(jax.jit, static_argnums=0)
def divergences(family, p, q):
    return family.kl(p, q), family.jensen_shannon(p, q)


def single(values):
    """Rounded to float32 first, so that both sides see the same parameters."""
    return np.asarray(values, np.float32).astype(float)


def integrated(log_p, log_q, y):
    """KL and Jensen-Shannon from log densities on a fine grid, in float64."""
    log_m = np.logaddexp(log_p, log_q) - np.log(2)

    def relative(a, b):
        return integrate.trapezoid(np.exp(a) * (a - b), y)

    return relative(log_p, log_q), (relative(log_p, log_m) + relative(log_q, log_m)) / 2


def log_lomax(y, shape, scale):
    """The log density of log x."""
    return np.log(shape / scale) + y - (shape + 1) * np.logaddexp(0, y - np.log(scale))


def test_discrete_divergences_keep_three_digits_down_to_tiny_gaps():
    rng = np.random.default_rng(0)
    p = single(rng.normal(size=(60, 3)))
    q = single(p + rng.normal(size=(60, 3)) * np.geomspace(3e-3, 20, 60)[:, None])
    coins = [np.stack([0 * logits[:, 0], logits[:, 0]], -1) for logits in (p, q)]
    for pair, logits in [
        ((distrax.Categorical(p), distrax.Categorical(q)), (p, q)),
        ((distrax.Bernoulli(p[:, 0]), distrax.Bernoulli(q[:, 0])), coins),
    ]:
        a, b = special.softmax(logits, axis=-1)
        m = (a + b) / 2
        js = (special.rel_entr(a, m) + special.rel_entr(b, m)).sum(-1) / 2
        expected = special.rel_entr(a, b).sum(-1), js
        np.testing.assert_allclose(
            divergences(families.Categorical(), *pair), expected, rtol=1e-3, atol=1e-10
        )


def test_impossible_outcomes():
    p = distrax.Categorical(probs=jnp.array([[1.0, 0, 0], [0.5, 0.5, 0], [1, 0, 0]]))
    q = distrax.Categorical(probs=jnp.array([[0.5, 0.5, 0], [1.0, 0, 0], [0, 1, 0]]))
    forward, js = divergences(families.Categorical(), p, q)
    np.testing.assert_allclose(forward, [np.log(2), np.inf, np.inf], rtol=1e-6)
    np.testing.assert_allclose(js, [0.75 * np.log(4 / 3)] * 2 + [np.log(2)], rtol=1e-6)


def test_normal_divergences():
    cases = single([[0, 1, 0.003, 1.002], [1, 0.5, -2, 3], [0, 0.01, 0.5, 2], [0, 1, 30, 1]])
    y = np.linspace(-25, 45, 200_001)
    expected = [
        integrated(stats.norm.logpdf(y, *c[:2]), stats.norm.logpdf(y, *c[2:]), y) for c in cases
    ]
    got = divergences(families.Normal(), distrax.Normal(*cases.T[:2]), distrax.Normal(*cases.T[2:]))
    np.testing.assert_allclose(np.transpose(got), expected, rtol=1e-3)


def test_lomax_divergences_for_every_shape():
    cases = [
        (shape, scale, shape * a, scale * b)
        for shape, scale in [(0.05, 1.0), (1.0, 0.5), (21.0, 1e6), (1000.0, 3.0)]
        for a, b in [(1.004, 1), (1, 0.99), (1.02, 1.015), (0.3, 1e-4), (7, 1e5), (0.5, 0.5)]
    ]
    cases, y = single(cases), np.linspace(-45, 1800, 60_001)
    expected = [integrated(log_lomax(y, *c[:2]), log_lomax(y, *c[2:]), y) for c in cases]
    got = divergences(families.Lomax(), Lomax(*cases.T[:2]), Lomax(*cases.T[2:]))
    # The last case has distant parameters and a KL of 1e-6, so float32's own 1e-7 shows.
    np.testing.assert_allclose(np.transpose(got)[:-1], expected[:-1], rtol=2e-3, atol=2e-9)
    np.testing.assert_allclose(np.transpose(got)[-1], expected[-1], atol=3e-7)


@pytest.mark.parametrize("size", [2, 128])
def test_mixture_divergences(size):
    weights = special.softmax(-(np.linspace(-1, 2, size) ** 2))
    mixing, centres = distrax.Categorical(probs=weights), np.linspace(-3, 4, size)
    y = np.linspace(-30, 30, 6001)
    for family, components, log_parts, q, log_q in [
        (
            families.Normal(),
            distrax.Normal(centres, np.full(size, 0.5)),
            stats.norm.logpdf(y[:, None], centres, 0.5),
            distrax.Normal(0.3, 2.0),
            stats.norm.logpdf(y, 0.3, 2),
        ),
        (
            families.Lomax(),
            Lomax(3.0, np.exp(centres)),
            log_lomax(y[:, None], 3, np.exp(centres)),
            Lomax(1.5, 2.0),
            log_lomax(y, 1.5, 2),
        ),
    ]:
        expected = integrated(special.logsumexp(log_parts, -1, weights), log_q, y)
        got = divergences(family, distrax.MixtureSameFamily(mixing, components), q)
        np.testing.assert_allclose(got, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "cdf"),
    [
        (families.Normal(), distrax.Normal, stats.norm.cdf),
        (families.Lomax(), Lomax, lambda x, shape, scale: stats.lomax.cdf(x, shape, scale=scale)),
    ],
)
def test_quartiles_of_a_mixture(family, kind, cdf):
    weights, first, second = np.array([[0.3, 0.7], [0.5, 4.0], [2.0, 0.3]], np.float32)

    def quartiles():
        components = kind(jnp.asarray(first), jnp.asarray(second))
        mixture = distrax.MixtureSameFamily(distrax.Categorical(probs=weights), components)
        return family.read_out(mixture), family.read_out(kind(first[0], second[0]))

    mixed, single = jax.device_get(jax.jit(quartiles)())
    np.testing.assert_allclose(cdf(mixed[:, None], first, second) @ weights, QUARTILES, atol=1e-5)
    np.testing.assert_allclose(cdf(single, first[0], second[0]), QUARTILES, atol=1e-5)


def test_a_prediction_of_another_family_is_refused():
    other = reference_players(metaopt.make_env("exponential_broad"))["optimal"]
    with pytest.raises(metaopt.UsageError, match="one Normal, got a Lomax"):
        gap_function(metaopt.make_env("gaussian_standard"))(other, jax.random.key(0))
