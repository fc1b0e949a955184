"""Warn of each setting that the user changed, and that the others leave with no effect."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from metaopt import types
from metaopt.training.experiment import Experiment
from metaopt.types import Spec

_LOG = logging.getLogger(__name__)

_Idle = Iterator[tuple[str, str]]  # The names of settings, apart by spaces, and the reason.


def warn(experiment: Experiment, spec: Spec) -> None:
    for path, reason in idle(experiment, spec).items():
        _LOG.warning("%s has no effect: %s.", path, reason)


def idle(experiment: Experiment, spec: Spec) -> dict[str, str]:
    """Why each such setting has no effect, by its path."""
    reasons = {}
    for part, rules in (("network", _network), ("learner", _learner), ("auxiliary", _auxiliary)):
        config = getattr(experiment, part)
        if not type(config).__module__.startswith(("metaopt.learners", "metaopt.networks")):
            continue  # What a user's own class does with its settings is not known here.
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        for names, reason in rules(vars(config), experiment, spec):
            for name in defaults.keys() & names.split():
                reasons[f"sweep.{part}.{name}"] = reason
                if getattr(config, name) != defaults[name]:
                    reasons[f"{part}.{name}"] = reason
    for path in experiment.sweep:
        reasons.setdefault(path, f"sweep.{path} sets it for every seed")
    if "steps" not in experiment.method.takes:
        reasons["steps"] = "the learner takes no `steps`, so its `updates` set the run's length"
    return {path: reason for path, reason in sorted(reasons.items()) if path in experiment.chosen}


def _shows_nothing(spec: Spec) -> bool:
    return isinstance(spec.observation, types.Box) and 0 in spec.observation.shape


def _network(network: dict[str, Any], experiment: Experiment, spec: Spec) -> _Idle:
    memory = network.get("memory")
    layers = network.get("encoder_layers", 1) + network.get("decoder_layers", 1)
    if memory not in ("window", "transformer"):
        yield "window", "only the window and transformer memories have a window"
    if network.get("head_layers") == 0:
        yield "head_width", "network.head_layers is 0"
    if memory == "none" and not layers:
        yield "width critic_memory heads_see_input", "the network has no memory, encoder or decoder"
    if memory in ("lstm", "gru", "rnn", "none") and not layers + network["head_layers"]:
        yield "activation", "the network has no encoder, decoder or head layers"
    if spec.forecast or not isinstance(spec.action, types.Box):
        yield "initial_std scale_actions", "it applies only to continuous actions"
    if _shows_nothing(spec) or not isinstance(spec.observation, types.Box):
        yield "normalise_observations", "it applies only to continuous observations"
    if _shows_nothing(spec):
        yield "sees_change", "this task has no observation"
    if spec.forecast:
        yield "sees_action sees_reward", "a prediction task has no actions or rewards"
    if experiment.kind in ("supervised", "policy_gradient"):
        yield "critic_memory", "this learner has no critic"
    if spec.hides_reward:
        yield "sees_reward", "this task hides its rewards from the agent"


def _learner(learner: dict[str, Any], experiment: Experiment, spec: Spec) -> _Idle:
    if learner.get("unroll_length") == 1 and "horizon" not in learner:
        yield "gae_lambda trace_decay", "learner.unroll_length is 1"
    if learner.get("epochs") == 1:
        yield "target_kl", "learner.epochs is 1, so there is no later epoch to skip"
        if "clip" in learner and (
            learner["minibatch_size"] == learner["num_envs"] * learner["unroll_length"]
        ):
            yield "clip", "each rollout gets one gradient step, at which the policy has not moved"
    if learner.get("optimiser", "adam") != "adam":
        yield "adam_epsilon", "learner.optimiser is not adam"
    if _shows_nothing(spec):
        yield "state_weight", "this task has no observation to decode"


def _auxiliary(loss: dict[str, Any], experiment: Experiment, spec: Spec) -> _Idle:
    if "transition_loss" not in loss:
        return
    of_transitions = (
        "transition_loss components bandwidth predict_change standardise_change per_dimension"
    )
    if loss["transition_loss"] not in ("gaussian", "laplace"):
        yield "bandwidth", "only the gaussian and laplace transition losses have a bandwidth"
    else:
        yield "per_dimension", "this kernel already scales its bandwidth with the dimension"
    if isinstance(spec.observation, types.Discrete):
        yield "components per_dimension", "it applies only to continuous observations"
    if not loss["predict_change"]:
        yield "standardise_change", "auxiliary.predict_change is false"
    if not loss["joint"]:
        yield "separate_clipping", "auxiliary.joint is false"
    if loss["reward_weight"] == 1 and "auxiliary.reward_weight" not in experiment.sweep:
        yield of_transitions, "auxiliary.reward_weight is 1, which leaves none for transitions"
    if _shows_nothing(spec):
        yield of_transitions, "this task has no observation to predict"
