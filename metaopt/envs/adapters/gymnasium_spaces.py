"""Gymnasium's spaces as ours, and their values both ways, in NumPy."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs import rules
from metaopt.envs.validation import described
from metaopt.types import Box, Discrete, MultiDiscrete, Space

Reader = Callable[[Any], Any]

_LARGEST = float(np.finfo(np.float32).max)


class _NotInSpace(Exception):
    """A value that is not of its space."""


class Observations:
    """A Discrete observation stays one, counted from 0. Any other is flattened as in Gymnasium.

    Attributes:
        flat: The space of what `read` returns.
    """

    def __init__(self, theirs: spaces.Space, hide: Sequence[int | str]) -> None:
        self.space: Space
        self._reader: Reader
        self.hidden = (hide,) if isinstance(hide, str) or not np.iterable(hide) else tuple(hide)
        if isinstance(theirs, spaces.Discrete):
            if self.hidden:
                raise UsageError("`hide` needs a vector, but this observation is one Discrete.")
            self.space = Discrete(int(theirs.n))
            self.flat = spaces.Box(0, theirs.n, (1,), np.float64)
            self._reader, self._shown = _Choices(theirs, "").index, np.arange(1)
            return
        theirs = _without(theirs, [entry for entry in self.hidden if isinstance(entry, str)])
        self._reader = _reader(theirs, "")
        if not rules.are_current():
            self._reader = functools.partial(spaces.flatten, theirs)
        size = spaces.flatdim(theirs)
        entries = [entry for entry in self.hidden if not isinstance(entry, str)]
        for entry in entries:
            checks.count(0, size - 1, **{"Each entry of `hide`": entry})
        self._shown = np.delete(np.arange(size), entries)
        if not self._shown.size:
            raise UsageError(f"`hide` leaves none of the observation's {size} entries.")
        self.space = Box((self._shown.size,))
        self.flat = spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def read(self, method: str, observation: Any) -> np.ndarray:
        """What `method` returned, as a flat array."""
        try:
            return self._reader(observation)
        except _NotInSpace as error:
            raise UsageError(f"{method} returned an observation{error}.") from None

    def rows(self, batch: np.ndarray) -> np.ndarray:
        """What the agent sees [simulations, entries] of a batch of what `read` returned."""
        shown = batch[:, self._shown]
        if not np.abs(shown).max() <= _LARGEST:  # A finite float64 must not become an infinity.
            shown = np.where(np.isinf(shown), shown, shown.clip(-_LARGEST, _LARGEST))
        return shown.astype(np.float32)


def _without(space: spaces.Space, keys: list[str]) -> spaces.Space:
    if not keys:
        return space
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"`hide` names {keys[0]!r}, but the observation is no Dict: {space}.")
    for key in keys:
        checks.choice("key to hide", key, space.spaces)
    kept = [(key, part) for key, part in space.spaces.items() if key not in keys]
    if not kept:
        raise UsageError("`hide` leaves none of the observation's entries.")
    return spaces.Dict(kept)


def _reader(space: spaces.Space, path: str) -> Reader:
    """As `spaces.flatten`, which would round fractions and misplace a choice out of range."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        readers = {key: _reader(part, f"{path}[{key!r}]") for key, part in parts}
        return functools.partial(_joined, readers, path)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return functools.partial(_numbers, space, path)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _Choices(space, path).one_hot
    with contextlib.suppress(NotImplementedError, ValueError):
        spaces.flatdim(space)
        return functools.partial(spaces.flatten, space)
    raise UsageError(
        f"The observation{path} is a {type(space).__name__}, which is no vector of a fixed size. "
        + (
            f"If the agent can do without it, set the option hide={path.partition(']')[0]}], or "
            "use gymnasium.wrappers.FilterObservation. Otherwise encode it with "
            if path.startswith("['")
            else "Encode it with "
        )
        + "gymnasium.wrappers.TransformObservation."
    )


def _joined(readers: dict[Any, Reader], path: str, value: Any) -> np.ndarray:
    parts = []
    for key, read in readers.items():
        try:
            part = value[key]
        except (LookupError, TypeError):
            raise _NotInSpace(f"{path} with no entry {key!r}: {described(value)}") from None
        parts.append(read(part))
    return np.concatenate(parts)


def _numbers(space: Any, path: str, value: Any) -> np.ndarray:
    try:
        return np.array(value, float).reshape(math.prod(space.shape))
    except (TypeError, ValueError):
        raise _NotInSpace(
            f"{path} that is {described(value)}, but its space has the shape {space.shape}"
        ) from None


class _Choices:
    """Reads a Discrete or MultiDiscrete in plain Python, which beats NumPy on so few numbers."""

    def __init__(self, space: Any, path: str) -> None:
        self._space, self._path = space, path
        counts: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
        sizes = counts.ravel().tolist()
        starts, offsets = space.start.ravel().tolist(), itertools.accumulate([0, *sizes])
        self._entries, self._width = list(zip(starts, sizes, offsets, strict=False)), sum(sizes)

    def places(self, value: Any) -> list[int]:
        """Where each choice lies in the one-hot vector."""
        places = []
        for i, number in enumerate(_numbers(self._space, self._path, value).tolist()):
            start, size, offset = self._entries[i]
            if not (start <= number < start + size and number.is_integer()):
                raise _NotInSpace(f"{self._path} of {value}, which is not in {self._space}")
            places.append(offset + int(number) - start)
        return places

    def index(self, value: Any) -> np.ndarray:
        return np.array(self.places(value), float)

    def one_hot(self, value: Any) -> np.ndarray:
        result = np.zeros(self._width)
        for place in self.places(value):
            result[place] = 1
        return result


class Actions:
    """Our actions are flat, and discrete ones count from 0."""

    def __init__(self, theirs: Any) -> None:
        self._dtype, self._shape = theirs.dtype, theirs.shape
        self.space: Space
        self._low: Any
        if isinstance(theirs, spaces.Box):
            self._low, self._high = theirs.low.ravel(), theirs.high.ravel()
            bounds = (tuple(bound.astype(float).tolist()) for bound in (self._low, self._high))
            self.space = Box((self._low.size,), *bounds)
            return
        if isinstance(theirs, spaces.Discrete):
            self._low, sizes = theirs.start, theirs.n
            self.space = Discrete(int(sizes))
        elif isinstance(theirs, spaces.MultiDiscrete):
            self._low, sizes = theirs.start.ravel(), theirs.nvec.ravel()
            self.space = MultiDiscrete(tuple(sizes.tolist()))
        elif isinstance(theirs, spaces.MultiBinary):
            self._low, sizes = 0, np.full(theirs.shape, 2).ravel()
            self.space = MultiDiscrete(tuple(sizes.tolist()))
        else:
            raise UsageError(
                f"Actions must be Box, Discrete, MultiDiscrete or MultiBinary, got {theirs}. "
                "Convert them with gymnasium.wrappers.TransformAction."
            )
        self._high = self._low + sizes - 1

    def batch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gymnasium's actions for ours [simulations, entries], and which of ours were valid.

        A network that has turned NaN gives invalid ones, which must not stop the other seeds.
        """
        if isinstance(self.space, Box):
            valid = np.isfinite(rows)
            rows = np.where(valid, rows, 0)
            rows = rows if self._dtype.kind == "f" else rows.round()
        else:
            rows = rows + self._low
            valid = (rows >= self._low) & (rows <= self._high)
        actions = rows.clip(self._low, self._high).astype(self._dtype)
        return actions.reshape(len(rows), *self._shape), valid.all(axis=1)
