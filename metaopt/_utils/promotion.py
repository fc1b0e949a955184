"""Our code runs with JAX set to refuse implicit promotion. Not every library does."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    """JAX's default promotion, for a call into a library that relies on it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
