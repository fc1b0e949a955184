"""What the user says about their table of trials."""

import codecs
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.trials.reader.columns import Given
from metaopt.trials.reader.remarks import DOUBTS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """`score_trials` describes the fields."""

    columns: Given | None = None
    arms: Sequence[Any] | None = None
    missed: Sequence[Any] = ()
    forced: int = 0
    encoding: str | None = None
    decimal: str | None = None
    win: float | None = None
    empty_reward: float | None = None
    accept: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.count(0, forced=self.forced)
        for name in "missed", "accept":
            if np.ndim(value := getattr(self, name)) == 0:
                object.__setattr__(self, name, list(value) if isinstance(value, set) else [value])
        for doubt in self.accept:
            checks.choice("value of accept", doubt, DOUBTS)
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        numbers = {"win": self.win, "empty_reward": self.empty_reward}
        checks.finite(**{name: value for name, value in numbers.items() if value is not None})
        if self.arms is not None and np.ndim(self.arms) != 1:
            raise UsageError(f"arms must be a list of labels, got {self.arms!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise UsageError(f"Unknown encoding {self.encoding!r}. Try cp1252.") from error
