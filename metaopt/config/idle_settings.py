"""The settings that the user changed, and that the others leave with no effect.

Each config class says which of its own are idle. One is refused where the run would not be the one
that the user has in mind. It gets a warning where the task has no use for it, or the user also
switched its part off, as in a grid over memories.
"""

import dataclasses
import logging
from collections.abc import Iterator

from metaopt._utils.checks import UsageError
from metaopt.config.experiment import Experiment
from metaopt.types import BaseConfig, Idle, Spec

_LOG = logging.getLogger(__name__)


def refuse(experiment: Experiment, spec: Spec) -> None:
    for path, why in idle(experiment, spec).items():
        overlooked = why.switch and why.switch not in experiment.chosen
        if why.refused or overlooked or path.startswith("sweep."):
            remedy = f"Set {why.switch} too, or leave it out" if why.switch else "Leave it out"
            raise UsageError(f"{path} would have no effect: {why.reason}. {remedy}.")


def warn(experiment: Experiment, spec: Spec) -> None:
    for path, why in idle(experiment, spec).items():
        _LOG.warning("%s has no effect: %s.", path, why.reason)


def idle(experiment: Experiment, spec: Spec) -> dict[str, Idle]:
    """Each such setting, by its path."""
    defaults = {
        f"{section}.{field.name}": field.default
        for section, config in experiment.configs.items()
        for field in dataclasses.fields(config)
    }
    found = {}
    for section, why in _declared(experiment, spec):
        paths = {name if "." in name else f"{section}.{name}" for name in why.names.split()}
        for path in paths & defaults.keys():
            found[f"sweep.{path}"] = why
            if experiment.flat[path] != defaults[path]:
                found[path] = why
    for path in experiment.sweep:
        found.setdefault(path, Idle(path, f"sweep.{path} sets it for every seed"))
    if "steps" not in experiment.method.takes:
        reason = "the learner takes no `steps`, so its `updates` set the run's length"
        found["steps"] = Idle("steps", reason)
    return {path: why for path, why in sorted(found.items()) if path in experiment.chosen}


def _declared(experiment: Experiment, spec: Spec) -> Iterator[tuple[str, Idle]]:
    for section, config in experiment.configs.items():
        if isinstance(config, BaseConfig):
            yield from ((section, why) for why in config.idle_settings(spec, experiment.sweep))
