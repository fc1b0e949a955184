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
from metaopt.networks.config import NetworkConfig
from metaopt.types import BaseConfig, Box, Idle, Spec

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
        if isinstance(config, NetworkConfig):
            yield from ((section, why) for why in _of_network(config, spec))
        elif isinstance(config, BaseConfig):
            yield from ((section, why) for why in config.idle_settings(spec, experiment.sweep))


def _of_network(network: NetworkConfig, spec: Spec) -> Iterator[Idle]:
    layers = network.encoder_layers + network.decoder_layers
    if network.memory not in ("window", "transformer"):
        reason = "only the window and transformer memories have a window"
        yield Idle("window", reason, "network.memory")
    if network.head_layers == 0:
        yield Idle("head_width", "network.head_layers is 0")
    if network.memory == "none" and not layers:
        reason = "the network has no memory, encoder or decoder"
        yield Idle("width critic_memory heads_see_input", reason)
    if network.memory in ("lstm", "gru", "rnn", "none") and not layers + network.head_layers:
        yield Idle("activation", "the network has no encoder, decoder or head layers")
    if spec.forecast or not isinstance(spec.action, Box):
        yield Idle("initial_std scale_actions", "it applies only to continuous actions")
    if not spec.shows_observations or not isinstance(spec.observation, Box):
        yield Idle("normalise_observations", "it applies only to continuous observations")
    if not spec.shows_observations:
        yield Idle("sees_change", "this task has no observation")
    if spec.forecast:
        yield Idle("sees_action sees_reward", "a prediction task has no actions or rewards")
    if spec.hides_reward:
        yield Idle("sees_reward", "this task hides its rewards from the agent", refused=True)
