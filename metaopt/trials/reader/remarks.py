"""What the reader tells the user, so that no file is misread in silence."""

import dataclasses
from collections.abc import Collection, Iterable, Sized
from itertools import islice

from metaopt._utils.checks import UsageError

# The readings that are in doubt until the user accepts them by name.
DOUBTS = {
    "unseen_rewards": "the player saw no reward on those trials",
    "own_labels": "each episode has labels of its own",
    "two_rewards": "they are Gaussian all the same",
    "outliers": "it was really paid",
    "empty_is_free": "zeros and empty cells are both free choices",
    "names": "it is a name of its own",
    "skips": "the numbers only give the order",
    "single_trials": "every episode really had one trial",
    "line_breaks": "it really is one cell",
    "padding": "they are not trials",
}


@dataclasses.dataclass
class Remarks:
    """`reading` says how each aspect of the data was read, and `warnings` what looks unusual.

    A reading that could give a wrong gap is never just a warning, but is refused.
    """

    accepted: Collection[str] = ()
    reading: dict[str, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def refuse_unless_accepted(self, name: str, cause: str) -> None:
        """Refuse, unless the user has accepted this one of the `DOUBTS`."""
        if name not in self.accepted:
            raise UsageError(f"{cause} If {DOUBTS[name]}, give --accept={name}.")

    def note(self, aspect: str, how: str) -> None:
        self.reading[aspect] = "; ".join(filter(None, [self.reading.get(aspect), how]))


def abridged(items: Iterable, limit: int = 6, total: int | None = None) -> str:
    """The first few items, and how many more there are of `total`, by default their number."""
    total = len(items) if total is None and isinstance(items, Sized) else total or 0
    shown = ", ".join(str(item) for item in islice(items, limit))
    return shown + (f" and {total - limit:,} more" if total > limit else "")


def quoted(texts: Iterable[str], limit: int = 6) -> str:
    texts = list(texts)
    return abridged((f"{text[:40]!r}" for text in texts), limit, len(texts))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
