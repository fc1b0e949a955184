"""Say how far a long analysis has come."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 15.0


def with_progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """The items, with a line in the log whenever the work on them has long been silent."""
    spoke = time.monotonic()
    for done, item in enumerate(items):
        if done and time.monotonic() - spoke >= _QUIET_SECONDS:
            of = "" if total is None else f" of {total:,}"
            logging.getLogger(__name__).info("  %s: %s%s done.", what, f"{done:,}", of)
            spoke = time.monotonic()
        yield item
