"""Refuse bad input early, with a message that names the cause."""

import difflib
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any


class UsageError(ValueError):
    """A mistake that the user can mend. The command line prints it without a traceback."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not in `known`, suggesting the near ones."""
    known = sorted(known)
    near = difflib.get_close_matches(str(name), known, n=3)
    if near:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {' or '.join(near)}?")
    shown = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
    return UsageError(f"Unknown {kind} {name!r}. Choose from: {shown or '(none)'}.")


def choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise unknown(name, value, choices)


def number(name: str, value: Any, holds: Callable[[Any], bool], wanted: str) -> None:
    """Require a finite number for which `holds` is true. Traced values cannot be checked."""
    jax = sys.modules.get("jax")  # Nothing is traced before JAX is imported.
    if jax and isinstance(value, jax.core.Tracer):
        return
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and holds(value)):
        raise UsageError(f"{name} must be {wanted}, got {value!r}.")


def finite(**values: Any) -> None:
    for name, value in values.items():
        number(name, value, lambda _: True, "a finite number")


def positive(**values: Any) -> None:
    for name, value in values.items():
        number(name, value, lambda x: x > 0, "a positive number")


def non_negative(**values: Any) -> None:
    for name, value in values.items():
        number(name, value, lambda x: x >= 0, "a number of at least 0")


def fraction(**values: Any) -> None:
    for name, value in values.items():
        number(name, value, lambda x: 0 <= x <= 1, "a number from 0 to 1")


def count(minimum: int = 1, maximum: int | None = None, /, **values: Any) -> None:
    """Require whole numbers from `minimum` to `maximum`."""
    limits = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    top = math.inf if maximum is None else maximum
    for name, value in values.items():
        number(
            name,
            value,
            lambda x: isinstance(x, numbers.Integral) and minimum <= int(x) <= top,
            f"a whole number {limits}",
        )


def whole(name: str, value: Any, minimum: int | None = None) -> int:
    """A whole number as an int, however it was written: 30, 30.0 or 1e5."""
    lowest = -math.inf if minimum is None else minimum
    wanted = "a whole number" + ("" if minimum is None else f" of at least {minimum}")
    number(name, value, lambda x: x >= lowest and x == int(x), wanted)
    return int(value)


def flag(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be true or false, got {value!r}.")


def as_tuples(value: Any) -> Any:
    """Lists and arrays as nested tuples, which hash, and paths as text. Named tuples stay."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(as_tuples, value)) if type(value) in (list, tuple) else value
