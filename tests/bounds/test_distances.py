import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from metaopt.bounds import MMD, TotalVariation, Wasserstein, transport

POINTS = np.random.default_rng(0).normal(size=(7, 2))
GROUND = cdist(POINTS, POINTS)
METRICS = {
    "tv": TotalVariation(),
    "wasserstein": Wasserstein(GROUND),
    "mmd": MMD(np.exp(-GROUND)),
    "singular mmd": MMD(POINTS @ POINTS.T),
}


def distributions(seed, count=100, size=7, concentration=0.4):
    return np.random.default_rng(seed).dirichlet(np.full(size, concentration), (2, count))


@pytest.mark.parametrize("name", METRICS)
def test_inequality_4_holds_and_the_witness_attains_it(name):
    metric, (p, q) = METRICS[name], distributions(1)
    distance, witness = metric.distance(p, q), metric.witness(p, q)
    # Other pairs' witnesses have a finite functional under a singular kernel too.
    for f in np.random.default_rng(2).normal(size=p.shape), 3 * witness[::-1] + 1:
        assert (np.abs((f * (p - q)).sum(-1)) <= metric.functional(f) * distance + 1e-12).all()
    np.testing.assert_allclose(metric.functional(witness), 1, rtol=1e-8)
    np.testing.assert_allclose((witness * (p - q)).sum(-1), distance, rtol=1e-8)
    assert metric.largest_distance(p, q) == pytest.approx(distance.max())
    assert metric.distance(p[0], p[0]) == 0
    assert np.isfinite(metric.witness(p[0], p[0])).all()


def test_total_variation_is_the_full_l1_distance():
    assert TotalVariation().distance([1, 0], [0, 1]) == 2
    assert TotalVariation().functional([1, 7, 3]) == 3


@pytest.mark.parametrize("concentration", [0.02, 1.0])
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_wasserstein_matches_scipy_on_a_line(concentration, scale):
    line = scale * np.random.default_rng(3).normal(size=30)
    p, q = distributions(4, 20, 30, concentration)
    expected = [stats.wasserstein_distance(line, line, *pair) for pair in zip(p, q, strict=True)]
    metric = Wasserstein(np.abs(line[:, None] - line))
    np.testing.assert_allclose(metric.distance(p, q), expected, rtol=1e-8)


def test_wasserstein_matches_scipy_in_the_plane():
    for p, q in zip(*distributions(5, 15), strict=True):
        expected = stats.wasserstein_distance_nd(POINTS, POINTS, p, q)
        assert METRICS["wasserstein"].distance(p, q) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("concentration", [0.05, 1.0])
def test_pruning_never_passes_over_the_largest_distance(concentration):
    line = np.random.default_rng(6).exponential(size=40)
    ground, (p, q) = np.abs(line[:, None] - line), distributions(7, 300, 40, concentration)
    exact = [stats.wasserstein_distance(line, line, *pair) for pair in zip(p, q, strict=True)]
    ceilings = transport._upper_bounds(p - q, ground, 0.0)
    assert (ceilings >= np.array(exact) - 1e-12).all()
    assert np.median(ceilings / exact) < 1.5
    metric = Wasserstein(ground)
    for floor in (0.0, 0.999 * max(exact), 2 * max(exact)):
        assert metric.largest_distance(p, q, floor) == pytest.approx(max(floor, *exact), rel=1e-8)


def test_mmd_matches_its_formulas():
    kernel, (p, q), f = np.exp(-GROUND), distributions(8, 1)[:, 0], POINTS[:, 0] + 5
    squared = p @ kernel @ p - 2 * p @ kernel @ q + q @ kernel @ q
    assert MMD(kernel).distance(p, q) == pytest.approx(np.sqrt(squared))
    assert MMD(kernel).functional(f) == pytest.approx(np.sqrt(f @ np.linalg.solve(kernel, f)))


def test_a_singular_kernel_measures_only_its_range_and_constants():
    x = np.array([0.0, 1, 2])
    functionals = MMD(np.outer(x, x)).functional(np.array([3 * x, 3 * x + 8, 0 * x + 8, x**2]))
    np.testing.assert_allclose(functionals, [3, 3, 0, np.inf], atol=1e-12)


def test_equation_49_needs_the_diameter_on_its_right_side():
    """Printed: W ≤ D·TV ≤ √(2 KL). Pinsker's inequality only gives D √(2 KL)."""
    p, q = [0.5, 0.5], [0.6, 0.4]
    distance = Wasserstein([[0, 10], [10, 0]]).distance(p, q)
    pinsker = np.sqrt(2 * stats.entropy(p, q))
    assert pinsker < distance == pytest.approx(1)
    assert distance <= 10 * pinsker


def test_a_far_point_does_not_blur_the_distances_between_near_ones():
    rng = np.random.default_rng(0)
    points = np.append(np.sort(rng.uniform(size=6)), 1e13)
    p, q = np.pad(rng.dirichlet(np.ones(6), (2, 20)), ((0, 0), (0, 0), (0, 1)))
    on_a_line = np.abs(np.cumsum(p - q, axis=1))[:, :5] @ np.diff(points[:6])
    metric = Wasserstein(np.abs(points[:, None] - points))
    np.testing.assert_allclose(metric.distance(p, q), on_a_line, rtol=1e-8)
