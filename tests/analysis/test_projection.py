import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from metaopt import make_env
from metaopt.analysis.projection import Projection, as_memory, as_vector
from metaopt.bayes.optimum import optimum_of
from metaopt.types import Policy


def states(count, size):
    rng = np.random.default_rng(0)
    return (3 + rng.normal(size=(count, size)) @ rng.normal(size=(size, size))).astype(np.float32)


def test_pca_matches_the_singular_value_decomposition():
    x = states(400, 6)
    projection = Projection.fit(x, 2)
    left, values, right = np.linalg.svd(x - x.mean(0), full_matrices=False)
    assert projection.explained == pytest.approx(np.sum(values[:2] ** 2) / np.sum(values**2))
    coordinates = projection.whiten(x)
    np.testing.assert_allclose(np.cov(coordinates.T, bias=True), np.eye(2), atol=1e-4)
    truncated = x.mean(0) + left[:, :2] * values[:2] @ right[:2]
    np.testing.assert_allclose(projection.restore(coordinates), truncated, atol=1e-4)


def test_rounding_is_not_whitened_into_a_component():
    x = states(400, 1) * np.float32([0.3, 0.7])
    projection = Projection.fit(x, 3)
    assert (projection.scale > 0).tolist() == [True, False, False]
    assert not np.asarray(projection.whiten(x))[:, 1:].any()


def test_a_small_component_survives_beside_a_huge_one():
    x = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32) * np.float32([1e7, 1])
    np.testing.assert_allclose(Projection.fit(x, 2).scale, [1e7, 1], rtol=0.1)


def test_states_that_overflowed_give_nan():
    assert np.isnan(Projection.fit(np.float32([[np.inf, 1], [0, 1]]), 2).explained)


def test_a_negative_count_is_raised_to_the_prior():
    policy = optimum_of(make_env("bernoulli_skewed")).policy
    assert as_memory(policy, jnp.array([-3.0, 7.5])).tolist() == [1.0, 7.5]


def test_any_pytree_is_a_memory():
    @dataclasses.dataclass(frozen=True)
    class Counting:
        def initial_memory(self):
            return {"count": jnp.zeros((), jnp.int32), "sums": jnp.zeros((1, 2))}

    memory = as_memory(Policy(Counting()), jnp.array([2.9, 0.5, -1.0]))
    assert memory["count"].dtype == jnp.int32 and memory["sums"].shape == (1, 2)
    assert as_vector(memory).tolist() == [3.0, 0.5, -1.0]
