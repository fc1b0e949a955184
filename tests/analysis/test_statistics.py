import numpy as np
import pytest
from scipy import stats

from metaopt.analysis.statistics import clustered_margin, interquartile_mean, spread


def test_spread_counts_what_it_leaves_out():
    assert spread([*range(101), np.nan, None]) == (50, 50, 5, 95, 101)
    assert spread([np.nan]).count == 0 and np.isnan(spread([]).median)


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert interquartile_mean([-1e9, 0, 1, 2, 3, 10, 11, 1e9]).iqm == 4


def test_the_interval_of_three_seeds_is_students():
    expected = stats.ttest_1samp([1.0, 2.5, 7.0], 0).confidence_interval()
    assert interquartile_mean([1.0, 2.5, 7.0])[1:3] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seeds", [*range(2, 13), 16, 30, 100])
def test_the_interval_covers_95_percent(seeds):
    samples = np.random.default_rng(seeds).normal(size=(3000, seeds))
    found = np.array([interquartile_mean(values) for values in samples])
    assert 0.94 < np.mean((found[:, 1] < 0) & (found[:, 2] > 0)) < 0.97


@pytest.mark.parametrize("episodes", [3, 20])
def test_the_interval_covers_seeds_that_share_few_episodes(episodes):
    rng, covered = np.random.default_rng(0), []
    for _ in range(2000):
        shared = rng.normal(size=episodes)
        values = shared.mean() + rng.normal(0, 0.01, 5)
        found = interquartile_mean(values, [shared.std(ddof=1) / episodes**0.5] * 5, episodes)
        covered.append(found.low < 0 < found.high)
    assert 0.94 < np.mean(covered) < 0.97


@pytest.mark.parametrize("sizes", [(5, 5), (4, 4, 4), (1, 30), (1, 2, 40), (50, *[2] * 9)])
@pytest.mark.parametrize("between", [0, 3])
def test_the_interval_over_few_subjects_covers_at_least_95_percent(sizes, between):
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    samples = rng.normal(size=(1500, len(subjects)))
    samples += rng.normal(0, between, (1500, len(sizes)))[:, subjects]
    covered = np.mean([abs(x.mean()) < clustered_margin(x, subjects) for x in samples])
    assert 0.935 < covered <= (0.965 if len(set(sizes)) == 1 else 1)


def test_one_seed_has_no_interval():
    iqm, low, high, count = interquartile_mean([2.0, np.nan])
    assert (iqm, count) == (2.0, 1) and np.isnan([low, high]).all()


def test_the_interval_counts_the_error_that_seeds_share():
    estimate = interquartile_mean([13.02, 13.03, 13.02, 13.01], stderrs=[0.4] * 4)
    assert (estimate.low, estimate.high) == pytest.approx((13.02 - 0.784, 13.02 + 0.784), abs=0.002)
