"""A task's options as people give them, turned into what its factory expects."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._utils.checks import unknown

_ALWAYS_WHOLE = ("horizon", "max_episode_steps", "episode_length")


def takes(factory: Callable[..., Any], option: str) -> bool:
    parameters = inspect.signature(factory).parameters
    return option in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def check_names(task: str, factory: Callable[..., Any], options: Mapping[str, Any]) -> None:
    for option in options:
        if not takes(factory, option):
            raise unknown(f"option of {task}:", option, inspect.signature(factory).parameters)


def normalised(
    factory: Callable[..., Any], options: Mapping[str, Any], *, keep_arrays: bool = False
) -> dict[str, Any]:
    """NumPy values become Python's, 30.0 becomes 30 where an int is wanted, and ~ is expanded.

    With `keep_arrays`, lists and arrays become tuples only where the signature asks for one.
    """
    parameters = inspect.signature(factory).parameters
    result = {}
    for name, value in options.items():
        wanted = {"int"} if name in _ALWAYS_WHOLE else _wanted_types(parameters.get(name))
        is_array = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        wants_tuple = wanted & {"tuple", "Sequence"} and not wanted & {"ndarray", "Array"}
        if keep_arrays and is_array and not wants_tuple:
            result[name] = value
        else:
            result[name] = _plain(value, whole="int" in wanted and "float" not in wanted)
    return result


def _wanted_types(parameter: inspect.Parameter | None) -> set[str]:
    """The names of the types in a parameter's annotation, or else that of its default."""
    if parameter is None:
        return set()
    annotated = parameter.annotation is not parameter.empty
    hint = parameter.annotation if annotated else type(parameter.default)
    return set(re.findall(r"\w+", str(hint)))  # An annotation may be a string.


def _plain(value: Any, *, whole: bool) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) in (list, tuple):
        return tuple(_plain(item, whole=whole) for item in value)
    if isinstance(value, float) and whole and value.is_integer():
        return int(value)
    if isinstance(value, Path):
        return value.expanduser()
    if isinstance(value, str) and value.startswith("~/"):
        return str(Path(value).expanduser())
    return value
