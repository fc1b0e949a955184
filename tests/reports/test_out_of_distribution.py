import csv
import json

import numpy as np
import pytest
from scipy import stats

import metaopt
from metaopt.cli.main import execute
from metaopt.cli.report import parse_tests
from metaopt.evaluation import out_of_distribution
from metaopt.reports import findings, sections
from metaopt.reports.sections.out_of_distribution import OutOfDistribution
from metaopt.training import runner

SMALL = {"network.memory": "gru", "network.width": 4, "env.horizon": 3, "seeds": 2}
STUDY = """
[[runs]]
experiments = ["bernoulli_uniform/fast"]
seeds = 1
set.steps = 384
set.env.horizon = 3
set.network = { memory = "gru", width = 4 }
set.log = { rows = 1, snapshots = 1, monitor_episodes = 0 }
"""
TASK = """
import metaopt

def make():
    return metaopt.make_env("bernoulli_uniform", horizon={})
"""


@pytest.fixture(autouse=True)
def only_this_section(monkeypatch):
    monkeypatch.setattr(sections, "SECTIONS", [OutOfDistribution()])


def test_runs_are_compared_under_a_condition(make_run, read_page, tmp_path):
    first = make_run("bernoulli_uniform/fast", SMALL)
    second = make_run("bernoulli_uniform/fast", SMALL, folder="other", nan=[1])
    flags = [f"--workdir={first.path}", f"--workdir={second.path}", f"--output={tmp_path}/both"]
    text = execute("report", [*flags, "--episodes=2000", "--test=long:horizon=6"])
    data = json.loads((tmp_path / "both/results.json").read_text())

    long = data["runs"][0]["tests"]["long"]
    assert (long["condition"], long["horizon"], long["training_horizon"]) == ({"horizon": 6}, 6, 3)
    alone = metaopt.evaluate(first, overrides={"horizon": 6}, episodes=2000)
    gaps = [entry.value for entry in alone.seeds]
    assert [sum(seed["gap_per_step"]) for seed in long["seeds"]] == pytest.approx(gaps)
    # After t flips each count of heads is as likely, and the prior still predicts a half.
    heads = [(np.arange(t + 1) + 1) / (t + 2) for t in range(6)]
    exact = [np.mean(np.log(2) - stats.bernoulli(p).entropy()) for p in heads]
    assert long["references"]["prior"]["gap_per_step"] == pytest.approx(exact, abs=0.008)
    whole, partial = data["test_scores"]["long"]
    assert whole["low"] < whole["iqm"] == pytest.approx(np.mean(gaps)) and partial["count"] == 1

    rows = list(csv.DictReader((tmp_path / "both/results.csv").read_text().splitlines()))
    tested = [row for row in rows if (row["test"], row["agent"]) == ("long", "run")]
    assert [float(row["value"]) for row in tested] == pytest.approx(gaps, rel=1e-6)
    assert {row["task"] for row in tested} == {"bernoulli_uniform, horizon=6"}
    assert {row["trained_on"] for row in tested} == {"bernoulli_uniform, horizon=3"}
    page = read_page(tmp_path / "both")
    assert page.figures[-2:] == ["test_scores_long", "test_steps_long"] and "test long" in text

    count = sum(array[0].size for array in first.named_params().values())
    assert data["runs"][0]["size"] == {"parameters": count, "memory_size": 4, "width": 4}
    assert (rows[0]["parameters"], rows[0]["memory_size"]) == (str(count), "4")
    assert all(f" {count} " in shown for shown in (text, page.text))


@pytest.mark.slow
def test_a_sweep_is_tested_value_by_value(make_run, read_page):
    swept = SMALL | {"sweep": {"learner.learning_rate": (0.1, 0.2)}}
    run = make_run("bernoulli_uniform/fast", swept)
    found = metaopt.report(run, episodes=2000, tests={"long": {"horizon": 6}})
    data, tested = found.to_json(), found.tests["long"].seeds
    assert data["test_scores"] is None
    scores = [part["test_scores"]["long"]["iqm"] for part in data["sweep"]]
    assert scores == [entry.value for entry in tested] and scores[0] != scores[1]
    assert found.to_frame().query("test == 'long'")["gap"].tolist()[:2] == scores
    assert f"{found.size.parameters} parameters" in read_page(run.path).text


