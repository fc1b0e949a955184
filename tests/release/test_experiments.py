"""The command that began a run of any of the release's built-in experiments still resumes it."""

import gzip
import json
from pathlib import Path

from metaopt.config import catalogue, settings
from metaopt.config.experiment import Experiment
from metaopt.runs import migrations

REMOVED = {"pendulum/dreamer_small", "pendulum/varibad_small"}  # CHANGELOG.md has the step.


def test_each_recipe_with_its_pins_is_the_released_one():
    lines = gzip.decompress(Path(__file__).with_name("experiments.jsonl.gz").read_bytes())
    released = {stored["name"]: stored for stored in map(json.loads, lines.splitlines())}
    assert released.keys() - set(catalogue.experiment_names()) == REMOVED
    for name in sorted(released.keys() - REMOVED):
        kept = migrations.pins(released[name], 2)
        wanted = Experiment.from_settings(settings.merged(released[name], kept))
        assert migrations.keeping(catalogue.load_experiment(name), kept).flat == wanted.flat, name
