"""Tiny runs and a user's project, for the tests of configs, run folders and training."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import metaopt
from metaopt.config.catalogue import load_experiment
from metaopt.runs import checkpoints
from metaopt.training import runner
from metaopt.training.seeds import SeedGroup

# Stateful in every way: an optimiser, normalisers, episodes and memories that span updates.
TINY = """
base = "pendulum/ais"
steps = 1280
seeds = 3
env.horizon = 11
network = { width = 4, head_width = 4, initialiser = "truncated_normal" }
auxiliary.width = 4
log = { rows = 4, snapshots = 1 }

[learner]
num_envs = 4
unroll_length = 8
chunk_length = 4
minibatch_size = 16
epochs = 1
schedule = "linear"
"""


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("experiment") / "tiny.toml"
    path.write_text(TINY)
    return path


@pytest.fixture(scope="session")
def tiny_group(tiny):
    config = load_experiment(tiny)
    return SeedGroup(config, config.make_env())


@pytest.fixture
def one_compilation(tiny_group, monkeypatch):
    """Runs of `tiny` share their compiled program, which holds no state."""
    monkeypatch.setattr(runner, "SeedGroup", lambda *_: tiny_group)


@pytest.fixture(scope="session")
def unbroken(tiny, tiny_group, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "SeedGroup", lambda *_: tiny_group)
        return metaopt.train(tiny, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="session")
def assert_same_run():
    """Bit for bit: the metric rows, every snapshot and the whole final state."""

    def contents(path):
        return {
            "rows": (path / "metrics.jsonl").read_text(),
            "snapshots": {p.name: dict(np.load(p)) for p in (path / "snapshots").glob("*.npz")},
            "state": checkpoints.restore(path / "checkpoints")._asdict(),
        }

    return lambda path, other: np.testing.assert_equal(contents(path), contents(other))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory: a user's own task, helper and learner, which compile in no time."""
    folder = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def crash_at(monkeypatch):
    """A context in which the process dies after so many files have reached the disk."""

    class Crash(BaseException):
        pass

    @contextlib.contextmanager
    def context(count):
        calls, fsync = itertools.count(1), os.fsync

        def failing(descriptor):
            fsync(descriptor)
            if next(calls) == count:
                raise Crash

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(os, "fsync", failing)
            yield

    return context


@pytest.fixture
def shared_programs(monkeypatch):
    """Equal experiments share their compiled program, which holds no state."""
    groups = {}

    def group(config, env):
        if repr(config) not in groups:
            groups[repr(config)] = SeedGroup(config, env)
        return groups[repr(config)]

    monkeypatch.setattr(runner, "SeedGroup", group)
