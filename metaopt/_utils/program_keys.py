"""Name a program by all that tracing it would read, so that it need not be traced to be found.

That can be known only of this package's code and of the libraries that it builds on. A user's code
may read anything, so it raises `ForeignError`. Unlike a fingerprint, a key never leaves out what it
cannot read, and it tells 1 from 1.0.
"""

import dataclasses
import enum
import functools
import hashlib
import importlib
import operator
import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen

from metaopt._utils import hardware, plugins
from metaopt._utils.fingerprints import is_installed

_PACKAGES = {"metaopt", "builtins", "numpy", "scipy", "mujoco", "jax", "jaxlib", "flax", "optax"}
_PACKAGES |= {"chex", "distrax", "rlax"}
# Where a program finds the libraries' functions, and so where a user would replace one.
_NAMESPACES = {"jax", "jax.lax", "jax.nn", "jax.numpy", "jax.random", "flax.linen", "optax"}
_NAMESPACES |= {"optax.contrib", "distrax", "rlax"}
_UNTRACED = ("metaopt.cli", "metaopt.reports", "metaopt.runs", "metaopt._utils.compiler")
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_REPLACEMENTS = (types.FunctionType, functools.partial)

_outlined: dict[str, tuple[list[Any], str]] = {}


class ForeignError(Exception):
    """A value, or the code as it now is, holds something that only tracing can account for."""


def key_of(about: Any) -> str:
    """A hex digest of `about` and of JAX's settings, which is the same in every process."""
    options = {name: repr(x) for name, x in jax.config.values.items() if "cache" not in name}
    variables = {name: x for name, x in os.environ.items() if name.startswith(("XLA_", "FLAX_"))}
    context = sorted((options | variables).items()), jax.default_backend(), hardware.usable_cores()
    try:
        return _digest((_exact(about), context))
    except RecursionError as error:
        raise ForeignError("a cycle") from error


def _digest(plain: Any) -> str:
    return hashlib.sha256(repr(plain).encode()).hexdigest()


def _exact(value: Any) -> Any:
    """Nested lists of plain values, which differ wherever two values do."""
    kind = type(value)
    if kind is str and plugins.is_reference(value):
        module = value.rpartition(":")[0]
        if plugins.file_of(value) or not _is_known(module):
            raise ForeignError(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, jax.core.Tracer):
        raise ForeignError("a traced value")
    if isinstance(value, type):
        return _name_of(value)
    if isinstance(value, np.dtype | jax.core.ShapedArray):
        return [repr(value)]
    if isinstance(value, jax.Device):
        return [value.platform, value.id]
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        bits = np.asarray(jax.random.key_data(value) if is_key else value)
        return [repr(jax.typeof(value)), _exact(bits)]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        content = hashlib.sha256(value.tobytes()).hexdigest()
        return [_name_of(kind), repr(value.dtype), value.shape, content]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(repr(_exact(item)) for item in value)]
    return [kind.__name__, *map(_exact, _parts(value))]


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType and _is_known(value.__globals__.get("__name__")):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        place = value.__globals__["__name__"], code.co_qualname, code.co_firstlineno
        return place, code.co_code, value.__defaults__, value.__kwdefaults__, cells
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.node_data(), value.children()
    if isinstance(value, list | tuple):
        return kind, *value
    if kind in (dict, types.MappingProxyType):
        return value.items()
    if isinstance(value, enum.Enum):
        return kind, value.name
    if isinstance(value, float):
        return kind, float(value)
    if (kind.__module__, kind.__name__) == ("mujoco._structs", "MjModel"):
        return [hashlib.sha256(value.__getstate__()).digest()]
    if not any(_is_own(base.__module__) for base in kind.__mro__):
        raise ForeignError(kind.__qualname__)
    if "__reduce__" in vars(kind):
        return value.__reduce__()
    if isinstance(value, linen.Module):  # Flax numbers its modules in private attributes.
        return kind, *(getattr(value, field.name) for field in dataclasses.fields(value))
    if not hasattr(value, "__dict__") or any("__slots__" in vars(x) for x in _own_bases(kind)):
        raise ForeignError(kind.__qualname__)
    derived = functools.cached_property
    held = [x for x in vars(value).items() if not isinstance(getattr(kind, x[0], None), derived)]
    return kind, *held


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _is_own(base.__module__)]


