"""The manual's figures of merit are the stored ones, and those are of today's pinned studies."""

import numpy as np
import pytest

from benchmarks.sides import calibration, ours
from metaopt.config import catalogue
from metaopt.config.experiment import Experiment
from results import records, render


@pytest.mark.parametrize("page", render.PAGES, ids=lambda page: page.name)
def test_generated_tables_are_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert render.with_tables(text) == text, "Run: python -m results.render"


def test_each_record_is_a_finished_run_of_a_pinned_experiment():
    found = [pair for study in catalogue.study_names() for pair in records.records(study)]
    assert len(found) == len(list(records.FOLDER.glob("*/*.json"))) > 0
    for member, record in found:
        assert Experiment.from_settings(record["experiment"]) == member.experiment, member.folder
        results = record["results"]
        assert results["steps"] == results["total_steps"]
        assert [seed["seed"] for seed in results["seeds"]] == list(member.experiment.seed_numbers)


FAST_RETURNS = {  # The least mean of ais_fast, and of ppo_fast.
    "half_cheetah": (6500, 5000),
    "hopper": (3200, 3000),
    "walker2d": (4500, 4000),
    "ant": (3500, 3500),
    "humanoid": (3500, 1800),
    "swimmer": (200, 200),
}


def test_the_recorded_control_runs_reach_their_targets():
    """They take hours to train again, so tests/test_targets.py trains only a few."""
    means = {(x.experiment.task, x.label): x.values.mean() for x in records.groups("control_fast")}
    for task, targets in FAST_RETURNS.items():
        for recipe, target in zip(("ais_fast", "ppo_fast"), targets, strict=True):
            assert means[task, recipe] >= target, (task, recipe)


def test_the_recorded_runs_of_ais_fast_do_without_velocities():
    runs = [x for x in records.groups("control_ablations") if x.label == "ais_fast"]
    means = {x.experiment.task: x.values.mean() for x in runs}
    assert means["half_cheetah"] >= 6000 and means["walker2d"] >= 2500


def test_both_sides_of_the_gittins_benchmark_agree_to_its_stated_error():
    np.testing.assert_allclose(
        calibration.indices(30, 0.95), ours.gittins_indices(30, 0.95), rtol=0, atol=1e-5
    )
