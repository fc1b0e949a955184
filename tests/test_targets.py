"""The pinned recipes reach their targets, on seeds that neither tuning nor the records used.

Where every recorded seed meets a target, one fresh seed must meet it too.
"""

import numpy as np
import pytest

import metaopt
from metaopt.evaluation.scores import evaluate
from metaopt.reports.run_report import report_run

pytestmark = [pytest.mark.slow, pytest.mark.learning]

GAPS = {
    **{
        f"{family}_{prior}/fast": 0.002
        for family in ("bernoulli", "categorical")
        for prior in ("uniform", "jeffreys", "skewed")
    },
    "exponential_broad/fast": 0.01,
    "exponential_peaked/fast": 0.01,
    "gaussian_standard/fast": 0.01,
    "gaussian_precise/fast": 0.01,
    "markov_chain/fast": 0.02,
    "regression/fast": 0.25,
    "kalman/fast": 0.05,
    "bernoulli_uniform/paper": 0.02,
    "bandit_bernoulli_uniform/fast": 0.0063,  # The Gittins player's gaps.
    "bandit_bernoulli_skewed/fast": 0.0051,
    "bandit_gaussian_wide/fast": 0.05,
    "bandit_gaussian_narrow/fast": 0.0079,  # The greedy player's.
}


def results(workdir, experiment, seeds, overrides=None):
    overrides = {"seed": 100} | (overrides or {})
    result = evaluate(metaopt.train(experiment, workdir, seeds=seeds, overrides=overrides))
    return [entry.value for entry in result.seeds]


@pytest.mark.parametrize(("experiment", "target"), GAPS.items())
def test_gap(tmp_path, experiment, target):
    assert results(tmp_path, experiment, 1)[0] <= target


@pytest.mark.parametrize("memory", ["gru", "rnn", "window", "transformer", "ssm"])
def test_every_memory_nears_the_optimum(tmp_path, memory):
    assert max(results(tmp_path, "bernoulli_uniform/fast", 2, {"network.memory": memory})) <= 0.05


@pytest.mark.parametrize(
    ("experiment", "overrides", "seeds", "target"),
    [
        ("hopper/ppo", {}, 1, 2000),
        ("hopper/ppo_fast", {}, 1, 2000),
        ("walker2d/ais_fast", {"env.hide_velocities": True, "network.sees_change": True}, 1, 2000),
        ("half_cheetah/ais_pg", {}, 1, 2500),
        ("pendulum/ais", {}, 2, -300),
        ("pendulum/ppo", {}, 2, -300),
    ],
)
def test_mean_return(tmp_path, experiment, overrides, seeds, target):
    assert np.mean(results(tmp_path, experiment, seeds, overrides)) >= target


def test_memory_replaces_hidden_velocities(tmp_path):
    hidden = {"env.hide_velocities": True}
    ais, ppo = (results(tmp_path / name, f"pendulum/{name}", 2, hidden) for name in ("ais", "ppo"))
    assert np.mean(ais) >= -400
    assert min(ais) > max(ppo) + 100


@pytest.mark.parametrize("task", ["bernoulli_uniform", "bandit_bernoulli_uniform"])
def test_training_brings_behaviour_and_structure_near_the_optimal_agents(tmp_path, task):
    metaopt.train(f"{task}/fast", tmp_path)
    found = report_run(tmp_path, episodes=10_000).to_json()
    before, after = found["init"], found["final"]
    assert before["behaviour"] >= 10 * after["behaviour"]
    assert before["opt_to_rnn"]["output"] >= 5 * after["opt_to_rnn"]["output"]
