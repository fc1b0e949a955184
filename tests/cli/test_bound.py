import json

import matplotlib.image
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.cli.main import execute
from metaopt.envs.finite.tabular import toy_mdp
from metaopt.training.runner import train

STAY = {"transitions": [[[1, 0]], [[0, 1]]], "rewards": [0, 1], "discount": 0.5}


def bound(*flags):
    return json.loads(execute("bound", [*flags, "--json"]))


def test_toy_has_the_aggregation_at_the_top_level():
    data = bound("--mdp=toy")
    assert list(data["bounds"]) == ["tv", "wasserstein", "mmd"]
    # States 2 and 3 share a memory, and pay 1 and -100.
    assert {found["epsilon"] for found in data["bounds"].values()} == {50.5}
    assert data["best_memoryless"]["true_gap"] == pytest.approx(189.571429 - 100.859524)
    for found in data["bounds"].values():
        assert data["best_memoryless"]["true_gap"] <= data["true_gap"] <= found["bound"]
    assert data["codebook"]["true_gap"] == 0
    text = execute("bound", ["--mdp=toy"])
    assert text.isascii() and "codebook machine" in text and "3.7 does not apply" in text


def test_a_file_says_where_a_bound_is_missing(tmp_path):
    path = tmp_path / "mdp.json"
    path.write_text(json.dumps(STAY | {"kernel": [[1, 1], [1, 1]]}))
    bounds = bound(f"--mdp={path}")["bounds"]
    assert (bounds["tv"]["bound"], bounds["mmd"]["bound"], bounds["mmd"]["kappa"]) == (
        0,
        None,
        None,
    )
    text = execute("bound", [f"--mdp={path}"])
    assert text.isascii() and "no bound for MMD" in text and "state itself" in text

    path.write_text(json.dumps(STAY | {"features": [0, 0]}))
    assert bound(f"--mdp={path}")["bounds"]["tv"]["bound"] == 2
    assert "state itself" not in execute("bound", [f"--mdp={path}"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give either"),
        (["--mdp=toy", "--workdir=run"], "Give either"),
        (["--mdp=tyo"], "no MDP file at tyo"),
        (["--mdp=toy", "--memories=4"], "goes with --workdir"),
        (["--workdir=absent"], "not a run folder"),
    ],
)
def test_mistakes(flags, message):
    with pytest.raises(UsageError, match=message):
        bound(*flags)


@pytest.mark.slow
def test_a_run_on_a_users_file_is_certified(tmp_path):
    toy, run = toy_mdp(), tmp_path / "run"
    np.savez(tmp_path / "mdp.npz", transitions=toy.transitions, rewards=toy.rewards, discount=0.8)
    settings = {"task": "finite_mdp", "env.path": str(tmp_path / "mdp.npz"), "steps": 2048}
    train("toy/ais", run, overrides=settings | {"log.snapshots": 1})
    data = bound(f"--workdir={run}", "--memories=3", "--episodes=64")
    assert data == json.loads((run / "certificate/certificate.json").read_text())
    assert data["trivial_bound"] == pytest.approx(101 / 0.2)
    rows = data["checkpoints"]
    assert (rows[0]["step"], rows[-1]["step"]) == (0, 2048)
    for row in rows:  # Three memories cannot tell four states apart.
        assert all(row["true_gap"] <= found["bound"] > 0 for found in row["bounds"].values())
    uniform = toy_mdp(discount=0.8).policy_values(np.full((4, 3), 1 / 3))
    untrained = (toy_mdp(discount=0.8).optimal_values - uniform).max()
    assert rows[0]["quantised_actor_gap"] == pytest.approx(untrained, rel=0.02)
    assert matplotlib.image.imread(run / "certificate/certificate.png").std() > 0


@pytest.mark.slow
def test_training_on_toy_earns_a_certificate_of_zero(tmp_path):
    train("toy/ais", tmp_path)
    first, *_, last = bound(f"--workdir={tmp_path}")["checkpoints"]
    assert last["bounds"]["tv"]["bound"] == last["true_gap"] == 0
    assert last["actor_gap"] < 1 < 100 < first["actor_gap"]
