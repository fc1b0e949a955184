"""File systems whose locks are local to a host, played by locks that always succeed."""

import contextlib
import types
from pathlib import Path

import pytest

import metaopt
from metaopt.runs import folders, locks
from metaopt.training.study import load_study
from metaopt.training.study_workers import run_study


@pytest.fixture(autouse=True)
def local_locks(monkeypatch):
    always_free = types.SimpleNamespace(acquire=lambda blocking: contextlib.nullcontext())
    monkeypatch.setattr(locks.filelock, "FileLock", lambda path: always_free)


def test_a_second_worker_is_refused_a_run_and_a_studys_claim(project):
    Path("study.toml").write_text('[[runs]]\nexperiments = ["own.toml"]')
    with folders.locked(Path("run")), pytest.raises(metaopt.UsageError, match="share locks"):
        metaopt.train("own.toml", "run")
    with locks.held(Path("out/claims/own.lock")):
        Path("out/study.json").write_text(
            '{"format": 1, "name": "study", "header": {"title": ""}, "changes": {}, "members": []}'
        )
        with pytest.raises(metaopt.UsageError, match="share locks"):
            run_study(load_study("study.toml"), Path("out"))
    assert not Path("run/run.json").exists() and not Path("out/runs").exists()


def test_a_dead_hosts_beacon_lapses_and_a_displaced_holder_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.01)
    (tmp_path / ".lock.otherhost-1-0.beacon").write_text("7")
    with locks.held(tmp_path / ".lock"):
        (own,) = tmp_path.glob("*.beacon")
        locks.require_held(tmp_path)
        own.unlink()
        with pytest.raises(metaopt.UsageError, match="share locks"):
            locks.require_held(tmp_path / "more_seeds")
