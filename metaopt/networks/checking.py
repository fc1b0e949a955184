"""Test a user's memory, and say in plain words what is wrong with it."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.networks import registry
from metaopt.networks.config import NetworkConfig, build_memory, config_class
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array, Memory, Params

# Each trial is three stretches: steps, which make a memory to carry; the form under test, over
# more than one chunk of any usual size; and steps again, which show what memory it left.
_BEFORE, _TIME, _AFTER, _BATCH = 5, 67, 5, 3
_STARTS = ((0, 0), (30, 0), (7, 1), (8, 1), (32, 1), (_TIME - 2, 1))  # (step, sequence)
_HORIZON = 12
_TOLERANCE = 2e-3  # Of the largest value.


def check_memory(memory: type | str, *, inputs: int | None = None, **settings: Any) -> None:
    """Raise a `UsageError` that says what is wrong with a memory, if anything is.

    It finds a shape or type that changes, a parallel form whose outputs or gradients differ from
    the steps', and a leak from one episode to the next, from the future to the past, or between
    the sequences of a batch.

    It runs 3 sequences of 67 steps on random inputs, and allows errors of 0.2% of the largest
    output. Training runs the same test, without the gradients, on every memory that is not built
    in.

    Args:
        memory: A subclass of `MemoryModule`, a Flax cell's class, or a `network.memory`.
        inputs: The size of an input. None: the width, as after an encoder.
        **settings: Settings of `network`, such as `width` and the memory's own.

    Returns:
        None, if nothing is wrong.

    Example:
        >>> check_memory("min_gru", width=4)
    """
    named = isinstance(memory, str)
    cls: Any = (
        registry.memory_class(str(memory)) if named else registry.as_memory_class(memory, memory)
    )
    kind = config_class(f"{cls.__module__}:{cls.__name__}", cls)
    known = {field.name: field.default for field in dataclasses.fields(kind)}
    for name in settings.keys() - known.keys():
        raise checks.unknown("setting", name, known)
    for name in known.keys() - settings.keys():
        if known[name] is dataclasses.MISSING:
            raise UsageError(f"{name} has no default, so pass it to check_memory.")
    config = kind(**settings)
    module = build_memory(cls, config, inputs or config.width, _HORIZON)
    _check_shapes(module, batches=((), (_BATCH,), (2, _BATCH)), lengths=(_TIME, 1))
    with jax.default_matmul_precision("highest"):
        trial = _Trial(module)
        trial.check_outputs()
        trial.check_gradients()


@functools.cache
def check_shapes(cls: type[MemoryModule], config: NetworkConfig, inputs: int, horizon: int) -> None:
    """The part of `check_memory` that computes nothing."""
    _check_shapes(build_memory(cls, config, inputs, horizon), ((), (_BATCH,)), lengths=())


@functools.cache
def check_unroll(cls: type[MemoryModule], config: NetworkConfig, inputs: int, horizon: int) -> None:
    """The part of `check_memory` that training runs. It may be called while JAX is tracing."""
    module = build_memory(cls, config, inputs, horizon)
    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        _check_shapes(module, batches=(), lengths=(_TIME,))
        _Trial(module).check_outputs()


def _fault(module: MemoryModule, words: str) -> UsageError:
    return UsageError(f"In the memory {type(module).__name__}, {words}")


@contextlib.contextmanager
def _explained(module: MemoryModule, call: str, advice: str = "") -> Iterator[None]:
    """Turn an error in the user's code into a message, with the line at which it arose."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == type(module).__module__:
                place = f" at {Path(frame.f_code.co_filename).name}:{line}"
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
        raise _fault(module, f"{call} fails{place}. {cause}. {advice}".strip()) from error


def _init(module: MemoryModule) -> Params:
    x = jnp.zeros(module.inputs, jnp.float32)
    return module.init(jax.random.key(0), method=lambda m: m.read(m.update(m.initial(), x)))


def _shapes(tree: Any, *batch: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype), tree)


def _words(tree: Any) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")


