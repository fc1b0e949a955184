"""Presets, which go on top of any experiment. Each is a file in experiments/presets/."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from metaopt.config import settings
from metaopt.config.experiment import setting_paths
from metaopt.config.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """A preset's file.

    Attributes:
        episodes: Of the evaluation that follows training.
        set: Tables of settings. Each applies to the experiments that have all of them.
    """

    episodes: int
    set: tuple[Mapping[str, Any], ...]

    def settings_for(self, given: Settings) -> Settings:
        """What it sets in an experiment, by dotted path."""
        known = setting_paths(given)
        flat: Settings = {}
        for table in map(settings.flattened, self.set):
            if table.keys() <= known:
                flat |= table
        if "seeds" in flat:  # Every swept value keeps a seed.
            swept = settings.flattened(settings.section(given, "sweep")).values()
            lengths = [len(values) for values in swept if isinstance(values, tuple) and values]
            flat["seeds"] = math.lcm(flat["seeds"], *lengths)
        return flat
