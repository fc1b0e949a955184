import json

import numpy as np
import pytest

from metaopt import make_env, train
from metaopt._utils.checks import UsageError

MODEL = dict(transitions=[[0.9, 0.1], [0.3, 0.7]], emissions=[[0.5, 0.5, 0], [0.1, 0.2, 0.7]])
JOINT = [[[0.5, 0], [0, 0]], [[0, 0.5], [1, 0]]]  # The even process.


def hmm(folder, **entries):
    (folder / "model.json").write_text(json.dumps(entries))
    return make_env("hmm", path=folder / "model.json")


def test_json_and_npz_give_one_task(tmp_path, monkeypatch):
    env = hmm(tmp_path, **MODEL, start="stationary", description="two states")
    np.testing.assert_allclose(env.start, [0.75, 0.25])
    assert (env.spec.forecast, env.spec.observation.size, env.horizon) == ("categorical", 3, 32)
    np.savez(tmp_path / "model.npz", **MODEL, start="stationary")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {env} == {make_env("hmm", path="~/model.npz")}
    assert env != hmm(tmp_path, **MODEL)


def test_symbols_may_be_on_the_transitions(tmp_path):
    env = hmm(tmp_path, transitions=JOINT, start="stationary")
    np.testing.assert_allclose(env.start, [2 / 3, 1 / 3])
    np.testing.assert_allclose(env.symbol_chances, [[0.5, 0.5], [0, 1]])
    assert env.spec.forecast == "bernoulli"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (dict(emissions=MODEL["emissions"]), "'transitions' is missing"),
        (dict(transitions=MODEL["transitions"]), "emissions .* is missing"),
        (MODEL | dict(emission=1), "Did you mean emissions"),
        (MODEL | dict(transitions=[[0.9, 0.3], [0.1, 0.7]]), r"transitions\[0\] sums to 1.2"),
        (MODEL | dict(emissions=[[1, 0]] * 3), r"emissions must have the shape \[2 states"),
        (MODEL | dict(emissions=[[1], [1]]), "one symbol"),
        (MODEL | dict(start=[1, 0, 0]), r"start must have the shape \[2 states\]"),
        (MODEL | dict(start="stationery"), "Did you mean stationary"),
        (MODEL | dict(transitions=[[1, 0], [0, 1]], start="stationary"), "several stationary"),
        (dict(transitions=[MODEL["transitions"]] * 2), r"transitions\[:, 0, :\] sums to 2"),
        (dict(transitions=[[[1.5]], [[-0.5]]]), r"transitions\[1\]\[0\]\[0\] is -0.5; .* negative"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, entries, message):
    with pytest.raises(UsageError, match=f"model.json: .*{message}"):
        hmm(tmp_path, **entries)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("hmm", {}, "needs path"),
        ("hmm", dict(path="nowhere.json"), "no HMM file"),
        ("switching_coin", dict(hazard=1.5), "hazard must be"),
        ("switching_coin", dict(alpha=0), "alpha must be"),
        ("switching_lin", dict(alpha=1), "Unknown option"),
        ("switching_ptw", dict(horizon=0), "horizon must be"),
        ("context_tree", dict(depth=31), "depth must be"),
        ("mess3", dict(x=0.6), "x must be"),
    ],
)
def test_bad_options_are_refused(task, options, message):
    with pytest.raises(UsageError, match=message):
        make_env(task, **options)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("task", ["hmm", "switching_ptw"])
def test_fast_trains_and_shrinks_the_gap(tmp_path, task):
    np.savez(tmp_path / "model.npz", **MODEL)
    options = {"env.path": str(tmp_path / "model.npz")} if task == "hmm" else {"env.horizon": 8}
    overrides = {"steps": 50_000, "network.width": 8} | options
    rows = train(f"{task}/fast", tmp_path / "run", overrides=overrides).metrics()
    assert rows[-1]["gap"] < rows[0]["gap"] / 5
