"""Build a task from its name: a built-in one, another library's, or a user's."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from metaopt._utils import plugins
from metaopt._utils.checks import UsageError, unknown
from metaopt._utils.fingerprints import notice_changes
from metaopt._utils.subclasses import follows
from metaopt.envs import rules
from metaopt.envs.extras import require
from metaopt.envs.options import check_names, normalised, takes
from metaopt.envs.tasks import built_in_factory, task_names
from metaopt.envs.validation import validate
from metaopt.types import Environment, Spec

# Each of these modules has `make(name, **options)`, reached as `PREFIX:NAME`.
_ADAPTERS = ("gymnasium", "gymnax", "brax", "playground")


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
        return as_environment(name, **options)
    name = os.path.expanduser(name)  # noqa: PTH111  Most names are no paths, and must stay intact.
    prefix, _, rest = name.partition(":")
    if rest and prefix in _ADAPTERS:
        make = _adapter(prefix).make
        return make(rest, **normalised(make, options, keep_arrays=True))
    if plugins.is_reference(name):
        return _from_factory(name, plugins.resolve(name), options)
    factory = built_in_factory(name)
    if factory is None:
        raise unknown("task", name, task_names())
    check_names(name, factory, options)
    return factory(**normalised(factory, options))


def as_environment(env: Any, /, **options: Any) -> Environment:
    """One of our environments as it is, or a Gymnasium one behind our protocol."""
    if _is_gymnasium(env):
        return _from_gymnasium(_adapter("gymnasium_copies").Copies(env), options)
    _check_protocol("Got", env)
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
        if option in ("horizon", "hide") and not takes(factory, option)
    }
    own = {option: value for option, value in options.items() if option not in spare}
    check_names(name, factory, own)
    build = functools.partial(factory, **normalised(factory, own, keep_arrays=True))
    env = build()
    if _is_gymnasium(env):
        env.close()
        return _from_gymnasium(build, spare)
    check_names(name, factory, spare)
    _check_protocol(f"{name} returned", env)
    return env


def _from_gymnasium(factory: Callable[[], Any], options: dict[str, Any]) -> Environment:
    adapt = functools.partial(_adapter("gymnasium").GymnasiumEnv, factory)
    check_names("a Gymnasium environment", adapt, options)
    return adapt(**normalised(adapt, options))


def _is_gymnasium(env: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # Without it, there is no such environment.
    if gymnasium and isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError(
            f"{env} is a vector environment. Give a single one, which metaopt then batches."
        )
    return gymnasium is not None and isinstance(env, gymnasium.Env)


def _check_protocol(origin: str, env: Any) -> None:
    if hasattr(env, "observation_space") and not isinstance(getattr(env, "spec", None), Spec):
        raise UsageError(
            f"{origin} {env!r}, which is no gymnasium.Env. Convert an environment of the old Gym "
            "with shimmy, and wrap one of gymnax in metaopt.envs.adapters.gymnax.GymnaxEnv."
        )
    if not follows(env, Environment):
        raise UsageError(f"{origin} {env!r}, which lacks `spec`, `reset` or `step`.")
    if not isinstance(env.spec, Spec):
        raise UsageError(f"{origin} {env!r}, whose `spec` is no metaopt.types.Spec.")
    notice_changes(env)
    if rules.are_current() and not type(env).__module__.startswith("metaopt."):
        validate(env)
