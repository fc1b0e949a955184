"""Many Gymnasium environments from one: alike in all but their random draws."""

import copy
import itertools
import random
import types
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.envs import rules

Factory = Callable[[], gymnasium.Env]

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_NO_PARTS = int, float, str, type, types.ModuleType, types.FunctionType
# The next layer, Gymnasium's caches and clocks, and MuJoCo's window.
_INCIDENTAL = ("env", "_cached_spec", "episode_start_time", "time_queue", "mujoco_renderer")
_LOOKED_AT = 100  # A longer list or dict is data, and may have millions of entries.


def layers(env: gymnasium.Env) -> list[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


class Copies:
    """A factory that copies `env` as it is now."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._duplicate: Any = _duplicate if rules.are_current() else copy.deepcopy
        try:
            self._original = self._duplicate(env)
        except Exception as error:  # What cannot be copied says so in many ways.
            raise UsageError(
                f"Training needs many copies of {env}, but it cannot be copied ({error}). "
                "Give a function that builds it instead."
            ) from error

    def __call__(self) -> gymnasium.Env:
        return self._duplicate(self._original)

    def __fingerprint__(self) -> Any:
        """A copy after a seeded reset, which leaves out the episode that the original was in."""
        with self() as env:
            reseed(env, 0, [])
            env.reset(seed=0)
        return [
            (type(layer), {name: x for name, x in vars(layer).items() if _is_setting(name, x)})
            for layer in layers(env)
            if not isinstance(layer, gymnasium.wrappers.PassiveEnvChecker)
        ]


def _is_setting(name: str, value: Any) -> bool:
    return name not in _INCIDENTAL and type(value).__name__ != "MjData"


def generators(env: gymnasium.Env) -> list[Any]:
    return [part for part in _parts(env) if isinstance(part, _GENERATORS)]


def reseed(env: gymnasium.Env, seed: int, shared: list[Any]) -> None:
    """Seed the generators that `env` keeps, which `reset(seed=...)` may not reach.

    Those among `shared` belong to no one copy, and are left alone.
    """
    own = (one for one in generators(env) if not any(one is other for other in shared))
    for index, generator in enumerate(own):
        number = int(np.random.default_rng([seed, index + 1]).integers(2**32))
        if isinstance(generator, np.random.Generator):
            # In place, since others may hold it. Setting the state would keep its seed for `spawn`.
            np.random.Generator.__init__(generator, type(generator.bit_generator)(number))
        else:
            generator.seed(number)


def _duplicate(env: gymnasium.Env) -> gymnasium.Env:
    """As `copy.deepcopy`, which would drop the changes made to a MuJoCo environment."""
    parts = _parts(env)
    if any(isinstance(part, np.ndarray) and _is_foreign_view(part) for part in parts):
        raise TypeError("it keeps a view of a simulator's memory")
    rebuilt = [part for part in parts if isinstance(part, gymnasium.utils.EzPickle)]
    copies: dict[int, Any] = {id(part): object.__new__(type(part)) for part in rebuilt}
    for part in rebuilt:
        vars(copies[id(part)]).update(copy.deepcopy(vars(part), copies))
    result = copy.deepcopy(env, copies)
    for layer in layers(result):
        for name, value in vars(layer).items():
            if isinstance(value, types.FunctionType):
                setattr(layer, name, _rebound(value, copies))
    return result


def _is_foreign_view(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return type(array).__name__ == "PyCapsule"


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """A function that refers to the copy wherever it referred to the original environment."""

    def moved(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        return copies.get(id(value), value)

    def moved_cell(cell: types.CellType) -> types.CellType:
        value = moved(cell.cell_contents)
        return cell if value is cell.cell_contents else types.CellType(value)

    scope = function.__globals__
    used = {name: moved(scope[name]) for name in function.__code__.co_names if name in scope}
    changed = {name: value for name, value in used.items() if value is not scope[name]}
    result = types.FunctionType(
        function.__code__,
        scope | changed if changed else scope,
        argdefs=tuple(map(moved, function.__defaults__ or ())),
        closure=tuple(map(moved_cell, function.__closure__ or ())),
    )
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _parts(env: gymnasium.Env) -> list[Any]:
    """`env`, and all that its attributes and containers hold, in a fixed order."""
    found: list[Any] = [env]
    seen = {id(env)}
    for value in found:
        items = value.values() if isinstance(value, dict) else value
        held = itertools.islice(items, _LOOKED_AT) if isinstance(value, dict | list | tuple) else ()
        for part in (*held, *getattr(value, "__dict__", {}).values()):
            if not isinstance(part, _NO_PARTS) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found
