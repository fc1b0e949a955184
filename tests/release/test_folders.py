"""What earlier releases stored opens, scores and resumes as it did there."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

import metaopt

pytestmark = pytest.mark.cpu
RUNS = {
    "format_1": "supervised ppo_ais",
    "format_2": "supervised impala q_lambda ppo_ais own_learner own_parts",
}
# Format 2 has these learners too, and two runs show that the Orbax checkpoints are read.
LONG_RUNS = [("format_1", name) for name in ("impala", "varibad", "dreamer")]
# The baselines and the multi-timescale learners.
LONG_RUNS += [
    ("format_2", name)
    for name in ("deepmdp", "planet", "dreamer", "varibad", "policy_gradient", "actor_critic")
]
COMMANDS = {
    "train": "train --experiment=supervised.toml --workdir=new --seeds=2 --set=seed=2",
    "evaluate_shifted": "evaluate --workdir=finished/supervised --episodes=64 --step=80"
    " --task=bernoulli_skewed --set=horizon=5",
    "solve_prediction": "solve --task=bernoulli_jeffreys --set=horizon=5",
    "solve_own_task": "solve --task=my_task.py:make --set=lean=20 --episodes=64",
    "solve_bandit": "solve --task=bandit_bernoulli_uniform --set=horizon=5",
    "gittins_index": "gittins --family=bernoulli --state=1.5,2 --discount=0.5",
    "gittins_table": "gittins --family=gaussian --size=3 --discount=0.5",
    "bound_file": "bound --mdp=machine.json",
    "bound_toy": "bound --mdp=toy",
    "report_study": "report --workdir=finished/study --episodes=64",
}
LONG_COMMANDS = {
    "report_run": "report --workdir=finished/supervised --episodes=64 --output=one",
    "report_comparison": "report --workdir=finished/ppo_ais --workdir=interrupted/ppo_ais"
    " --episodes=64 --output=two",
    "evaluate_gymnasium": "evaluate --workdir=finished/ppo_ais --episodes=2 --gymnasium"
    " --video=play.mp4",
    "bound_run": "bound --workdir=finished/finite --memories=4 --episodes=16",
}
PROSE = {"left_out", "method", "note", "notes", "report"}
# Fitting a network and clustering magnify rounding errors, and the releases' intervals over seeds
# were too narrow. So of these only the keys are checked.
UNPINNED = {"rnn_to_opt", "opt_to_rnn", "points", "checkpoints", "low", "high"}


def assert_covers(now, then, place="", values=True):
    """Everything in `then` is in `now`, to within rounding. Keys and names may be added."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{place}.{key} is gone"
            if key not in PROSE:
                assert_covers(now[key], value, f"{place}.{key}", values and key not in UNPINNED)
    elif isinstance(then, list) and then and all(isinstance(name, str) for name in then):
        assert set(then) <= set(now), f"{place} lost {set(then) - set(now)}"
    elif isinstance(then, list):
        assert len(now) == len(then), f"{place} has {len(now)} entries, not {len(then)}"
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_covers(*pair, f"{place}[{index}]", values)
    elif place.endswith(".gap_upper"):  # It left out the losses after a truncation.
        assert now >= then * (1 - 2e-3), f"{place}: {now}, below {then}"
    elif place.endswith(".optimum") and then == "exact":  # It was said of truncated gaps too.
        assert now in ("exact", "bounded"), f"{place}: {now!r}"
    elif values and isinstance(then, float):
        assert math.isclose(now, then, rel_tol=2e-3, abs_tol=2e-5), f"{place}: {now}, not {then}"
    elif isinstance(then, str) and then.startswith("/project/"):  # Where it was trained.
        assert now.endswith(then.removeprefix("/project/")), f"{place}: {now!r}, not {then!r}"
    elif values and then is not None:
        assert now == then, f"{place}: {now!r}, not {then!r}"


def answer(name):
    return json.loads(Path("answers", f"{name}.json").read_text(encoding="utf-8"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "__pycache__" not in path.parts}


def parameters(snapshot):
    """The bias of attention's keys has no effect, so Adam moves it by rounding errors alone."""
    with np.load(snapshot) as arrays:
        parts = dict(sorted(arrays.items()))
    if (bias := parts.get("trunk-params-memory-query_key_value-bias")) is not None:
        np.split(bias, 3, axis=-1)[1][:] = 0
    return np.concatenate([part.ravel() for part in parts.values()])


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_ends_alike(folder, finished):
    """Rounding may differ between CPUs, but a lost optimiser, buffer or key changes far more."""
    snapshots = sorted((finished / "snapshots").glob("*.npz"), key=lambda path: int(path.stem))
    assert {path.name for path in (folder / "snapshots").iterdir()} == {p.name for p in snapshots}
    before, after = map(parameters, snapshots[-2:])
    error = parameters(folder / "snapshots" / snapshots[-1].name) - after
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(after - before)
    assert_covers(rows(folder), rows(finished), "metrics")


@pytest.mark.parametrize(
    ("archive", "name"),
    [(archive, name) for archive in RUNS for name in RUNS[archive].split()]
    + [pytest.param(*run, marks=pytest.mark.slow) for run in LONG_RUNS],
)
def test_a_run_is_scored_and_resumed(unpack, command, archive, name):
    unpack(archive)
    interrupted, finished = Path("interrupted", name), Path("finished", name)
    stored = contents(finished), contents(interrupted)
    for folder in interrupted, finished:
        found = command(f"evaluate --workdir={folder} --episodes=64")
        assert_covers(found, answer(f"evaluate_{folder.parent}_{name}"))
    assert (contents(finished), contents(interrupted)) == stored
    assert metaopt.train(f"{name}.toml", finished).finished
    changed = {path.name for path, _ in contents(finished).items() ^ stored[0].items()}
    assert changed <= {"run.json"}  # It notes where the user's files are now.

    assert metaopt.train(f"{name}.toml", interrupted).finished
    assert_ends_alike(interrupted, finished)


@pytest.mark.parametrize(
    ("archive", "flags"), [("format_1", "--seeds=2 --set=steps=160"), ("format_2", "")]
)
def test_a_study_is_resumed(unpack, command, archive, flags):
    """Of its three runs, one is finished, one was interrupted and one has not begun."""
    unpack(archive)
    interrupted, finished = Path("interrupted/study"), Path("finished/study")
    found = command(f"study --name=study.toml --workdir={interrupted} --episodes=64 {flags}")
    assert_covers(found, answer("study"))
    runs = list((finished / "runs").iterdir())
    assert len(runs) == 3
    for run in runs:
        assert_ends_alike(interrupted / "runs" / run.name, run)
    with (interrupted / "results.csv").open() as now, (finished / "results.csv").open() as then:
        assert set(next(csv.reader(then))) <= set(next(csv.reader(now)))


@pytest.mark.parametrize(
    "name", [*COMMANDS, *(pytest.param(name, marks=pytest.mark.slow) for name in LONG_COMMANDS)]
)
def test_a_command_gives_the_same_json(unpack, command, name):
    unpack("format_1")
    assert_covers(command((COMMANDS | LONG_COMMANDS)[name]), answer(name))
