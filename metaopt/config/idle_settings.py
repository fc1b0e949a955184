"""The settings that the user changed, and that the others leave with no effect.

One is refused where the run would not be the one that the user has in mind. It gets a warning where
the task has no use for it, or the user also switched its part off, as in a grid over memories.
"""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from metaopt import types
from metaopt._utils.checks import UsageError
from metaopt.config.experiment import Experiment
from metaopt.learners import optimiser
from metaopt.types import Spec

_LOG = logging.getLogger(__name__)


class Idle(NamedTuple):
    """Why some settings have no effect.

    Attributes:
        names: The settings, apart by spaces.
        switch: The setting that would give them one. Unless the user chose it, they are refused.
        refused: They are refused whatever the user chose.
    """

    names: str
    reason: str
    switch: str | None = None
    refused: bool = False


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
    found = {}
    for part, rules in (("network", _network), ("learner", _learner), ("auxiliary", _auxiliary)):
        config = getattr(experiment, part)
        if not type(config).__module__.startswith("metaopt."):
            continue  # What a user's own class does with its settings is not known here.
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        for why in rules(vars(config), experiment, spec):
            for name in defaults.keys() & why.names.split():
                found[f"sweep.{part}.{name}"] = why
                if getattr(config, name) != defaults[name]:
                    found[f"{part}.{name}"] = why
    for path in experiment.sweep:
        found.setdefault(path, Idle(path, f"sweep.{path} sets it for every seed"))
    if "steps" not in experiment.method.takes:
        reason = "the learner takes no `steps`, so its `updates` set the run's length"
        found["steps"] = Idle("steps", reason)
    return {path: why for path, why in sorted(found.items()) if path in experiment.chosen}


def _step_sizes(experiment: Experiment) -> Iterator[Idle]:
    method = vars(experiment.learner).get("optimiser", optimiser.ADAM)
    if "transpose_recurrent_kernels" in vars(experiment.learner) and optimiser.is_finished(method):
        yield Idle(
            "learning_rate schedule decay_updates actor_learning_rate critic_learning_rate "
            "value_learning_rate vae_learning_rate",
            "learner.optimiser is a finished transformation with a step size of its own, where it "
            "could be a function from the learning rate to one",
            refused=True,
        )


def _shows_nothing(spec: Spec) -> bool:
    return isinstance(spec.observation, types.Box) and 0 in spec.observation.shape


def _network(network: dict[str, Any], experiment: Experiment, spec: Spec) -> Iterator[Idle]:
    memory = network.get("memory")
    layers = network.get("encoder_layers", 1) + network.get("decoder_layers", 1)
    if memory not in ("window", "transformer"):
        yield Idle(
            "window", "only the window and transformer memories have a window", "network.memory"
        )
    if network.get("head_layers") == 0:
        yield Idle("head_width", "network.head_layers is 0")
    if memory == "none" and not layers:
        yield Idle(
            "width critic_memory heads_see_input", "the network has no memory, encoder or decoder"
        )
    if memory in ("lstm", "gru", "rnn", "none") and not layers + network["head_layers"]:
        yield Idle("activation", "the network has no encoder, decoder or head layers")
    if spec.forecast or not isinstance(spec.action, types.Box):
        yield Idle("initial_std scale_actions", "it applies only to continuous actions")
    if _shows_nothing(spec) or not isinstance(spec.observation, types.Box):
        yield Idle("normalise_observations", "it applies only to continuous observations")
    if _shows_nothing(spec):
        yield Idle("sees_change", "this task has no observation")
    if spec.forecast:
        yield Idle("sees_action sees_reward", "a prediction task has no actions or rewards")
    if experiment.kind in ("supervised", "policy_gradient"):
        yield Idle("critic_memory", "this learner has no critic")
    if spec.hides_reward:
        yield Idle("sees_reward", "this task hides its rewards from the agent", refused=True)


def _learner(learner: dict[str, Any], experiment: Experiment, spec: Spec) -> Iterator[Idle]:
    yield from _step_sizes(experiment)
    if learner.get("unroll_length") == 1 and "horizon" not in learner:
        yield Idle("gae_lambda trace_decay", "learner.unroll_length is 1")
    if learner.get("epochs") == 1:
        yield Idle("target_kl", "learner.epochs is 1, so there is no later epoch to skip")
        if "clip" in learner and (
            learner["minibatch_size"] == learner["num_envs"] * learner["unroll_length"]
        ):
            yield Idle(
                "clip", "each rollout gets one gradient step, at which the policy has not moved"
            )
    if learner.get("optimiser", "adam") != "adam":
        yield Idle("adam_epsilon", "learner.optimiser is not adam", "learner.optimiser")
    if learner.get("optimiser") == "adam":
        yield Idle("transpose_recurrent_kernels", "Adam treats every entry of a matrix alike")
    if _shows_nothing(spec):
        yield Idle("state_weight", "this task has no observation to decode")


def _auxiliary(loss: dict[str, Any], experiment: Experiment, spec: Spec) -> Iterator[Idle]:
    yield from _step_sizes(experiment)
    if "transition_loss" not in loss:
        return
    of_transitions = (
        "transition_loss components bandwidth predict_change standardise_change per_dimension"
    )
    if loss["transition_loss"] not in ("gaussian", "laplace"):
        yield Idle(
            "bandwidth",
            "only the gaussian and laplace transition losses have a bandwidth",
            "auxiliary.transition_loss",
        )
    else:
        yield Idle("per_dimension", "this kernel already scales its bandwidth with the dimension")
    if isinstance(spec.observation, types.Discrete):
        yield Idle("components per_dimension", "it applies only to continuous observations")
    if not loss["predict_change"]:
        yield Idle(
            "standardise_change", "auxiliary.predict_change is false", "auxiliary.predict_change"
        )
    if not loss["joint"]:
        yield Idle("separate_clipping", "auxiliary.joint is false", "auxiliary.joint")
    if loss["reward_weight"] == 1 and "auxiliary.reward_weight" not in experiment.sweep:
        yield Idle(
            of_transitions, "auxiliary.reward_weight is 1, which leaves none for transitions"
        )
    if _shows_nothing(spec):
        yield Idle(of_transitions, "this task has no observation to predict")