def _check_shapes(
    module: MemoryModule, batches: tuple[tuple[int, ...], ...], lengths: tuple[int, ...]
) -> None:
    def result(method: str, *arguments: Any) -> Any:
        return jax.eval_shape(functools.partial(module.apply, method=method), params, *arguments)

    def require(found: Any, wanted: Any, what: str) -> None:
        if _shapes(found) != wanted:
            words = f"{what} is {_words(found)}, and should be {_words(wanted)}."
            raise _fault(module, f"a shape or type changes: {words}")

    x = jax.ShapeDtypeStruct((module.inputs,), jnp.float32)
    with _explained(module, "`initial`", "It must give arrays, and cannot use parameters."):
        empty = jax.eval_shape(module.initial)
    with _explained(module, f"a step from the memory {_words(empty)} with the input {_words(x)}"):
        params = jax.eval_shape(lambda: _init(module))
        output = result("read", empty)
    if not (isinstance(output, jax.ShapeDtypeStruct) and output.ndim == 1):
        raise _fault(module, f"`read` must give one vector, but it gives {_words(output)}.")
    for batch in batches:
        memory, advice = _shapes(empty, *batch), "It must take any leading batch axes."
        with _explained(module, f"`update` of {_words(memory)}", advice):
            require(result("update", memory, _shapes(x, *batch)), memory, "what `update` gives")
        with _explained(module, f"`read` of {_words(memory)}", advice):
            require(result("read", memory), _shapes(output, *batch), "what `read` gives")
    memory = _shapes(empty, _BATCH)
    for time in lengths:
        xs, outputs = _shapes(x, time, _BATCH), _shapes(output, time, _BATCH)
        advice = "It must take any length, and only the parameters that a step creates."
        for first in (jax.ShapeDtypeStruct((time, _BATCH), bool), None):
            with _explained(module, f"`unroll` of {_words(xs)} with first={_words(first)}", advice):
                require(
                    result("unroll", memory, xs, first), (memory, outputs), "what `unroll` gives"
                )
            advice = "`first` is None where no episode starts."


