"""An MDP with its abstraction and approximator, as a file gives them."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from metaopt._utils.checks import UsageError
from metaopt._utils.files import user_file
from metaopt.bounds.abstractions import Abstraction, Approximator, fit, window
from metaopt.envs import tables
from metaopt.envs.finite_mdp import FiniteMDP, read_mdp


class Problem(NamedTuple):
    """The arguments of `certify`."""

    mdp: FiniteMDP
    abstraction: Abstraction
    approximator: Approximator


def load_problem(path: str | Path) -> Problem:
    """Read the three arguments of `certify` from a JSON or NPZ file.

    The abstraction defaults to the identity, and r̂ and P̂ to a fit.
    """
    with user_file("MDP file", path) as file:
        mdp, entries = read_mdp(file)
        abstraction = _abstraction(mdp, entries)
        fitted = fit(mdp, abstraction)
        axes = ("memories", abstraction.memories), ("actions", mdp.actions), ("states", mdp.states)
        rewards = entries.get("approximate_rewards", fitted.rewards)
        transitions = entries.get("approximate_transitions", fitted.transitions)
        approximator = Approximator(
            rewards=tables.reals("approximate_rewards", rewards, axes[:2]),
            transitions=tables.distributions("approximate_transitions", transitions, axes),
        )
    return Problem(mdp, abstraction, approximator)


def _abstraction(mdp: FiniteMDP, entries: dict[str, Any]) -> Abstraction:
    machine = {key: entries[key] for key in ("first_memory", "update") if key in entries}
    if machine and entries.keys() & {"features", "window"}:
        raise UsageError("Give features (and window), or first_memory and update, but not both.")
    if len(machine) == 1:
        raise UsageError("first_memory and update go together, and one of them is missing.")
    if machine:
        return Abstraction(**machine, memory_metric=entries.get("memory_metric"))
    length = entries.get("window", 1)
    length = int(length) if isinstance(length, float) and length.is_integer() else length
    abstraction = window(mdp, entries.get("features", range(mdp.states)), length)
    return dataclasses.replace(abstraction, memory_metric=entries.get("memory_metric"))
