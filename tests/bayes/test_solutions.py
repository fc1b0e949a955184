import dataclasses
import zipfile

import numpy as np
import pytest

import metaopt
from metaopt import UsageError, make_env
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.solutions import stored_optimum, with_stored

TIGER = make_env("tiger")


@pytest.fixture
def path(tmp_path):
    stored_optimum(TIGER, tmp_path)
    return next(tmp_path.glob("solutions/*.npz"))


def store_listening(path, **more):
    """A loose solution, whose only policy listens for ever."""
    arrays = dict(np.load(path)) | {"lower": -20.0, "vectors": np.full((1, 2), -20.0)} | more
    del arrays["needed"]
    np.savez(path, **arrays)


def test_a_stored_solution_reaches_its_own_task_and_no_other(tmp_path, path):
    first = with_stored(TIGER, tmp_path)
    store_listening(path)
    second = with_stored(TIGER, tmp_path)
    assert stored_optimum(TIGER, tmp_path).bounds().lower == -20
    assert optimum_of(dataclasses.replace(second, horizon=9)).bounds().lower == -20
    for env in (first, TIGER):
        assert optimum_of(env).bounds().lower == pytest.approx(19.371, abs=1e-3)
    other = dataclasses.replace(second, model=make_env("voicemail").model)
    assert optimum_of(other).bounds().lower == pytest.approx(2.729, abs=1e-3)


def test_a_solution_that_numpy_2_1_wrote_opens(tmp_path, path):
    store_listening(path)
    with zipfile.ZipFile(path, "a") as archive, archive.open("allow_pickle.npy", "w") as member:
        np.save(member, False)
    best = stored_optimum(TIGER, tmp_path).policy
    assert best.agent.value(best.params, best.initial_memory()) == -20


def test_a_damaged_solution_is_found_again_and_a_newer_one_refused(tmp_path, path, caplog):
    path.write_bytes(b"PK\x03\x04")
    found = stored_optimum(TIGER, tmp_path).bounds().lower
    assert "damaged" in caplog.text and np.load(path)["lower"] == found
    np.savez(path, format=2)
    with pytest.raises(UsageError, match="Upgrade"):
        stored_optimum(TIGER, tmp_path)


@pytest.mark.slow
def test_a_loaded_policy_comes_with_its_runs_solution(tmp_path):
    metaopt.train("tiger/fast", tmp_path, overrides={"steps": 4096, "log.rows": 1})
    before = metaopt.load(tmp_path)
    store_listening(next(tmp_path.glob("solutions/*.npz")))
    assert optimum_of(metaopt.load(tmp_path).env).bounds().lower == -20
    for env in (before.env, TIGER):
        assert optimum_of(env).bounds().lower == pytest.approx(19.371, abs=1e-3)
