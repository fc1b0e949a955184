"""Check what an environment's methods return, with a message that names the method."""

from typing import Any

import jax
import numpy as np

from metaopt._utils.checks import UsageError


def described(value: Any) -> str:
    """A value with each array as its type and shape, as in `(float32 of shape (2,), {})`."""

    class Shown(str):
        __repr__ = str.__str__

    def leaf(x: Any) -> Any:
        return Shown(f"{x.dtype} of shape {x.shape}") if hasattr(x, "shape") else x

    return f"{jax.tree.map(leaf, value)!r:.300}"


def unpacked(method: str, result: Any, *names: str) -> tuple[Any, ...]:
    """`result`, which must be a tuple with an entry for each name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise UsageError(f"{method} must return ({', '.join(names)}), got {described(result)}.")
    return tuple(result)


def require_single(method: str, **values: Any) -> None:
    for name, value in values.items():
        sizes = [np.size(leaf) for leaf in jax.tree.leaves(value)]
        if sizes != [1] or isinstance(value, dict):
            advice = " Add up several objectives with weights." if name == "reward" else ""
            raise UsageError(
                f"{method} must return one number as `{name}`, got {described(value)}.{advice}"
            )


def require_same_shapes(reset: str, first: Any, step: str, later: Any, what: str) -> None:
    """A compiled loop carries one structure of arrays, whose shapes cannot change."""
    structure: Any = jax.tree.structure(first)
    if structure != jax.tree.structure(later):
        raise UsageError(
            f"{reset} and {step} must return a {what} of one structure, got {described(first)} and "
            f"{described(later)}."
        )
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(later), strict=True):
        if a.shape != b.shape:
            raise UsageError(
                f"{reset} returns {what}{jax.tree_util.keystr(path)} with the shape {a.shape}, "
                f"but {step} with {b.shape}."
            )
