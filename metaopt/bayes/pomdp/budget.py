"""When the solver must stop."""

import time

# A unit of work is about a nanosecond of one core.
DEFAULT_WORK = 8e9


class Budget:
    """A time limit, or else an amount of work.

    Work is estimated from the sizes of arrays. The solver divides its effort by that count alone,
    so without a time limit its result does not depend on the machine's speed or load.
    """

    def __init__(self, seconds: float | None = None, work: float = DEFAULT_WORK) -> None:
        self._seconds, self._limit = seconds, work
        self._began = time.monotonic()
        self.work = 0.0

    def spend(self, work: float) -> None:
        self.work += work

    def affords(self, work: float) -> bool:
        """Whether this much more work should end within the limit."""
        return self.used + work / (1e9 * self._seconds if self._seconds else self._limit) <= 1

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def used(self) -> float:
        """The share that is gone, which reaches 1 at the limit."""
        return self.work / self._limit if self._seconds is None else self.elapsed / self._seconds