class _Trial:
    """Runs a memory on random inputs, as an agent does and as training does."""

    def __init__(self, module: MemoryModule) -> None:
        self.module, random = module, np.random.default_rng(0)

        def nonzero(x: Array) -> np.ndarray:  # A layer that starts at zero would hide any fault.
            return np.where(np.any(np.asarray(x)), x, 0.1 * random.random(x.shape).astype(x.dtype))

        self.params = jax.tree.map(nonzero, jax.jit(lambda: _init(module))())
        shape = 2, _BEFORE + _TIME + _AFTER, _BATCH, module.inputs
        self.x, self.other = random.standard_normal(shape, np.float32)
        self.first = np.zeros(shape[1:3], bool)
        for step, sequence in _STARTS:
            self.first[_BEFORE + step, sequence] = True

    def _steps(
        self, params: Params, memory: Memory, x: Array, first: Array
    ) -> tuple[Memory, Array]:
        def step(memory: Memory, given: tuple[Array, Array]) -> tuple[Memory, Any]:
            memory = self.module.emptied(memory, given[1])
            memory = self.module.apply(params, memory, given[0], method="update")
            return memory, self.module.apply(params, memory, method="read")

        return jax.lax.scan(jax.vmap(step), memory, (x, first))

    def stepped(self, params: Params, x: Array, first: Array) -> Array:
        """Every output, and again the second stretch's last, as in `unrolled`."""
        empty = jax.vmap(self.module.initial, axis_size=_BATCH)()
        outputs = self._steps(params, empty, x, first)[1]
        return jnp.concatenate([outputs, outputs[None, _BEFORE + _TIME - 1]])

    def unrolled(self, params: Params, x: Array, first: Array | None) -> Array:
        """Every output, where the second stretch is unrolled, then `read` of what it left."""
        empty = jax.vmap(self.module.initial, axis_size=_BATCH)()
        never, end = jnp.zeros(x.shape[:2], bool), _BEFORE + _TIME
        memory, early = self._steps(params, empty, x[:_BEFORE], never[:_BEFORE])
        starts = None if first is None else first[_BEFORE:end]
        unrolled: Any = self.module.apply(params, memory, x[_BEFORE:end], starts, method="unroll")
        memory, middle = unrolled
        last: Any = self.module.apply(params, memory, method="read")
        late = self._steps(params, memory, x[end:], never[end:])[1]
        return jnp.concatenate([early, middle, late, last[None]])

    def check_outputs(self) -> None:
        stepped, unrolled = jax.jit(self.stepped), jax.jit(self.unrolled)
        for first in (self.first, None):
            starts = np.zeros_like(self.first) if first is None else first
            wanted = np.asarray(stepped(self.params, self.x, starts))
            if not np.isfinite(wanted).all():
                raise _fault(self.module, "the steps give outputs that are not finite.")
            run = functools.partial(unrolled, self.params, first=first)
            if (wrong := _differs(run(self.x), wanted)).any():
                raise _fault(self.module, self._diagnosis(run, wanted, wrong, first is not None))

    def _diagnosis(self, run: Any, wanted: np.ndarray, wrong: np.ndarray, resets: bool) -> str:
        found, end = np.asarray(run(self.x)), _BEFORE + _TIME
        step: np.ndarray = np.arange(len(self.x))[:, None]
        sequence: np.ndarray = np.arange(_BATCH)[None]

        def moved_by(changed: np.ndarray) -> np.ndarray:
            return _differs(run(np.where(changed[..., None], self.other, self.x)), found)

        if not np.isfinite(found).all():
            return "the parallel form differs from the steps: its outputs are not all finite."
        if moved_by(sequence != 1)[:, 1].any():
            return "the sequences of a batch leak into each other. Each must be taken alone."
        if any(moved_by(step >= t)[:t].any() for t in range(_BEFORE + 1, end)):
            return "the future leaks into the past: an output of `unroll` depends on later inputs."
        for start, one in _STARTS if resets else ():
            if moved_by(step < _BEFORE + start)[_BEFORE + start : end, one].any():
                return (
                    "an episode leaks into the next: where `first` is true, `unroll` must go on "
                    "from `initial()`, before it takes that step's input."
                )
        if not wrong[:end].any():
            words = "its outputs are right, but the memory that it returns is not the last one."
        elif wrong[_BEFORE, -1] and not moved_by(step < _BEFORE)[_BEFORE, -1]:
            words = "it ignores the memory that it is given, from which a sequence must start."
        else:
            words = (
                f"by up to {np.abs(found - wanted).max():.2g}, first at step "
                f"{wrong.any(1).argmax() - _BEFORE} of {_TIME}."
            )
        return (
            f"the parallel form differs from the steps{'' if resets else ' if first=None'}: {words}"
        )

    def check_gradients(self) -> None:
        def gradient(form: Any) -> Any:
            def loss(params: Params, x: Array) -> Array:
                return jnp.sin(form(params, x, self.first)).sum()

            by_params, by_input = jax.jit(jax.grad(loss, (0, 1)))(self.params, self.x)
            return jax.tree.map(np.asarray, {"input": by_input, **by_params.get("params", {})})

        wanted, found = gradient(self.stepped), gradient(self.unrolled)
        floor = _TOLERANCE * max(np.abs(x).max(initial=0) for x in jax.tree.leaves(wanted))
        for (path, a), b in zip(
            jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True
        ):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not np.isfinite(b).all():
                raise _fault(self.module, f"the steps' gradient for `{name}` is not finite.")
            if not np.allclose(a, b, 0, 5 * _TOLERANCE * (np.abs(b).max(initial=0) + floor)):
                words = f"its outputs are right, but its gradient for `{name}` is not."
                raise _fault(self.module, f"the parallel form differs from the steps: {words}")


def _differs(found: Array, wanted: np.ndarray) -> np.ndarray:
    """[time, batch], where the outputs differ by more than rounding."""
    return np.asarray(~np.isclose(found, wanted, 0, _TOLERANCE * np.abs(wanted).max()).all(-1))
