"""What the solvers share: their precision and their size limit."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError

MAX_TABLE_BYTES = 2**30


class TooLargeError(UsageError):
    """A table would exceed a size limit."""


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def in_float64(function: Callable[..., Any], *args: Any) -> Any:
    """Call a compiled function in float64 on the CPU, and return NumPy arrays.

    With traced arguments it instead joins the caller's program, in the caller's precision.
    """
    if is_traced(args):
        return function(*args)
    device = None
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        device = jax.local_devices(backend="cpu")[0]
    with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(device):
        return jax.tree.map(np.asarray, function(*args))


def as_floats(*values: Any) -> list[Any]:
    """Arguments for `in_float64`. Concrete values lose no precision on the way."""
    return [jnp.asarray(v, float) if is_traced(v) else np.asarray(v, float) for v in values]


def as_table(values: Any) -> jax.Array:
    """A float32 array, which is safe to cache if `values` is concrete, even under a trace."""
    if is_traced(values):
        return values.astype(jnp.float32)
    with jax.core.eval_context():
        return jnp.asarray(np.asarray(values, np.float32))


def check_table_size(table: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        amount = f"{size / 2**30:,.1f} GiB" if size < 2**50 else "over a million GiB"
        limit = f"{MAX_TABLE_BYTES / 2**30:g} GiB"
        raise TooLargeError(f"{table} would take {amount}. The limit is {limit}.")
