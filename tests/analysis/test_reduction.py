import numpy as np
import pytest

from metaopt.analysis import reduction
from metaopt.analysis.reduction import principal_axes, sketch


@pytest.mark.parametrize("most", [None, 3, 20])
@pytest.mark.parametrize(
    ("count", "size", "rank"), [(200, 60, 60), (200, 60, 8), (60, 200, 60), (60, 200, 8)]
)
def test_every_solver_matches_the_singular_value_decomposition(
    monkeypatch, count, size, rank, most
):
    monkeypatch.setattr(reduction, "_DENSE", 50)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(count, rank)) @ rng.normal(size=(rank, size))
    variances, axes = principal_axes(rows, most)
    _, values, exact = np.linalg.svd(rows, full_matrices=False)
    kept = min(rank, most or rank)
    np.testing.assert_allclose(variances[::-1], values[:kept] ** 2 / count, rtol=1e-6)
    np.testing.assert_allclose(np.abs(exact[:kept] @ axes[:, ::-1]), np.eye(kept), atol=1e-6)


def test_rows_that_never_vary_have_no_axis():
    assert principal_axes(np.zeros((5, 2000)))[1].shape == (2000, 0)


def test_a_sketch_is_linear_and_keeps_small_arrays_and_lengths():
    rng = np.random.default_rng(0)
    one, two = ((rng.normal(1, size=(500, 200)), rng.normal(size=64)) for _ in range(2))
    found = sketch(one)
    assert found.shape == (1024,)
    np.testing.assert_allclose(found[:64], one[1], rtol=1e-6)
    assert np.linalg.norm(found[64:]) == pytest.approx(np.linalg.norm(one[0]), rel=0.1)
    both = sketch([a + b for a, b in zip(one, two, strict=True)])
    np.testing.assert_allclose(both, found + sketch(two), atol=1e-3)
