"""What a finite task assumes where the user is silent."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

# The discount at which the rest of an endless episode counts for no more than rounding does.
NEGLIGIBLE_WEIGHT = 1e-6
LONGEST_HORIZON = 15_000

_stored = contextvars.ContextVar("stored", default=False)


def default_horizon(discount: float) -> int:
    """The steps until the discount has fallen to a negligible weight, or else the longest."""
    if _stored.get():
        return 100
    if discount**LONGEST_HORIZON > NEGLIGIBLE_WEIGHT:
        return LONGEST_HORIZON
    return math.ceil(math.log(NEGLIGIBLE_WEIGHT, discount)) if discount else 1


def default_axes() -> str | None:
    """The order of tables whose shape does not reveal it. With None, they are refused."""
    return "SAS" if _stored.get() else None


@contextlib.contextmanager
def as_before_format_3() -> Iterator[None]:
    """The defaults of an earlier run, whose own task file builds an MDP that no setting reaches."""
    token = _stored.set(True)
    try:
        yield
    finally:
        _stored.reset(token)
