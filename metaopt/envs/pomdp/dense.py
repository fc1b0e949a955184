"""Build a POMDP from dense tables, which may come from a JSON or NPZ file."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs import tables
from metaopt.envs.pomdp import model
from metaopt.envs.pomdp.model import Pomdp, Rows

_KEYS = ("transitions", "observations", "rewards", "discount", "start")


def from_tables(
    transitions: Any, observations: Any, rewards: Any, discount: float, start: Any = None
) -> Pomdp:
    """Check a POMDP's tables. Axes run in the order in which things happen: s, a, s′, o.

    Args:
        transitions: [s, a, s′].
        observations: [a, s′, o], or [s′, o] where the action does not matter.
        rewards: [s], [s, a], [s, a, s′] or [s, a, s′, o].
        discount: From 0 to 1.
        start: [s]. By default it is uniform.

    Returns:
        The model. Rows that miss a sum of 1 by rounding are rescaled.

    Example:
        >>> from_tables([[[1, 0]], [[0, 1]]], [[0.8, 0.2], [0.2, 0.8]], [0, 1], 0.9)
        Pomdp(2 states, 1 actions, 2 observations, discount 0.9)
    """
    checks.fraction(discount=discount)
    transitions = _numbers("transitions", transitions)
    if transitions.ndim != 3 or transitions.shape[0] != transitions.shape[2]:
        raise UsageError(
            f"transitions must have the shape [states, actions, states], got "
            f"{list(transitions.shape)}. If the actions come first, use .transpose(1, 0, 2)."
        )
    states, actions, _ = transitions.shape
    observations = _numbers("observations", observations)
    _check_shape("observations", observations, (actions, states, None), (states, None))
    symbols = observations.shape[-1]
    model.check_counts(states=states, actions=actions, observations=symbols)
    model.check_entries("observations", actions, states, symbols)
    rewards = _numbers("rewards", rewards, model.MAX_REWARD)
    full = states, actions, states, symbols
    _check_shape("rewards", rewards, *(full[:axes] for axes in (1, 2, 3, 4)))
    start = np.full(states, 1 / states) if start is None else _numbers("start", start)
    _check_shape("start", start, (states,))

    matrix = sparse.csr_array(_distributions("transitions", transitions).reshape(-1, states))
    rows = Rows.of("transitions", matrix, states, actions)
    observations = np.broadcast_to(
        _distributions("observations", observations), (actions, states, symbols)
    )
    rewards = rewards.reshape(rewards.shape + (1,) * (4 - rewards.ndim))
    rewards = np.broadcast_to(rewards, (states, actions, *rewards.shape[2:]))
    if rewards.shape[2] > 1:
        rewards = np.take_along_axis(rewards, rows.columns[..., None], axis=2)
    return Pomdp(rows, observations, rewards, _distributions("start", start), float(discount))


def read(path: Path, discount: float | None = None) -> Pomdp:
    """The POMDP in a JSON or NPZ file, whose keys are the arguments of `from_tables`."""
    replaced = {} if discount is None else {"discount": discount}
    required = [key for key in _KEYS if key not in ("start", *replaced)]
    return from_tables(**tables.read_entries(path, _KEYS, required) | replaced)


def _numbers(name: str, value: Any, limit: float = tables.MAX_MAGNITUDE) -> np.ndarray:
    array = tables.as_array(name, value)
    model.check_entries(name, *array.shape)
    return tables.finite(name, array, limit)


def _check_shape(name: str, array: np.ndarray, *shapes: tuple[int | None, ...]) -> None:
    """Require one of `shapes`. Their last axis may be None, for any number of observations."""
    free = (*array.shape[:-1], None)
    if array.shape not in shapes and free not in shapes:
        wanted = " or ".join(str(list(shape)).replace("None", "observations") for shape in shapes)
        raise UsageError(f"{name} must have the shape {wanted}, got {list(array.shape)}.")


def _distributions(name: str, array: np.ndarray) -> np.ndarray:
    return array / tables.row_sums(name, array)[..., None]
