"""Call NumPy code from inside jit, vmap and shard_map, once for a whole batch."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from metaopt.types import Array

_LOG = logging.getLogger(__name__)
_last_error: BaseException | None = None


def host_call(
    fill: Callable[..., None], results: tuple[jax.ShapeDtypeStruct, ...], *inputs: Array
) -> tuple[Array, ...]:
    """Run `fill(*outputs, *inputs)` on the host, where it writes into the outputs.

    `results` and `inputs` describe one example, and the first input is a vector. `fill` gets
    arrays [examples, entries], in which nested vmaps have become one batch.
    """

    def on_rows(outputs: tuple[Any, ...], *buffers: Any) -> None:
        arrays = [np.asarray(buffer) for buffer in (*outputs, *buffers)]
        size = math.prod(arrays[len(outputs)].shape[:-1])
        try:
            if size:
                fill(*(array.reshape(size, -1) for array in arrays))
        except Exception as error:
            keep_error(error)
            raise

    def allocate_and_fill(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        batch_shape = arrays[0].shape[:-1]
        outputs = tuple(np.empty(batch_shape + result.shape, result.dtype) for result in results)
        on_rows(outputs, *map(np.array, arrays))
        return outputs

    if jax.default_backend() == "cpu":  # Here XLA lends its own buffers, and nothing is copied.
        outputs = buffer_callback(
            lambda _, *buffers: on_rows(*buffers), results, vmap_method="broadcast_all"
        )(*inputs)
    else:
        outputs = jax.pure_callback(
            allocate_and_fill, results, *inputs, vmap_method="broadcast_all"
        )
    # Under `shard_map`, JAX takes a callback's outputs to be the same on every device.
    axes = {axis for value in inputs for axis in jax.typeof(value).manual_axis_type.varying}
    return jax.lax.pcast(outputs, tuple(axes), to="varying") if axes else outputs


def keep_error(error: Exception) -> None:
    """Keep what a callback is about to raise, for `original_errors`."""
    global _last_error
    # Said at once: if another device waits for this one, XLA aborts the process later.
    _LOG.error("The environment raised %s: %s", type(error).__name__, error)
    _last_error = error


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Raise the exception that a host call raised, in place of XLA's report of it."""
    global _last_error
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as report:
        error, _last_error = _last_error, None
        if error is None or type(error).__name__ not in str(report):
            raise
        raise error from error.__cause__
