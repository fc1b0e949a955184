"""A run that gains seeds or steps equals one that had them from the start."""

import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import metaopt
from metaopt.baselines.replay import Replay
from metaopt.config.catalogue import load_experiment
from metaopt.runs import added_steps, checkpoints, named_arrays
from metaopt.runs.run import Run

pytestmark = pytest.mark.cpu


def stop_at(step):
    def callback(row):
        if row["step"] == step:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize(
    "crashes", [(6, 14), pytest.param(range(2, 18, 2), marks=pytest.mark.slow)]
)
def test_only_the_new_seeds_are_trained_and_a_crash_loses_nothing(
    project, assert_same_run, crash_at, shared_programs, crashes
):
    train = functools.partial(metaopt.train, "own.toml")
    whole, seen = train("whole", seeds=3), []
    train("two")
    assert train(shutil.copytree("two", "run"), seeds=3, callback=seen.append).seeds == [0, 1, 2]
    assert {row["seed"] for row in seen} == {2}
    assert_same_run(Path("run"), whole.path)

    for count in crashes:
        workdir = Path(shutil.copytree("two", f"crash_{count}"))
        with crash_at(count):
            train(workdir, seeds=3)
        np.testing.assert_equal(Run(workdir).params(), Run("two").params())
        assert Run(workdir).metrics() == Run("two").metrics()
        train(workdir, seeds=3)
        assert_same_run(workdir, whole.path)

    shutil.rmtree("two/checkpoints")
    np.testing.assert_equal(train("two", seeds=3).params(), whole.params())


def test_an_unfinished_run_gains_seeds_and_steps_at_once(project, shared_programs):
    longer = {"seeds": 3, "overrides": {"steps": 640}}
    with pytest.raises(KeyboardInterrupt):
        metaopt.train("own.toml", "run", callback=stop_at(128))
    with pytest.raises(KeyboardInterrupt):
        metaopt.train("own.toml", "run", callback=stop_at(64), **longer)
    run, whole = (metaopt.train("own.toml", name, **longer) for name in ("run", "whole"))
    states = (checkpoints.restore(r.path / "checkpoints").state for r in (run, whole))
    np.testing.assert_equal(*states)
    assert Run("run").finished and Run("run").steps == 640
    assert run.to_frame().groupby("seed")["episodes"].sum().tolist() == [320] * 3


@pytest.mark.parametrize(
    ("name", "settings", "allowed"),
    [
        ("bernoulli_uniform/paper", {}, True),
        ("bernoulli_uniform/fast", {}, False),
        ("own.toml", {"learner.kind": "my_learner.py:Cooling"}, False),
    ],
)
def test_more_steps_need_a_learner_with_no_schedule(project, name, settings, allowed):
    config = load_experiment(name, settings | {"steps": 1e6})
    try:
        added_steps.require_no_schedule(project, config.make_env(), 100_000, config)
    except metaopt.UsageError as error:
        assert not allowed and "--init" in str(error)
    else:
        assert allowed


SMALL_PPO = dict(num_envs=2, unroll_length=16, minibatch_size=16, epochs=1, schedule="constant")
SMALL = {
    "hopper/ais": {"steps": 128, "network.width": 8, "learner": SMALL_PPO},
    "pendulum/dreamer": {
        "steps": 128,
        "learner.starts": 4,
        "network": dict(deterministic=4, stochastic=2, width=4, layers=1),
        "learner": dict(
            num_envs=2, unroll_length=16, prefill=32, batch_size=2, batch_length=4, gradient_steps=2
        ),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_physics_and_replay_buffers_gain_seeds_and_steps(name, tmp_path):
    short = SMALL[name] | {"log.rows": 2}
    long = short | {"steps": 2 * short["steps"]}
    metaopt.train(name, tmp_path / "grown", seeds=2, overrides=short)
    grown, whole = (
        metaopt.train(name, tmp_path / folder, seeds=5, overrides=long)
        for folder in ("grown", "whole")
    )
    rounding = 1e-6 if "dreamer" in name else 0  # It is not bit for bit with a grown buffer.
    for array, wanted in whole.named_params().items():
        np.testing.assert_allclose(grown.named_params()[array], wanted, 10 * rounding, rounding)


def test_a_replay_buffer_that_dropped_records_is_not_grown(tmp_path):
    spec = metaopt.make_env("pendulum").spec
    short, long = (jax.tree.map(lambda x: x[None, None], Replay.empty(spec, 1, n)) for n in (4, 8))
    full = short._replace(size=short.size + 4)
    added_steps.require_whole_replay(tmp_path, named_arrays.to_named(full), long)
    wrapped = full._replace(head=full.head + 1)
    with pytest.raises(metaopt.UsageError, match="dropped records"):
        added_steps.require_whole_replay(tmp_path, named_arrays.to_named(wrapped), long)


@pytest.mark.slow
def test_a_run_with_muon_resumes_exactly(tmp_path, assert_same_run, shared_programs):
    small = {"num_envs": 4, "unroll_length": 8, "minibatch_size": 16, "epochs": 2}
    overrides = {"steps": 128, "learner": small, "env.horizon": 11, "log.rows": 4}
    train = functools.partial(metaopt.train, "pendulum/ais_fast", seeds=2, overrides=overrides)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", callback=stop_at(64))
    assert 0 < Run(tmp_path / "run").steps < 128
    assert_same_run(train(tmp_path / "run").path, train(tmp_path / "whole").path)
