"""A default changes, and runs and studies of an earlier format keep the old one."""

import json
from pathlib import Path

import pytest

import metaopt
from metaopt.config.catalogue import load_experiment
from metaopt.runs import migrations
from metaopt.runs.run import Run
from metaopt.training.study import load_study, manifest_text
from metaopt.training.study_workers import run_study


@pytest.fixture
def payoff_was_three(monkeypatch):
    def pin(flat):
        return {} if "env.payoff" in flat else {"env.payoff": 3.0}

    monkeypatch.setattr(migrations, "_PINS", {3: (pin,)})


def make_old(manifest, version):
    stored = json.loads(manifest.read_text()) | {"format": version}
    del stored["kept"], stored["first_format"]
    manifest.write_text(json.dumps(stored))


def test_a_run_keeps_its_pins_when_it_is_opened_and_extended(project, payoff_was_three):
    assert metaopt.train("own.toml", "run").env.payoff == 1
    make_old(manifest := Path("run/run.json"), 2)
    before = manifest.read_bytes()
    assert Run("run").env.payoff == 3 and manifest.read_bytes() == before
    for _ in range(2):
        run = metaopt.train("own.toml", "run", overrides={"steps": 320})
        assert (run.env.payoff, run.manifest["format"], run.manifest["first_format"]) == (3, 3, 2)
    with pytest.raises(metaopt.UsageError, match=r"env\.payoff is 3"):
        metaopt.train("own.toml", "run", overrides={"steps": 320, "env.payoff": 1.0})


def test_the_runs_that_an_old_study_has_not_begun_get_its_pins(project, payoff_was_three):
    Path("study.toml").write_text('[[runs]]\nexperiments = ["own.toml"]')
    study = load_study("study.toml")
    Path("out").mkdir()
    Path("out/study.json").write_text(manifest_text(study, Path("out"), 3, {}))
    make_old(Path("out/study.json"), 1)
    for _ in range(2):
        assert run_study(study, Path("out")) == []
        run = Run("out/runs/own")
        assert (run.env.payoff, run.manifest["first_format"]) == (3, 2)


def test_an_old_run_of_the_t_maze_keeps_the_recipe_of_the_pomdps():
    former = load_experiment("tiger/fast", {"task": "t_maze"})
    stored = former.to_settings()
    for added in ("least_exploration", "explore_rare", "reward_unit"):
        del stored["learner"][added]
    asked = load_experiment("t_maze/fast")
    assert migrations.keeping(asked, migrations.pins(stored, 2)) == former != asked


@pytest.mark.parametrize("task", ["bernoulli_uniform", "bandit_bernoulli_uniform"])
def test_an_old_run_of_a_fast_recipe_averages_no_parameters(task):
    asked = load_experiment(f"{task}/fast")
    stored = asked.to_settings()
    del stored["learner"]["averaging"]
    kept = migrations.keeping(asked, migrations.pins(stored, 2))
    assert kept == load_experiment(asked, {"learner.averaging": 0}) != asked
