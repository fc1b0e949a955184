import contextlib
import json
import os
import pty
import subprocess
import sys
import termios

import pytest

import metaopt
from metaopt.cli.common import parse_settings
from metaopt.cli.main import COMMANDS, execute

TRAIN = "--experiment=bernoulli_uniform/fast", "--seeds=2", "--set=steps=1e5"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    return workdir, json.loads(execute("train", [*TRAIN, f"--workdir={workdir}", "--json"]))


def evaluate(workdir, *flags):
    return json.loads(execute("evaluate", [f"--workdir={workdir}", "--json", *flags]))


def test_train_gives_the_gap_of_each_seed_and_a_plot(trained):
    workdir, result = trained
    assert result["steps"] == 39 * 2560
    assert [entry["seed"] for entry in result["seeds"]] == [0, 1]
    for entry in result["seeds"]:
        assert 0 < 10 * entry["gap_stderr"] < entry["gap"] < result["references"]["prior"]["gap"]
    assert (workdir / "summary.png").read_bytes().startswith(b"\x89PNG")
    assert (workdir / "summary.pdf").read_bytes().startswith(b"%PDF")
    assert evaluate(workdir) == result


def test_the_same_command_again_finds_the_run_finished(trained):
    workdir, result = trained
    rows = (workdir / "metrics.jsonl").read_text()
    text = execute("train", [*TRAIN, f"--workdir={workdir}"])
    assert f"{result['seeds'][1]['gap']:.6f}" in text
    assert (workdir / "metrics.jsonl").read_text() == rows


def test_evaluate_takes_an_earlier_step(trained):
    workdir, result = trained
    assert evaluate(workdir, "--step=0")["seeds"][0]["gap"] > 2 * result["seeds"][0]["gap"]


@pytest.mark.slow
def test_evaluate_under_another_prior_shows_both_bayes_agents(trained):
    players = evaluate(trained[0], "--task=bernoulli_skewed", "--set=horizon=30")["references"]
    assert players["optimal"]["gap"] == pytest.approx(0, abs=1e-5)
    assert players["training_optimal"]["gap"] > 0.1
    assert players["training_optimal"]["training_gap"] == pytest.approx(0, abs=1e-5)
    with pytest.raises(metaopt.UsageError, match="observation"):
        evaluate(trained[0], "--task=gaussian_standard")


@pytest.mark.slow
def test_a_control_run_scores_alike_in_gymnasium_and_can_be_filmed(tmp_path):
    short = "--set=steps=2048", "--set=learner.epochs=1", "--set=env.horizon=50"
    execute("train", ["--experiment=hopper/ppo", f"--workdir={tmp_path / 'run'}", *short])
    ours, theirs = (
        evaluate(tmp_path / "run", *flags)["seeds"][0] for flags in ([], ["--gymnasium"])
    )
    error = (ours["return_stderr"] ** 2 + theirs["return_stderr"] ** 2) ** 0.5
    assert ours["return"] == pytest.approx(theirs["return"], abs=4 * error)
    assert 0 < error < 0.1 * ours["return"]
    with pytest.raises(metaopt.UsageError, match=r"\.mp4"):
        evaluate(tmp_path / "run", f"--video={tmp_path / 'film.gif'}")


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_standard_output_only_json(launch, project):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    process = launch("train", "--experiment=own.toml", "--workdir=run", "--json", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # How Linux tells that the other end has closed.
        while piece := os.read(reader, 4096):
            shown += piece
    os.close(reader)
    assert json.loads(process.communicate()[0])["steps"] == 256
    assert "100%|" in shown.decode()


def test_a_mistake_exits_with_its_cause_and_no_traceback(launch, tmp_path):
    process = launch("train", "--experiment=bernouli_uniform/fast", f"--workdir={tmp_path / 'run'}")
    output, errors = process.communicate()
    assert (process.returncode, output) == (2, "")
    assert "Did you mean bernoulli_uniform/fast" in errors and "Traceback" not in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("trian", [], "Did you mean train"),
        ("train", ["--workdir=x"], "--experiment is required"),
        ("train", ["--workdr=x"], "Did you mean --workdir"),
        ("train", ["--seeds=two"], "seeds"),
        ("train", ["pendulum/ppo"], "Unexpected argument"),
        ("train", [*TRAIN, "--workdir=x", "--seeds=0"], "seeds must be"),
        ("train", [*TRAIN, "--workdir=x", "--set=steps"], "path=value"),
        ("train", [*TRAIN, "--workdir=x", "--processes=2"], "need --coordinator"),
        ("evaluate", ["--workdir=x"], "not a run folder"),
    ],
)
def test_mistakes_are_named(command, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(metaopt.UsageError, match=message):
        execute(command, flags)
    assert not list(tmp_path.iterdir())


def test_settings_are_read_as_typed():
    found = parse_settings(["a=1e6", "b=1e-3", "c=true", "d=1,2.5", "e=[1]", "f=gru", "g=a.py:B"])
    assert found == dict(a=10**6, b=0.001, c=True, d=(1, 2.5), e=(1,), f="gru", g="a.py:B")
    assert isinstance(found["a"], int)


def test_list_names_experiments_tasks_and_studies():
    listed = json.loads(execute("list", ["--json"]))
    assert {"bandit_gaussian_narrow/paper", "swimmer/ais_laplace"} <= set(listed["experiments"])
    assert {name.split("/")[0] for name in listed["experiments"]} <= set(listed["tasks"])
    assert listed["studies"]


def test_importing_helping_and_listing_start_nothing():
    program = f"""
import sys, jax
from absl import flags
before = dict(jax.config.values)
import metaopt
for name in metaopt.__all__:
    getattr(metaopt, name)
assert not {{"mujoco", "matplotlib"}} & set(sys.modules)
assert dict(jax.config.values) == before and not flags.FLAGS.is_parsed()
from metaopt.cli.main import execute
execute("list", [])
for command in {list(COMMANDS)}:
    assert "--json" in execute(command, ["--help"])
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
