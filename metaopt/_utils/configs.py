"""What a dataclass of settings may say about itself, beyond the checks that it makes when built."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from metaopt.types import Spec


class Idle(NamedTuple):
    """Why some settings have no effect.

    Attributes:
        names: The settings, apart by spaces. One in another section has its dotted path.
        switch: The setting that would give them one. Unless the user chose it, they are refused.
        refused: They are refused whatever the user chose.
    """

    names: str
    reason: str
    switch: str | None = None
    refused: bool = False


class BaseConfig:
    """The defaults, which also hold for a user's dataclass that does not inherit from this."""

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        """What has no effect on this task, given the other settings and the paths in `swept`."""
        yield from ()

    def check_steps(self, steps: int) -> None:
        """Refuse a new run that is too short to learn anything."""
