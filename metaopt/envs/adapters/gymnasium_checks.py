"""Refuse a Gymnasium environment that breaks the protocol, or whose wrappers learn."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from metaopt._utils.checks import UsageError
from metaopt.envs.adapters.gymnasium_copies import Factory, generators, layers, reseed
from metaopt.envs.validation import unpacked

_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
_NORMALISERS = gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward
_TRIAL_STEPS = 8


@contextlib.contextmanager
def checked_calls(env: gymnasium.Env) -> Iterator[list[list[Any]]]:
    """Check what each layer's `reset` and `step` return, before the next layer unpacks it.

    Yields:
        For each layer, its results so far without their `info`.
    """

    def checking(layer: Any, method: str, log: list[Any]) -> Any:
        original, name = getattr(layer, method), f"{type(layer).__name__}.{method}"

        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> Any:
            result = unpacked(name, original(*arguments, **options), *_RESULTS[method])
            if method == "reset" and np.isscalar(result[1]):  # A bare observation of two entries.
                raise UsageError(f"{name} must return (observation, info), got {result}.")
            log.append(copy.deepcopy(result[:-1]))
            return result

        return call

    logs: list[list[Any]] = [[] for _ in layers(env)]
    with contextlib.ExitStack() as undo:
        for layer, log in zip(layers(env), logs, strict=True):
            for method in _RESULTS:
                if method in vars(layer):
                    undo.callback(setattr, layer, method, getattr(layer, method))
                else:
                    undo.callback(delattr, layer, method)
                setattr(layer, method, checking(layer, method, log))
        yield logs


def refuse_running_statistics(factory: Factory, sample: gymnasium.Env) -> None:
    """Each copy would gather its own, and evaluation and a resumed run would start from none."""
    wrappers = layers(sample)[:-1]
    known = (w for w in wrappers if isinstance(w, _NORMALISERS) and w.update_running_mean)
    learning: gymnasium.Env | None = next(known, None)
    if learning is None and any(not type(w).__module__.startswith("gymnasium.") for w in wrappers):
        learning = _learning_wrapper(factory, generators(sample))
    if learning is not None:
        raise UsageError(
            f"{type(learning).__name__} changes observations or rewards by statistics of earlier "
            "episodes, which no checkpoint holds. Remove it, as the recipes normalise by "
            "themselves, or freeze it, as with `update_running_mean = False`."
        )


def _learning_wrapper(factory: Factory, shared: list[Any]) -> gymnasium.Env | None:
    """The innermost wrapper that shows something else when the same episode is played again."""
    with factory() as env, factory() as twin:
        first, again, fresh = (_opening_steps(one, shared) for one in (env, env, twin))
    differing = [
        layer
        for layer, before, after in zip(layers(env), first, again, strict=True)
        if not data_equivalence(before, after, exact=True)
    ]
    # If a new copy differs as well, the cause is noise. The environment itself may move on.
    if differing and differing[-1] is not env.unwrapped and data_equivalence(first, fresh, True):
        return differing[-1]
    return None


def _opening_steps(env: gymnasium.Env, shared: list[Any]) -> list[list[Any]]:
    reseed(env, 0, shared)
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    with checked_calls(env) as logs:
        env.reset(seed=0)
        for _ in range(_TRIAL_STEPS):
            if any(np.any(flag) for flag in env.step(actions.sample())[2:4]):
                break
    return logs
