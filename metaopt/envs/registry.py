"""Build a task from its name: a built-in one, another library's, or a user's."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from metaopt._utils import plugins
from metaopt._utils.checks import UsageError, unknown
from metaopt._utils.extras import require
from metaopt.envs.tasks import built_in_factory, task_names
from metaopt.envs.validation import check_environment
from metaopt.types import Environment

# Each of these modules has `make(name, **options)`, reached as `PREFIX:NAME`.
_ADAPTERS = ("gymnasium", "gymnax", "brax", "playground")
_ALWAYS_WHOLE = ("horizon", "max_episode_steps", "episode_length")


def make_env(name: Any, /, **options: Any) -> Environment:
    """Build a task.

    Args:
        name: A name that `metaopt list` shows; another library's environment, as
            `gymnasium:ID`, `gymnax:NAME`, `brax:NAME` or `playground:NAME`; a function that
            returns an environment, or its place as `file.py:function` or `module:function`; or
            an environment itself. An environment is one of ours or a `gymnasium.Env`.
        **options: The task's own settings, such as `horizon`. A Gymnasium environment also
            takes `hide`, the entries of its observation that the agent does not see.

    Returns:
        An environment with `spec`, `reset` and `step`.

    Example:
        >>> make_env("bernoulli_uniform", horizon=30).spec.horizon
        30
    """
    if not isinstance(name, str | os.PathLike):
        is_factory = inspect.isclass(name) or (callable(name) and not hasattr(name, "step"))
        if is_factory:
            return _from_factory(getattr(name, "__name__", repr(name)), name, options)
        return _from_object(name, options)
    name = os.path.expanduser(name)  # noqa: PTH111  Most names are no paths, and must stay intact.
    prefix, _, rest = name.partition(":")
    if rest and prefix in _ADAPTERS:
        make = _adapter(prefix).make
        return make(rest, **_converted(make, options, keep_arrays=True))
    if plugins.is_reference(name):
        return _from_factory(name, plugins.resolve(name), options)
    factory = built_in_factory(name)
    if factory is None:
        raise unknown("task", name, task_names())
    _check_option_names(name, factory, options)
    return factory(**_converted(factory, options))


def _from_object(env: Any, options: dict[str, Any]) -> Environment:
    """One of our environments as it is, or a Gymnasium one behind our protocol."""
    if _is_gymnasium(env):
        return _from_gymnasium(_adapter("gymnasium_copies").Copies(env), options)
    check_environment("Got", env)
    if options:
        raise UsageError(f"{env!r} is already built, so it takes no {', '.join(options)}.")
    return env


def _adapter(library: str) -> ModuleType:
    if library == "gymnasium":  # The others are imported as an environment is built.
        require("gymnasium", "gymnasium")
    return importlib.import_module(f"metaopt.envs.adapters.{library}")


def _from_factory(name: str, factory: Any, options: dict[str, Any]) -> Environment:
    if not callable(factory):
        raise UsageError(f"{name} must be a function or class that returns an environment.")
    # If the factory turns out to build a Gymnasium environment, the adapter takes these.
    spare = {
        option: value
        for option, value in options.items()
        if option in ("horizon", "hide") and not _takes(factory, option)
    }
    own = {option: value for option, value in options.items() if option not in spare}
    _check_option_names(name, factory, own)
    build = functools.partial(factory, **_converted(factory, own, keep_arrays=True))
    env = build()
    if _is_gymnasium(env):
        env.close()
        return _from_gymnasium(build, spare)
    _check_option_names(name, factory, spare)
    check_environment(f"{name} returned", env)
    return env


def _from_gymnasium(factory: Callable[[], Any], options: dict[str, Any]) -> Environment:
    adapt = functools.partial(_adapter("gymnasium").GymnasiumEnv, factory)
    _check_option_names("a Gymnasium environment", adapt, options)
    return adapt(**_converted(adapt, options))


def _is_gymnasium(env: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # Without it, there is no such environment.
    if gymnasium and isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError(
            f"{env} is a vector environment. Give a single one, which metaopt then batches."
        )
    return gymnasium is not None and isinstance(env, gymnasium.Env)


def _takes(factory: Callable[..., Any], option: str) -> bool:
    parameters = inspect.signature(factory).parameters
    return option in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _check_option_names(task: str, factory: Callable[..., Any], options: Mapping[str, Any]) -> None:
    for option in options:
        if not _takes(factory, option):
            raise unknown(f"option of {task}:", option, inspect.signature(factory).parameters)


def _converted(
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
