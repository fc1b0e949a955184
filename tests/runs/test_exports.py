"""An export runs without metaopt, replaces only an export, and starts a new run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metaopt
from metaopt.cli.main import execute

pytestmark = pytest.mark.cpu
PAGE = Path(__file__).parents[2] / "docs" / "guides" / "export.md"
WITHOUT_METAOPT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["metaopt", "flax", "distrax"]))  # Importing them now fails.
ran = runpy.run_path("play.py")
ran["np"].save("probs.npy", ran["decision"]["probs"])
"""


def test_the_manuals_program_runs_where_metaopt_cannot_be_imported(run_examples, project):
    overrides = {"task": "bandit_bernoulli_uniform", "log.monitor_episodes": 0}
    run = metaopt.train("own.toml", "run", overrides=overrides)
    shown = execute("export", ["--workdir=run", "--output=lr[1]", "--seed=1", "--json"])
    assert json.loads(shown)["decision"]["probs"] == {"shape": ["batch", 2], "dtype": "float32"}
    wanted = np.exp(run.params()[1]) / np.exp(run.params()[1]).sum()
    shutil.move("lr[1]", "bandit_policy")
    run_examples(PAGE.read_text(encoding="utf-8"), PAGE.name)  # It saves play.py.
    subprocess.run([sys.executable, "-I", "-c", WITHOUT_METAOPT], check=True)
    np.testing.assert_allclose(np.load("probs.npy"), [wanted] * 100, rtol=1e-5)


def test_every_seed_starts_from_an_export(tiny, unbroken, one_compilation, tmp_path):
    step = unbroken.snapshot_steps[1]
    metaopt.export(unbroken, tmp_path / "policy[1]")
    assert metaopt.export(unbroken.path, tmp_path / "policy[1]", seed=2, step=step)["step"] == step
    run = metaopt.train(tiny, tmp_path / "run", init=tmp_path / "policy[1]")
    wanted = {name: x[[2, 2, 2]] for name, x in unbroken.named_params(step).items()}
    np.testing.assert_equal(run.named_params(0), wanted)
    moved = shutil.move(tmp_path / "policy[1]", tmp_path / "moved")
    assert metaopt.train(tiny, tmp_path / "run", init=moved).finished

    with pytest.raises(metaopt.UsageError, match="would act otherwise"):
        metaopt.train(tiny, tmp_path / "new", init=moved, overrides={"network.activation": "elu"})
    shutil.rmtree(moved / "params" / "d")
    with pytest.raises(metaopt.UsageError, match="params is missing or damaged"):
        metaopt.train(tiny, tmp_path / "new", init=moved)
    described = json.loads((moved / "policy.json").read_text())
    (moved / "policy.json").write_text(json.dumps(described | {"format": 2}))
    with pytest.raises(metaopt.UsageError, match="Upgrade metaopt"):
        metaopt.train(tiny, tmp_path / "new", init=moved)


@pytest.mark.parametrize("name", ["params/mine", "policy.json", "policy.stablehlo"])
def test_a_users_file_is_never_replaced(unbroken, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(metaopt.UsageError, match="no part of an export"):
        metaopt.export(unbroken, tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_a_seed_that_is_nan_is_refused(project):
    run = metaopt.train("own.toml", "run", overrides={"learner.rate": np.inf})
    with pytest.raises(metaopt.UsageError, match="Seed 0 has turned NaN"):
        metaopt.export(run, "policy")
    assert not Path("policy").exists()
