"""Trace and compile the package's own programs once, in a process and from one to the next."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from metaopt._utils import program_keys, program_store
from metaopt._utils.program_keys import ForeignError
from metaopt._utils.program_store import Program

Value = TypeVar("Value")
_MOST_KEPT = 64
_ARRAYS = (jax.Array, np.ndarray, np.generic, int, float)
_compilers = ThreadPoolExecutor(3, "metaopt-compiler")


def is_reusable(about: Any) -> bool:
    """False if it holds anything of a user's own, which is then traced every time."""
    return _key("", about) is not None


def reused(name: str, about: Any, build: Callable[[], Value]) -> Value:
    """What `build` returns, such as a tree of shapes, or what it returned for an equal `about`.

    `about` must hold all that `build` reads.
    """
    return _found_or_built(name, _key(name, about), build, lambda value: value).result()


def compiling(
    name: str, about: Any, lower: Callable[[], jax.stages.Lowered], **options: Any
) -> "Future[Program]":
    """A program that is `reused`, or compiled with XLA's `options` while the caller goes on."""
    finish = functools.partial(Program.of, options=options)
    return _found_or_built(name, _key(name, (about, options)), lower, finish)


class Jitted:
    """`jax.jit` with `static` leading arguments, whose programs are `reused`.

    Args:
        about: For a closure, what it is made of.
        options: XLA's, for a function that is never called within another `jit`.
    """

    def __init__(
        self, function: Callable[..., Any], static: int = 0, about: Any = None, **options: Any
    ) -> None:
        self._function, self._static, self._about = function, static, (about or function, options)
        self._finish = functools.partial(Program.of, options=options)
        self._plain = jax.jit(
            function, static_argnums=tuple(range(static)), compiler_options=options or None
        )
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any) -> Any:
        if (program := self.start(*args)) is None:
            return self._plain(*args)
        return program.result().compiled(*jax.tree.leaves(args[self._static :]))

    def start(self, *args: Any) -> "Future[Program] | None":
        """The program for such arguments, or None where it is left to jit."""
        fixed, (leaves, structure) = args[: self._static], jax.tree.flatten(args[self._static :])
        if jax.config.values["jax_disable_jit"] or not all(map(_is_concrete, leaves)):
            return None

        def on_leaves(*leaves: Any) -> Any:
            return self._function(*fixed, *jax.tree.unflatten(structure, leaves))

        name = on_leaves.__name__ = self._function.__name__
        signature = fixed, structure, tuple(map(_layout, leaves))
        program = _kept().get((self, signature))
        if program is None or _has_failed(program):
            if (key := _key(name, (self._about, signature))) is None:
                return None
            flat = jax.jit(on_leaves)
            program = _found_or_built(name, key, lambda: flat.lower(*leaves), self._finish)
            _keep((self, signature), program)
        return program


@functools.partial(jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["form"])
@dataclasses.dataclass(frozen=True)
class Sealed:
    """A pytree that passes between stored programs without the import of its nodes' classes."""

    leaves: list[Any]
    form: Any

    @classmethod
    def of(cls, tree: Any) -> "Sealed":
        leaves, form = jax.tree.flatten(tree)
        return cls(leaves, program_store.pickled(form) if is_reusable(form) else form)

    def opened(self) -> Any:
        form = program_store.unpickled(self.form) if isinstance(self.form, bytes) else self.form
        return jax.tree.unflatten(form, self.leaves)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and not isinstance(leaf, jax.core.Tracer)


def _layout(leaf: Any) -> tuple[Any, ...]:
    if not (isinstance(leaf, jax.Array) and leaf.committed):
        return (jax.typeof(leaf),)
    devices = tuple(leaf.sharding.devices_indices_map(leaf.shape))
    return jax.typeof(leaf), devices, repr(leaf.sharding).encode()


def _key(name: str, about: Any) -> str | None:
    """None for what cannot be reused. The processes of a cluster must all do the same."""
    try:
        return program_keys.key_of((name, about)) if jax.process_count() == 1 else None
    except ForeignError:
        return None


def _found_or_built(
    name: str, key: str | None, begin: Callable[[], Any], finish: Callable[[Any], Any]
) -> Future:
    """`begin` runs in this thread, under its modes of JAX, and `finish` perhaps in another."""
    if key and (found := _found(name, key)):
        return found
    begun, state = begin(), None
    with contextlib.suppress(ForeignError):  # Only now, as tracing may have imported modules.
        state = program_keys.code_state() if key else None
    path = program_store.place_of(name, key) if key else None

    def finish_and_store() -> Any:
        value = finish(begun)
        if path and state:
            program_store.write(path, value, state)
        return value

    # An accelerator's compiler times its kernels, and a cluster's must keep to one order.
    in_turn = jax.default_backend() != "cpu" or jax.process_count() > 1
    future = _finished(finish_and_store()) if in_turn else _compilers.submit(finish_and_store)
    if state:
        _keep(key, (future, state))
    return future


def _found(name: str, key: str) -> Future | None:
    future, state = _kept().get(key, (None, {}))
    with contextlib.suppress(ForeignError):
        if future and not _has_failed(future) and program_keys.is_current(state):
            _keep(key, (future, state))
            return future
    if not ((path := program_store.place_of(name, key)) and (entry := program_store.read(path))):
        return None
    _keep(key, (future := _finished(entry[0]), entry[1]))
    return future


def _finished(value: Any) -> Future:
    future: Future = Future()
    future.set_result(value)
    return future


def _has_failed(future: Future) -> bool:
    return future.done() and future.exception() is not None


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
