"""The memory benchmarks share one learner and its settings, and reach their targets."""

import numpy as np
import pytest

import metaopt
from metaopt.config.catalogue import load_experiment
from metaopt.evaluation.scores import evaluate
from metaopt.training.study import load_study
from results import benchmark_tables, records

MAY_DIFFER = {"learner.unroll_length", "learner.discount", "learner.trace_decay"}


def test_only_the_network_the_budget_the_sequence_and_the_span_of_credit_differ():
    tasks = {member.experiment.task for member in load_study("benchmark_recipes").members}
    shared = load_experiment("repeat_first/fast").flat
    for task in tasks | {"rock_sample"}:
        flat = load_experiment(f"{task}/fast").flat
        paths = {path for path in flat | shared if path.startswith(("learner", "auxiliary"))}
        differing = {path for path in paths if flat.get(path) != shared.get(path)}
        assert differing <= MAY_DIFFER, task


@pytest.mark.parametrize(
    ("task", "options", "steps_to_answer"),
    [
        ("repeat_first", {"level": "hard"}, 831),
        ("autoencode", {"decks": 4}, 415),
        ("passive_t_maze", {"length": 1500}, 1501),
        ("t_maze", {"length": 80}, 82),
    ],
)
def test_the_gradient_reaches_the_cue_at_any_size(task, options, steps_to_answer):
    learner = metaopt.make_learner(f"{task}/fast", {"env": options})
    assert learner.unroll_length == learner.env.spec.horizon >= steps_to_answer


def test_another_memory_leaves_out_the_recipes_settings_for_its_own_but_not_the_users():
    assert load_experiment("repeat_first/fast", {"network.memory": "gru"}).network.memory == "gru"
    kept = load_experiment("repeat_first/fast", {"network.memory": "aggregate"})
    assert kept.network.pooling == "max"
    with pytest.raises(metaopt.UsageError, match="pooling"):
        load_experiment("repeat_first/fast", {"network": {"memory": "gru", "pooling": "max"}})


def test_the_recorded_seeds_reach_their_targets():
    found = {
        (member.experiment.task, *member.grid.values()): np.median(benchmark_tables.returns(record))
        for member, record in records.records("benchmark_recipes")
    }
    held = found.keys() & benchmark_tables.TARGETS.keys()
    assert held and not {run for run in held if found[run] < benchmark_tables.TARGETS[run]}


def test_the_recorded_seeds_of_rock_sample_beat_the_published_agents():
    (fast,) = (x for member, x in records.records("rock_sample") if not member.experiment.auxiliary)
    assert np.median(benchmark_tables.returns(fast)) >= 20


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(("task", "size"), benchmark_tables.TARGETS)
def test_a_fresh_seed_reaches_the_target(tmp_path, task, size):
    options = {"level" if isinstance(size, str) else "length": size}
    run = metaopt.train(f"{task}/fast", tmp_path, overrides={"env": options, "seed": 10})
    (earned,) = benchmark_tables.returns({"results": evaluate(run).to_json()})
    assert earned >= benchmark_tables.TARGETS[task, size]
