"""Build a stored run's task by the rules that it trained under.

A user's factory builds its adapter itself, so no setting of the run could carry these. Before
format 3, a gymnax `Discrete` observation was one float, a Gymnasium observation was cast to its
declared type, a factory's time limit outranked a longer `horizon`, and less was refused.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_BEFORE_FORMAT_3 = contextvars.ContextVar("before_format_3", default=False)


@contextlib.contextmanager
def of_format(version: int) -> Iterator[None]:
    """Build tasks as they were built for a run that began in this format."""
    token = _BEFORE_FORMAT_3.set(version < 3)
    try:
        yield
    finally:
        _BEFORE_FORMAT_3.reset(token)


def are_current() -> bool:
    return not _BEFORE_FORMAT_3.get()
