"""A progress bar on a terminal, and plain lines anywhere else."""

import collections
import logging
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import tqdm

from metaopt.runs.metric_log import Row

_LOG = logging.getLogger(__name__)
_HEADLINES = ("gap", "discounted_return", "return", "log_loss")
_LINE_SECONDS = 10.0


class Progress:
    """Counts environment steps per seed. Close it when done."""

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

    def note(self, rows: list[Row], swept: Callable[[int], Mapping[str, float]]) -> None:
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