@pytest.mark.parametrize("memory", ["window", pytest.param("transformer", marks=pytest.mark.slow)])
def test_the_span_stays_the_trained_one(make_run, memory):
    changes = SMALL | {"network.memory": memory, "seeds": 1}
    implied = make_run("bernoulli_uniform/fast", changes, folder="one")
    stated = make_run("bernoulli_uniform/fast", changes | {"network.window": 3}, folder="two")
    first, second = (
        metaopt.evaluate(run, overrides={"horizon": 6}, episodes=2000, per_step=True).seeds[0]
        for run in (implied, stated)
    )
    assert len(first.gap_per_step) == 6
    np.testing.assert_array_equal(first.gap_per_step, second.gap_per_step)


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("[tests.long]\nhorizn = 6", "test long does not suit .*horizn"),
        ("[tests.long]\nhorizon = 0", "test long does not suit .*horizon"),
        ('[tests.other]\ntask = "no_such_task"', "test other does not suit"),
        ('[tests.other]\ntask = "bandit_bernoulli_uniform"', "The agent's observation is"),
        ("[tests.long]", "must be a table that sets"),
        ("[tests]\nhorizon = 6", "must be a table that sets"),
        ('[tests."../up"]\nhorizon = 6', "A test's name"),
    ],
)
def test_a_bad_condition_is_refused_before_any_training(tmp_path, tests, cause):
    (tmp_path / "study.toml").write_text(f"{STUDY}\n{tests}")
    with pytest.raises(metaopt.UsageError, match=cause):
        metaopt.study(tmp_path / "study.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_bad_condition_is_refused_before_any_scoring(make_run, monkeypatch):
    run = make_run("bernoulli_uniform/fast", SMALL)
    monkeypatch.setattr(findings, "ScoredRun", lambda *_: pytest.fail("It was scored."))
    with pytest.raises(metaopt.UsageError, match=r"test long does not suit .*horizn"):
        metaopt.report(run, tests={"long": {"horizn": 6}})


def test_the_flag_takes_several_options_and_lists():
    texts = ["a:task=my.py:make,means=0.1,0.2,horizon=4e1", "b:alpha=2", "b:beta=3"]
    assert parse_tests(texts) == {
        "a": {"task": "my.py:make", "means": (0.1, 0.2), "horizon": 40},
        "b": {"alpha": 2, "beta": 3},
    }
    for text in "horizon=80", "long", "task=my.py:make":
        with pytest.raises(metaopt.UsageError, match="is written like"):
            parse_tests([text])


@pytest.mark.slow
def test_a_study_gains_and_keeps_its_conditions(tmp_path, monkeypatch):
    project, played, evaluate = tmp_path / "project", [], out_of_distribution.evaluate
    project.mkdir()
    (project / "study.toml").write_text(STUDY)
    assert not metaopt.study(project / "study.toml", project / "out", episodes=2000).test_scores

    monkeypatch.setattr(runner, "train", lambda *_: pytest.fail("It was trained again."))
    monkeypatch.setattr(findings, "ScoredRun", lambda *_: pytest.fail("It was measured again."))
    monkeypatch.setattr(
        out_of_distribution, "evaluate", lambda *a, **k: played.append(k) or evaluate(*a, **k)
    )
    (project / "mine.py").write_text(TASK.format(6))
    tests = '[tests.long]\nhorizon = 6\n[tests.mine]\ntask = "mine.py:make"'
    (project / "study.toml").write_text(f"{STUDY}\n{tests}")
    first = metaopt.study(project / "study.toml", project / "out", episodes=2000)
    assert first.test_scores["long"][0].estimate.iqm == first.test_scores["mine"][0].estimate.iqm

    moved, played[:] = project.rename(tmp_path / "moved"), []
    (moved / "mine.py").write_text(TASK.format("1 + 2"))
    edited = metaopt.report(moved / "out", episodes=2000)
    assert edited.runs[0].findings.tests["mine"].horizon == 3 and len(played) == 1
    before, after = (x.to_json()["runs"][0]["tests"]["long"] for x in (first, edited))
    assert before == after

    (moved / "mine.py").rename(tmp_path / "mine.py")
    without = metaopt.report(moved / "out", episodes=2000)
    assert list(without.test_scores) == ["long"]
    assert "mine.py" in without.to_json()["runs"][0]["left_out"][0]
    assert "mine" in metaopt.report(moved / "out", episodes=2000, files=tmp_path).test_scores
