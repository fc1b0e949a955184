import numpy as np

from metaopt.agents.inputs import Moments, saturated


def test_running_moments_equal_those_of_all_the_data():
    random = np.random.default_rng(0)
    batches = [random.normal(shift, 2, (size, 4, 3)) for shift, size in ((0, 5), (7, 2), (-3, 11))]
    moments = Moments.empty(3)
    for batch in batches:
        moments = moments.updated(batch)
    everything = np.concatenate(batches).reshape(-1, 3)
    np.testing.assert_allclose(moments.mean, everything.mean(0), atol=1e-5)
    np.testing.assert_allclose(moments.variance, everything.var(0), rtol=1e-5)


def test_huge_entries_leave_the_others_readable():
    batch = np.float32([[1000, 3e38], [1002, 3e38], [-3e38, 3e38]])
    moments = Moments.empty(2).updated(batch)
    np.testing.assert_allclose(moments.mean, [1001, 0])
    root = np.sqrt(1.5)
    np.testing.assert_allclose(moments.standardise(batch), [[-root, 10], [root, 10], [-10, 10]])
    np.testing.assert_array_equal(saturated(batch), [[1000, 10], [1002, 10], [-10, 10]])