def _name_of(kind: type) -> list[str]:
    if not _is_known(kind.__module__) or "<locals>" in kind.__qualname__:
        raise ForeignError(kind.__qualname__)
    return [kind.__module__, kind.__qualname__]


def _is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _PACKAGES


def _is_own(module: str) -> bool:
    return module.partition(".")[0] == "metaopt"


def code_state() -> dict[str, str]:
    """A digest of the functions and constants of each loaded module, which a script may replace."""
    _refuse_replaced_libraries()
    own = [name for name in list(sys.modules) if _is_own(name) and not name.startswith(_UNTRACED)]
    return {name: _module_state(name) for name in own}


def is_current(state: Mapping[str, str]) -> bool:
    """Whether the modules of an earlier `code_state` are the same in this process, and now."""
    _refuse_replaced_libraries()
    return all(_module_state(name) == digest for name, digest in state.items())


def _refuse_replaced_libraries() -> None:
    for name in _NAMESPACES & sys.modules.copy().keys():
        members = list(vars(sys.modules[name]).values())
        _digest_of_members(name, [x for x in members if type(x) in _REPLACEMENTS])


def _module_state(name: str) -> str:
    members = []
    for attribute, value in vars(importlib.import_module(name)).copy().items():
        if isinstance(value, type) and value.__module__ == name:
            members += [x for key, x in vars(value).items() if key[:2] != "__" or callable(x)]
        elif attribute.isupper() and type(value) is dict:  # A table, such as that of the tasks.
            members += [*value, *value.values()]
        elif attribute.isupper() or callable(value):  # Other variables are a module's own books.
            members.append(value)
    return _digest_of_members(name, members)


def _digest_of_members(module: str, members: list[Any]) -> str:
    known, digest = _outlined.get(module, ([], ""))
    if len(known) != len(members) or not all(map(operator.is_, known, members)):
        digest = _digest(_outline(members)) if members else ""
        _outlined[module] = members, digest
    return digest


def _outline(value: Any) -> Any:
    """A function by where it is written, a constant by its value, and the rest by its type."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is types.FunctionType:
        module = value.__globals__.get("__name__")
        if not (_is_known(module) or is_installed(module) or value.__name__ == "__new__"):
            raise ForeignError(value.__qualname__)  # A named tuple's `__new__` has no module.
        return module, value.__code__.co_firstlineno
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if kind is dict:
        return _outline(list(value.items()))
    if kind in (set, frozenset):
        return sorted(repr(_outline(item)) for item in value)
    if kind is np.ndarray or isinstance(value, np.generic):
        return _exact(value)
    if kind is functools.partial:
        return _outline([value.func, value.args, value.keywords])
    if isinstance(value, property | functools.cached_property):
        return _outline(value.fget if isinstance(value, property) else value.func)
    named = value if isinstance(value, type) else kind
    is_library = _is_known(named.__module__) or is_installed(named.__module__)
    if not is_library or named.__module__ == "unittest.mock":
        raise ForeignError(named.__qualname__)
    if named is kind and kind.__module__ != "typing" and hasattr(value, "__wrapped__"):
        return _outline(value.__wrapped__)
    return named.__module__, named.__qualname__


def source_files() -> list[str]:
    """The files of the loaded modules that a program may have come from."""
    modules = [module for name, module in sys.modules.copy().items() if _is_known(name) and module]
    return [file for module in modules if (file := vars(module).get("__file__"))]
