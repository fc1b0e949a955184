"""Trace and compile the package's own programs once, in a process and from one to the next."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from metaopt._utils import program_keys, program_store
from metaopt._utils.program_keys import ForeignError
from metaopt._utils.program_store import Program

Value = TypeVar("Value")
_MOST_KEPT = 64
_ARRAYS = (jax.Array, np.ndarray, np.generic, int, float)


def reused(name: str, about: Any, build: Callable[[], Value]) -> Value:
    """What `build` returns, such as a tree of shapes, or what it returned for an equal `about`.

    `about` must hold all that `build` reads. If any of that is a user's own, it is built anew.
    """
    key = _key(name, about)
    return build() if key is None else _found_or_built(name, key, build)


def compiled(name: str, about: Any, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
    """A program, `reused` in the same way."""
    return reused(name, about, lambda: Program.of(lower())).compiled


def jit(function: Callable[..., Any], static: int = 0, about: Any = None) -> Callable[..., Any]:
    """`jax.jit` with `static` leading arguments, whose programs are `reused`.

    Args:
        about: For a closure, what it is made of.
    """
    plain, name = jax.jit(function, static_argnums=tuple(range(static))), function.__name__

    def program_for(fixed: tuple[Any, ...], structure: Any, leaves: list[Any]) -> Any:
        def on_leaves(*leaves: Any) -> Any:
            return function(*fixed, *jax.tree.unflatten(structure, leaves))

        on_leaves.__name__ = name
        key = _key(name, (about or function, fixed, structure, _layouts(leaves)))
        if key is None:  # Then jit's own cache serves, which traces within other programs share.
            return None
        flat = jax.jit(on_leaves)
        return _found_or_built(name, key, lambda: Program.of(flat.lower(*leaves))).compiled

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args[static:])
        if jax.config.values["jax_disable_jit"] or not all(map(_is_concrete, leaves)):
            return plain(*args)
        signature = plain, args[:static], structure, _layouts(leaves)
        if signature not in (kept := _kept()):
            _keep(signature, program_for(args[:static], structure, leaves))
        program = kept.get(signature)
        return program(*leaves) if program else plain(*args)

    return call


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and not isinstance(leaf, jax.core.Tracer)


def _layouts(leaves: list[Any]) -> tuple[Any, ...]:
    def layout(leaf: Any) -> tuple[Any, ...]:
        if not (isinstance(leaf, jax.Array) and leaf.committed):
            return (jax.typeof(leaf),)
        parts = leaf.sharding.devices_indices_map(leaf.shape)
        return jax.typeof(leaf), tuple(parts), repr(leaf.sharding).replace(":", " ")

    return tuple(map(layout, leaves))


def _key(name: str, about: Any) -> str | None:
    """None for what cannot be reused. The processes of a cluster must all do the same."""
    try:
        return program_keys.key_of((name, about)) if jax.process_count() == 1 else None
    except ForeignError:
        return None


def _found_or_built(name: str, key: str, build: Callable[[], Value]) -> Value:
    path, entry = program_store.place_of(name, key), _kept().get(key)
    try:
        if entry and not program_keys.is_current(entry[1]):
            entry = None
    except ForeignError:
        entry = None
    entry = entry or (program_store.read(path) if path else None)
    if entry is None:
        value = build()
        try:  # Only now, as tracing may have imported modules.
            entry = value, program_keys.code_state()
        except ForeignError:
            return value
        if path:
            program_store.write(path, *entry)
    _keep(key, entry)
    return entry[0]


def _keep(key: Any, value: Any) -> None:
    kept = _kept()
    kept.pop(key, None)
    kept[key] = value
    for oldest in list(kept)[:-_MOST_KEPT]:
        kept.pop(oldest, None)


def _kept() -> dict[Any, Any]:
    """It lasts as long as a trace, so `jax.clear_caches` and each of JAX's modes give another."""
    return _holder.eval_shape()()


@jax.jit
def _holder() -> Callable[[], dict[Any, Any]]:
    kept: dict[Any, Any] = {}
    return jax.tree_util.Partial(lambda: kept)
