import json
from pathlib import Path

import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs.finite.probes import DelayedReward
from metaopt.envs.registry import make_env


@pytest.mark.parametrize("task", ["bernoulli_uniform", "toy", "pendulum", "bandit_gaussian_wide"])
@pytest.mark.parametrize("horizon", [30.0, np.int64(30), np.float32(30), np.array(30)])
def test_whole_numbers_as_people_give_them(task, horizon):
    assert make_env(task, horizon=horizon) == make_env(task, horizon=30)


def test_a_fraction_is_no_whole_number():
    with pytest.raises(UsageError, match="whole number"):
        make_env("toy", horizon=30.5)


def test_arrays_and_numpy_flags_give_the_same_hashable_task():
    task = "bandit_bernoulli_uniform"
    given = [np.array([1.0, 2.0]), [1.0, 2.0], (1.0, 2.0)]
    assert len({make_env(task, alpha=alpha) for alpha in given}) == 1
    assert make_env("pendulum", hide_velocities=np.True_).hide_velocities is True


def test_paths_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mdp = {"transitions": [[[1]]], "rewards": [1], "discount": 0.5}
    (tmp_path / "mdp.json").write_text(json.dumps(mdp))
    (tmp_path / "mine.py").write_text(
        "import metaopt\n"
        "def make(file):\n    open(file).close()\n"
        "    return metaopt.make_env('finite_mdp', path=file)\n"
    )
    for task in ("~/mine.py:make", Path("~/mine.py:make")):
        for file in ("~/mdp.json", Path("~/mdp.json")):
            assert make_env(task, file=file).spec.discount == 0.5


def test_a_users_factory_gets_the_types_that_it_asks_for():
    seen = {}

    def factory(delay=3, scale: float = 1, sizes: "tuple[int, ...]" = (), table=None):
        seen.update(delay=delay, scale=scale, sizes=sizes, table=table)
        return DelayedReward(delay=delay)

    env = make_env(factory, delay=2.0, scale=np.float32(2), sizes=np.ones(2), table=np.ones(2))
    assert repr(seen) == "{'delay': 2, 'scale': 2.0, 'sizes': (1, 1), 'table': array([1., 1.])}"
    assert make_env(env) is env
    for wrong, options in ((factory, {"horizon": 5}), (env, {"delay": 1})):
        with pytest.raises(UsageError, match=next(iter(options))):
            make_env(wrong, **options)
    with pytest.raises(UsageError, match="lacks `spec`"):
        make_env(lambda: 3)
