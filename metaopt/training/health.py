"""Warn early of a run that cannot be learning anything."""

import logging
from collections.abc import Mapping

import jax
import numpy as np

from metaopt.runs import named_arrays
from metaopt.types import Params

_ENOUGH_EPISODES = 10
_LOG = logging.getLogger(__name__)


def finite_seeds(params: Params, seeds: int) -> np.ndarray:
    """Which seeds of stacked parameters are free of NaN and infinity."""
    finite = np.ones(seeds, bool)
    for x in jax.tree.leaves(params):
        finite &= np.isfinite(x).all(axis=tuple(range(1, x.ndim)))
    return finite


class Health:
    """Watches the updates of one process's stretch of a run. It gives each warning once."""

    def __init__(self, updates: int) -> None:
        self._updates, self._seen = updates, 0
        self._totals = {"episodes": 0.0, "diverged": 0.0, "return": 0.0}
        self._first_params: int | None = None
        self._said: set[str] = set()

    def note_updates(self, count: int, metrics: Mapping[str, np.ndarray]) -> None:
        self._seen += count
        for name in self._totals.keys() & metrics.keys():
            self._totals[name] += np.abs(metrics[name][..., 0]).sum()
        episodes, diverged, earned = self._totals.values()
        if episodes < _ENOUGH_EPISODES and self._seen < self._updates:
            return
        if diverged > episodes / 2:
            self._say(
                "The simulation diverged in %s of %s episodes so far, so the agent can learn "
                "little or nothing. A diverged step, whose observation or reward is not finite, "
                "ends its episode and earns 0. Check the task; in MuJoCo, try a smaller timestep.",
                *(f"{diverged:,.0f}", f"{episodes:,.0f}"),
            )
        elif episodes and "return" in metrics and not earned and self._seen >= self._updates / 4:
            self._say("Every one of %s episodes so far has had a return of 0.", f"{episodes:,.0f}")

    def note_params(self, params: Params, last: bool) -> None:
        """Only the first and the last are looked at."""
        if self._first_params is None:
            self._first_params = named_arrays.checksum(named_arrays.to_named(params))
        elif last and self._seen == self._updates:
            now = named_arrays.checksum(named_arrays.to_named(params))
            if now == self._first_params:
                self._say("No parameter has changed in %s updates.", f"{self._updates:,}")

    def _say(self, warning: str, *values: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            _LOG.warning(warning, *values)
