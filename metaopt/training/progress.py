"""What a run says as it trains: how far it is, and whether it can be learning anything."""

import collections
import logging
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np
import tqdm

from metaopt.runs import named_arrays
from metaopt.runs.metric_log import Row

_LOG = logging.getLogger(__name__)
_HEADLINES = ("gap", "discounted_return", "return", "log_loss")
_LINE_SECONDS = 10.0
_ENOUGH_EPISODES = 10


class Progress:
    """A bar of the steps per seed on a terminal, and plain lines elsewhere. Close it when done."""

    def __init__(self, name: str, start: int, total: int, shown: bool) -> None:
        self._name, self._total, self._shown = name, total, shown
        self._headline = ""
        self._last_step, self._last_time, self._lines = start, time.monotonic(), 0
        self._bar = tqdm.tqdm(
            desc=name,
            initial=start,
            total=total,
            unit="step",
            unit_scale=True,
            dynamic_ncols=True,
            disable=not (shown and sys.stderr.isatty()),
        )

    def note_rows(self, rows: list[Row], swept: Callable[[int], Mapping[str, float]]) -> None:
        """Show the median over seeds of the most telling metric, for each value of a sweep."""
        for name in _HEADLINES:
            groups = collections.defaultdict(list)
            for row in rows:
                if row.get(name) is not None:
                    groups[tuple(swept(row["seed"]).values())].append(row[name])
            if groups:
                medians = (f"{statistics.median(values):.4g}" for values in groups.values())
                self._headline = f"{name} {' | '.join(medians)}"
                return

    def reach(self, step: int) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(self._headline, refresh=False)
            self._bar.update(step - self._bar.n)
            return
        elapsed = time.monotonic() - self._last_time
        if self._shown and (elapsed > _LINE_SECONDS or step == self._total or not self._lines):
            rate = (step - self._last_step) / elapsed
            _LOG.info(
                "%s: step %s of %s (%.0f%%), %s steps/s a seed  %s",
                *(self._name, f"{step:,}", f"{self._total:,}", 100 * step / self._total),
                *(f"{rate:,.0f}", self._headline),
            )
            self._last_step, self._last_time, self._lines = step, time.monotonic(), self._lines + 1

    def close(self) -> None:
        self._bar.close()


class Health:
    """Watches the updates for signs that nothing can be learnt, and warns of each once."""

    def __init__(self, updates: int) -> None:
        self._updates, self._seen = updates, 0
        self._totals = {"episodes": 0.0, "diverged": 0.0, "return": 0.0}
        self._first_params: int | None = None
        self._warned: set[str] = set()

    def note_updates(self, count: int, metrics: Mapping[str, np.ndarray]) -> None:
        self._seen += count
        for name in self._totals.keys() & metrics.keys():
            self._totals[name] += np.abs(metrics[name][..., 0]).sum()
        episodes, diverged, earned = self._totals.values()
        if episodes < _ENOUGH_EPISODES and self._seen < self._updates:
            return
        if diverged > episodes / 2:
            self._warn_once(
                "The simulation diverged in %s of %s episodes so far, so the agent can learn "
                "little or nothing. A diverged step, whose observation or reward is not finite, "
                "ends its episode and earns 0. Check the task; in MuJoCo, try a smaller timestep.",
                *(f"{diverged:,.0f}", f"{episodes:,.0f}"),
            )
        elif episodes and "return" in metrics and not earned and self._seen >= self._updates / 4:
            self._warn_once(
                "Every one of %s episodes so far has had a return of 0.", f"{episodes:,.0f}"
            )

    def note_params(self, params: named_arrays.Named) -> None:
        """Only the first and the last are looked at."""
        if self._first_params is None:
            self._first_params = named_arrays.checksum(params)
        elif self._seen == self._updates and named_arrays.checksum(params) == self._first_params:
            self._warn_once("No parameter has changed in %s updates.", f"{self._updates:,}")

    def _warn_once(self, warning: str, *values: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            _LOG.warning(warning, *values)
