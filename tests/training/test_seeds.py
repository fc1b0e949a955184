"""Results do not depend on how seeds and batches are laid over devices."""

import shutil

import jax
import numpy as np
import pytest

from metaopt.config.catalogue import load_experiment
from metaopt.learners.supervised import Supervised
from metaopt.runs.run import Run
from metaopt.training.seeds import SeedGroup

PREDICTOR = {"steps": 4000, "network.width": 4, "learner.batch_size": 8, "log.monitor_episodes": 0}
SHARDED = {"seeds": 1, "shards": 2}


def group_of(experiment, settings, **layout):
    config = load_experiment(experiment, settings)
    return SeedGroup(config, config.make_env(), **layout)


def advanced(group, seeds, chunks=(3,)):
    state, start = group.init(), 0
    for count in chunks:
        state, _ = group.advance(state, start, count, np.ones(seeds, bool))
        start += count
    return group.fetch(state)


def assert_close(found, wanted, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), found, wanted)


def test_three_chunks_trace_once_and_equal_one_long_chunk(monkeypatch):
    traces, step = [], Supervised.step
    monkeypatch.setattr(Supervised, "step", lambda *args: traces.append(1) or step(*args))
    group = group_of("bernoulli_uniform/fast", PREDICTOR | {"seeds": 3})
    np.testing.assert_equal(advanced(group, 3, (1, 4, 2)), advanced(group, 3, (7,)))
    assert len(traces) == 1


def test_a_seed_is_the_same_alone_among_others_batched_or_swept():
    def params(settings, index, **layout):
        group = group_of("bernoulli_uniform/fast", PREDICTOR | settings, **layout)
        state = advanced(group, settings.get("seeds", 1))
        return [jax.tree.map(lambda x, i=i: x[i], state.params) for i in index]

    (alone,) = params({"seed": 2}, [0])
    other, among = params({"seeds": 3}, [1, 2])
    assert_close(among, alone, 0 if jax.default_backend() == "cpu" else 1e-5)
    with pytest.raises(AssertionError):
        assert_close(other, alone)
    sweep = {"seeds": 4, "sweep.learner.learning_rate": [5e-3, 1e-1]}
    faster, swept = params(sweep, [1, 2], devices=jax.devices()[:1], batch_seeds=True)
    assert_close(swept, alone)
    with pytest.raises(AssertionError):
        assert_close(faster, other)


@pytest.fixture(scope="module")
def spread(tiny):
    return advanced(group_of(tiny, SHARDED), 1)


@pytest.mark.slow
def test_a_sharded_batch_is_the_same_on_one_device(tiny, spread):
    assert_close(advanced(group_of(tiny, SHARDED, devices=jax.devices()[:1]), 1), spread, 1e-4)


def test_a_sharded_batch_combines_gradients_and_normalisers(spread):
    for leaf in jax.tree.leaves((spread.params, spread.scale.returns)):
        np.testing.assert_array_equal(leaf[0, 0], leaf[0, 1])
    assert not np.allclose(*spread.actors.percept.observation[0])


@pytest.mark.cpu
@pytest.mark.slow
def test_a_checkpoint_from_four_devices_resumes_on_one(launch, tmp_path):
    flags = [f"--set={path}={value}" for path, value in PREDICTOR.items()]
    flags += ["--experiment=bernoulli_uniform/fast", "--seeds=5", "--checkpoint_seconds=0"]
    process = launch("train", *flags, f"--workdir={tmp_path / 'four'}", devices=4)
    assert "on 4 cpu device(s)" in process.communicate()[1]

    workdir = shutil.copytree(tmp_path / "four", tmp_path / "one")
    shutil.rmtree(workdir / "checkpoints" / "25")
    (workdir / "snapshots" / "4000.npz").unlink()
    errors = launch("train", *flags, f"--workdir={workdir}", devices=1).communicate()[1]
    assert "Resuming" in errors and "on 1 cpu device(s)" in errors
    assert_close(Run(workdir).params(4000), Run(tmp_path / "four").params(4000))
