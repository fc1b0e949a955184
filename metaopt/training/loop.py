"""The training loop of one process: a host loop around a compiled chunk of updates."""

import bisect
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt.config.experiment import LogConfig
from metaopt.runs import added_steps, checkpoints, locks, metric_log, named_arrays, snapshots
from metaopt.runs.checkpoints import Checkpoint
from metaopt.runs.metric_log import Row, Sums
from metaopt.training import hosts, signals, warm_start
from metaopt.training.monitor import monitor_for
from metaopt.training.progress import Health, Progress
from metaopt.training.seeds import MAX_CHUNK, SeedGroup, finite_seeds
from metaopt.types import Params

_CHUNK_SECONDS = 2.0  # Long enough to hide the host's work, short enough to answer Ctrl-C.
_LOG = logging.getLogger(__name__)


def milestones(updates: int, log: LogConfig) -> tuple[list[int], set[int]]:
    """The updates after which metric rows are written, and those of them with a snapshot."""

    def evenly(count: int) -> set[int]:
        return {math.ceil(updates * (i + 1) / count) for i in range(count)}

    # From the last update backwards, so that a single snapshot is the final one.
    geometric = np.geomspace(updates, max(1, updates / 1000), log.snapshots).round().astype(int)
    with_snapshots = {0, *geometric.tolist(), *evenly(4)}
    return sorted(with_snapshots | evenly(log.rows)), with_snapshots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How far the loop goes, and what it records on the way.

    Attributes:
        last: The update at which it ends.
        rows_at: The updates with metric rows, in order. `snapshots_at` are some of them.
        first_seed: Of the whole run, which picks the episodes on which the gap is logged.
        catches_up: Whether it trains added seeds, and must reach `last` even if all turn NaN.
        callback: Gets each metric row once it is written.
        on_save: Called on the leader after each checkpoint, and on resuming from one.
    """

    last: int
    rows_at: list[int]
    snapshots_at: set[int]
    first_seed: int
    catches_up: bool = False
    checkpoint_seconds: float
    callback: Callable[[Row], object] | None
    on_save: Callable[[], None]


class TrainingLoop:
    """Trains a group of seeds in a folder. Every process runs one, and the leader's writes."""

    def __init__(self, folder: Path, group: SeedGroup, plan: Plan) -> None:
        self.folder, self.group, self.plan = folder, group, plan
        self.config, self.leader = group.experiment, hosts.is_leader()
        self.update, self.saved_at = 0, -1
        self.sums, self.alive = Sums(), np.ones(self.config.seeds, bool)
        self.rows: list[Row] = []
        self.state: Any = None
        self.health = Health(plan.last)
        self.callback_error: BaseException | None = None

    @property
    def step(self) -> int:
        return self.update * self.group.learner.steps_per_update

    def train(self, checkpoint: Checkpoint | None, initial_params: Params = None) -> None:
        """Go on from `checkpoint`. Without one, start afresh or from `initial_params`."""
        if checkpoint:
            self._restore(checkpoint)
        total = self.plan.last * self.group.learner.steps_per_update
        self.progress = Progress(self.config.name, self.step, total, self.leader)
        with signals.deferred() as received, contextlib.closing(self.progress):
            if self.leader:
                self._begin(fresh=checkpoint is None)
            if checkpoint is None:
                self._start(initial_params)
            elif self.leader:
                self.plan.on_save()
            stop = self._loop(received)
            self._save()
        hosts.on_leader(self._raise_callback_error)  # No process says "Saved" before it is so.
        if stop:
            message = f"Saved at step {self.step:,}. Run the same command to resume."
            raise signals.Interrupted(message, stop)
        if not self.alive.any() and not self.plan.catches_up:
            _LOG.warning("Every seed has turned NaN, so the run ends at step %s.", f"{self.step:,}")

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.update = self.saved_at = checkpoint.update
        state = added_steps.restored_state(self.folder, checkpoint.state, self.group.state_shapes)
        self.state = self.group.restore(state)
        self.sums, self.alive = Sums(checkpoint.sums), np.array(checkpoint.alive)
        self.rows = list(checkpoint.rows or [])

    def _begin(self, fresh: bool) -> None:
        where = f"{self.group.mesh.size} {jax.default_backend()} device(s)"
        verb = "Starting" if fresh else f"Resuming at step {self.step:,}:"
        _LOG.info("%s %s seed(s) on %s.", verb, self.config.seeds, where)
        metric_log.rewrite(self.folder, self.rows)  # Later rows will be written again.
        self.monitor = monitor_for(self.group, self.plan.first_seed)
        wanted = self.config.log.monitor_episodes and "log.monitor_episodes" in self.config.chosen
        if wanted and not self.monitor:
            _LOG.warning("log.monitor_episodes has no effect: this task has no optimal agent.")

    def _start(self, params: Params) -> None:
        group = self.group
        self.state = group.init() if params is None else warm_start.initial_state(group, params)
        self._record()
        self._save()

    def _loop(self, received: Callable[[], int]) -> int:
        """Returns the number of the signal that stopped it, or 0."""
        chunk, due, saved_time = 1, 0, time.monotonic()
        while True:
            failed = int(self.callback_error is not None)
            chunk, due, stop, failed = hosts.largest(chunk, due, received(), failed)
            goes_on = self.alive.any() or self.plan.catches_up
            if stop or failed or self.update == self.plan.last or not goes_on:
                return stop
            if due:
                self._save()
                saved_time = time.monotonic()
            chunk = self._advance(chunk)
            due = int(time.monotonic() - saved_time >= self.plan.checkpoint_seconds)

    def _advance(self, chunk: int) -> int:
        """Run up to `chunk` updates, and return how many the next chunk should have."""
        later = self.plan.rows_at[bisect.bisect_right(self.plan.rows_at, self.update) :][:1]
        count = min(chunk, *(update - self.update for update in (*later, self.plan.last)))
        began = time.monotonic()
        self.state, updates = self.group.advance(self.state, self.update, count, self.alive)
        rate = count / max(time.monotonic() - began, 1e-6)
        self.sums.add(updates)
        self.update += count
        if self.leader:
            self.health.note_updates(count, updates)
        if self.update in later:
            self._record()
        self.progress.reach(self.step)
        return int(np.clip(rate * _CHUNK_SECONDS, 1, MAX_CHUNK))

    def _record(self) -> None:
        params = self.group.params(self.state)
        arrays, finite = named_arrays.to_named(params), finite_seeds(params, self.config.seeds)
        if self.leader:
            locks.require_held(self.folder)
            rows = self._rows(arrays, finite)
            metric_log.append(self.folder, rows)
            self.rows += rows
            self.progress.note_rows(rows, self.config.swept)
            self.health.note_params(arrays)
            if self.update in self.plan.snapshots_at:
                snapshots.save(self.folder, self.step, arrays, lasting=True)
            self._call_back(rows)
        self.sums, self.alive = Sums(), self.alive & finite

    def _rows(self, params: named_arrays.Named, finite: np.ndarray) -> list[Row]:
        gaps: list[dict[str, float]] = [{}] * self.config.seeds
        if self.monitor:
            gaps = self.monitor(named_arrays.from_named(params, self.group.param_shapes))
        rows = []
        for index in np.flatnonzero(self.alive).tolist():
            row: Row = {"seed": self.config.seed + index, "step": self.step, "update": self.update}
            if not finite[index]:
                _LOG.warning("Seed %s turned NaN by step %s.", row["seed"], f"{self.step:,}")
                rows.append(row | {"nan": 1})
                continue
            rows.append(row | gaps[index] | self.sums.values(index))
        return rows

    def _call_back(self, rows: list[Row]) -> None:
        if self.plan.callback is None:
            return
        try:
            for row in rows:
                self.plan.callback(dict(row))
        except BaseException as error:  # Raised again once the run is saved.
            self.callback_error = error

    def _raise_callback_error(self) -> None:
        if (error := self.callback_error) is not None:
            error.add_note(f"The run is saved at step {self.step:,}; the same call resumes it.")
            raise error

    def _save(self) -> None:
        if self.saved_at == self.update:
            return
        state, self.saved_at = self.group.fetch(self.state), self.update
        params = None if self.update in self.plan.snapshots_at else self.group.params(self.state)
        if not self.leader:
            return
        locks.require_held(self.folder)
        if self.update not in self.plan.snapshots_at:
            snapshots.save(self.folder, self.step, named_arrays.to_named(params), lasting=False)
        progress = self.sums.as_lists(), self.alive.tolist(), self.rows
        checkpoint = Checkpoint(self.update, named_arrays.to_named(state), *progress)
        checkpoints.save(self.folder / checkpoints.FOLDER, checkpoint)
        self.plan.on_save()
