"""Tell objects apart by what they hold, where `hash` and `==` would go by identity."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import logging
import numbers
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen

from metaopt._utils import user_modules

# The metadata of a field that is younger than some stored fingerprints. It counts only when set.
ADDED_LATER = {"added_later": True}

_last_seen: dict[tuple[type, int], str] = {}


def fingerprint(value: Any) -> str:
    """A hex digest of a value's content, which is the same in every process.

    It covers attributes, arrays, containers and closures at any depth, and the code of the user's
    own classes and functions with the globals that it names, in their other modules too. Installed
    code counts by its name. An object with a method `__fingerprint__()` counts as its result.

    Example:
        >>> fingerprint({"biases": np.ones(2)}) == fingerprint({"biases": np.ones(2)})
        True
    """
    return _Reader().digest(value)


def notice_changes(value: Any) -> str:
    """The fingerprint of a task or an agent that is about to be used.

    jit, in the user's code too, takes it for the same as at its last use if the two are equal. So
    if its content has changed, the compiled programs and its cached properties are dropped.
    """
    reader = _Reader()
    digest = reader.digest(value)
    try:
        key = type(value), hash(value)
    except TypeError:  # Nothing can be cached under it.
        return digest
    if key not in _last_seen and type(value).__hash__ is object.__hash__:
        if hasattr(value, "__weakref__"):  # Another object may later get its address.
            weakref.finalize(value, _last_seen.pop, key, None)
    elif _last_seen.get(key, digest) != digest:
        jax.clear_caches()
        for attributes, name in reader.derived:
            attributes.pop(name, None)
    _last_seen[key] = digest
    return digest


class _Reader:
    def __init__(self) -> None:
        self.derived: list[tuple[dict[str, Any], str]] = []
        # Each value is kept, so that no other gets its id.
        self._read: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if id(value) not in self._read:
            self._read[id(value)] = value, "a cycle"
            total = hashlib.sha256()
            for part in self._parts(value):
                total.update(hashlib.sha256(part).digest())
            self._read[id(value)] = value, total.hexdigest()
        return self._read[id(value)][1]

    def _parts(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, np.generic) and not isinstance(value, np.void):
            value = value.item()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is None or isinstance(value, str | bytes | numbers.Number):
            yield repr(value).encode()
        elif isinstance(value, jax.core.Tracer):
            yield str(jax.typeof(value)).encode()
        elif isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
            yield from (f"{array.dtype}{array.shape}".encode(), array.tobytes())
        elif isinstance(value, set | frozenset):
            yield from sorted(self.digest(item).encode() for item in value)
        else:
            yield from (self.digest(item).encode() for item in self._contents(value))

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, types.ModuleType | logging.Logger):
            return [getattr(value, "__name__", None)]
        if isinstance(value, type):
            return _of_class(value)
        if isinstance(value, types.FunctionType):
            return _of_function(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, classmethod):
            return [value.__func__]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        kind = type(value)
        if hasattr(kind, "__fingerprint__"):
            return [kind, value.__fingerprint__()]
        if isinstance(value, list | tuple):
            return [kind, *value]
        if isinstance(value, Mapping):
            return [kind, *value.items()]
        if callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None:
            return [kind, value.__wrapped__]
        return [kind, *self._state(value)]

    def _state(self, value: Any) -> list[Any]:
        attributes = getattr(value, "__dict__", {})
        derived = [
            name
            for name in attributes
            if isinstance(getattr(type(value), name, None), functools.cached_property)
        ]
        self.derived += [(attributes, name) for name in derived]
        own = {name: x for name, x in attributes.items() if name not in derived}
        if dataclasses.is_dataclass(value):
            # Libraries keep their books in private attributes, as Flax numbers its modules.
            if isinstance(value, linen.Module) or is_installed(type(value).__module__):
                own = {name: x for name, x in own.items() if not name.startswith("_")}
            own |= {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            for field in dataclasses.fields(value):
                if field.metadata == ADDED_LATER and own[field.name] == field.default:
                    del own[field.name]
        elif not own or isinstance(value, functools.partial) or hasattr(value, "__slots__"):
            return _as_pickled(value)
        return sorted(own.items())


def _as_pickled(value: Any) -> list[Any]:
    """What an object keeps outside its `__dict__`. Files, locks and the like keep nothing."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # Each library refuses in its own way.
        return []
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]


def is_installed(module: str | None) -> bool:
    if module in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return bool(file) and _is_installed_file(file)


@functools.cache
def _is_installed_file(file: str) -> bool:
    return user_modules.is_installed(Path(file).resolve())


def _of_class(cls: type) -> list[Any]:
    if is_installed(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    members = [
        (name, member)
        for name, member in vars(cls).items()
        if name in ("__call__", "__getattr__") or not name.startswith(("__", "_abc_"))
    ]
    return [cls.__qualname__, cls.__bases__, *members]


def _of_function(function: types.FunctionType) -> list[Any]:
    cells = [_held_by(cell) for cell in function.__closure__ or ()]
    if is_installed(function.__globals__.get("__name__")):
        return [function.__module__, function.__qualname__, cells]
    named = list(dict(_globals_in(function.__code__, function.__globals__)).items())
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, named]


def _held_by(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _globals_in(code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The globals that it loads, and what it takes from those that are the user's modules."""
    path, within = "", {}
    for op in dis.get_instructions(code):
        if op.opname == "LOAD_GLOBAL":
            path, within = "", scope
        if op.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and op.argval in within:
            path, value = f"{path}.{op.argval}", within[op.argval]
            yield path, value
            is_own = isinstance(value, types.ModuleType) and not is_installed(value.__name__)
            within = vars(value) if is_own else {}
        elif op.opname != "EXTENDED_ARG":
            within = {}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_in(constant, scope)
