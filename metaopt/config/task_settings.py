"""The settings that follow the task, unless the user chose them. The discount is one.

They are worked out once, as a run starts, and the run stores the plain values.
"""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from metaopt._utils.checks import UsageError
from metaopt.capabilities import Capabilities
from metaopt.config import endings, idle_settings, settings
from metaopt.config.experiment import Experiment
from metaopt.config.settings import Settings
from metaopt.types import Environment

_LOG = logging.getLogger(__name__)

PATHS = (
    *("learner.discount", "learner.centre_rewards", "learner.clip_rewards"),
    *("learner.transpose_recurrent_kernels", "network.continuation", "network.sees_change"),
    *("learner.unroll_length", "learner.episodes_end_early"),
)
# The options of a task that leave its rewards as they are.
_SAME_TASK = {"env.backend", "env.hide", "env.hide_velocities"}


def for_new_run(experiment: Experiment, env: Environment) -> Experiment:
    """The experiment as it trains on `env`.

    Raises:
        UsageError: It would learn nothing, learn another task, or drop one of the user's settings.
    """
    experiment = replaced(experiment, following(experiment, env))
    learner = vars(experiment.learner)
    if learner.get("centre_rewards") and endings.by_choice(env):
        raise UsageError(
            "learner.centre_rewards would change this task, since the agent's actions may decide "
            "when an episode ends. Set it to false."
        )
    if learner.keys() >= {"prefill", "num_envs", "unroll_length", "gradient_steps"}:
        _require_learning(experiment.steps, learner)
    idle_settings.refuse(experiment, env.spec)
    return experiment


def warn_of_kept(stored: Experiment, env: Environment) -> None:
    """Say where a run that resumes differs from one that would start now."""
    kept = settings.flattened(stored.to_settings())
    for path, value in following(stored, env).items():
        if kept[path] != value:
            message = "This run began with %s = %s, and keeps it. A new one would take %s."
            _LOG.warning(message, path, kept[path], value)


def following(experiment: Experiment, env: Environment) -> Settings:
    """The values that the task asks for, by path."""
    return {
        path: value
        for path, value in _wanted(experiment, env)
        if not experiment.chosen & {path, f"sweep.{path}"}
    }


def replaced(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    for path, value in changes.items():
        part, name = path.split(".")
        config = dataclasses.replace(getattr(experiment, part), **{name: value})
        experiment = dataclasses.replace(experiment, **{part: config})
    return experiment


def _wanted(experiment: Experiment, env: Environment) -> Iterator[tuple[str, Any]]:
    now, chosen = settings.flattened(experiment.to_settings()), experiment.chosen
    # A pinned experiment keeps the numbers that were tuned on its own task.
    other_task = {path for path in chosen if path == "task" or path.startswith("env.")} - _SAME_TASK

    follows = other_task & {"task", "env.discount", "env.path"} and env.spec.states_discount
    if follows and isinstance(now.get("learner.discount"), float):
        yield "learner.discount", float(env.spec.discount) ** now.get("learner.action_repeat", 1)
    if other_task and now.get("learner.clip_rewards"):
        yield "learner.clip_rewards", False
    if (other_task or "learner.optimiser" in chosen) and (
        "learner.transpose_recurrent_kernels" in now and now["learner.optimiser"] != "adam"
    ):
        yield "learner.transpose_recurrent_kernels", True
    if now.get("learner.centre_rewards") and endings.by_choice(env):
        yield "learner.centre_rewards", False
    for path in "network.continuation", "learner.episodes_end_early":
        if now.get(path) is False and endings.by_choice_or_chance(env):
            yield path, True
    if (
        other_task and experiment.kind == "policy_gradient"
    ):  # Each rollout starts its episodes anew.
        yield "learner.unroll_length", max(now["learner.unroll_length"], env.spec.horizon)
    # A memory that only an auxiliary loss trains is slow to learn small differences of positions.
    beside_memory = now.get("network.heads_see_input") and now.get("auxiliary.joint") is False
    if beside_memory and Capabilities(env).hide_velocities:
        yield "network.sees_change", True


def _require_learning(steps: int, learner: Mapping[str, Any]) -> None:
    update = learner["num_envs"] * learner["unroll_length"]
    needed = -(-learner["prefill"] // update) * update
    if steps < needed:
        raise UsageError(
            f"steps ({steps:,}) ends the run within its prefill, before anything is learnt. Set "
            f"steps to at least {needed:,}, or lower learner.prefill ({learner['prefill']:,}), "
            f"which is rounded up to whole updates of {update:,} steps."
        )
