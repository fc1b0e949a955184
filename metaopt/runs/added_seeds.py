"""Add seeds to a run: train them in a folder within it until they have caught up, then merge.

The merge writes every file with the new seeds after the old, and run.json last. Readers take only
as many seeds as run.json names, so a merge that is cut short harms nothing and can be repeated.
"""

import re
import shutil
from pathlib import Path

import numpy as np

from metaopt.runs import checkpoints, metric_log, named_arrays, snapshots
from metaopt.runs.added_steps import restored_state
from metaopt.runs.checkpoints import Checkpoint
from metaopt.runs.named_arrays import Named
from metaopt.runs.run import Run
from metaopt.types import State

FOLDER = "more_seeds"


def next_seeds(run: Run, wanted: int) -> range:
    """The seeds to add next, on the way to `wanted` in all: those already begun, or else all."""
    first = run.experiment.seed_numbers.stop
    end = run.experiment.seed + wanted
    names = (re.fullmatch(rf"{first}-(\d+)", path.name) for path in (run.path / FOLDER).glob("*"))
    begun = [int(name[1]) + 1 for name in names if name and int(name[1]) < end]
    return range(first, max(begun, default=end))


def folder_of(run: Run, seeds: range) -> Path:
    return run.path / FOLDER / f"{seeds[0]}-{seeds[-1]}"


def milestones(run: Run, last: int) -> tuple[list[int], set[int]]:
    """The run's own, up to update `last`. They follow from its settings only if it never grew."""
    size = run.learner.steps_per_update
    stored = snapshots.find(run.path).items()
    with_snapshots = {step // size for step, path in stored if snapshots.is_lasting(path)}
    with_rows = with_snapshots | {0} | {row["update"] for row in run.metrics()}
    return sorted(update for update in with_rows if update <= last), with_snapshots


def restore_checkpoint(folder: Path, last: int) -> Checkpoint | None:
    checkpoint = checkpoints.restore(folder / checkpoints.FOLDER)
    if checkpoint is None or checkpoint.update > last:  # The run fell back to an older checkpoint.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return None
    return checkpoint


def merge_seeds(run: Run, old: Checkpoint | None, folder: Path, shapes: State) -> Checkpoint | None:
    """Write all but run.json, and return the checkpoint of all seeds if the run had one."""
    new = checkpoints.restore(folder / checkpoints.FOLDER)
    assert new is not None
    count, theirs = len(run.seeds), snapshots.find(folder)
    for step, path in snapshots.find(run.path).items():
        if step in theirs:
            parts = snapshots.read(path, count), snapshots.read(theirs[step], len(new.alive))
            named_arrays.write(path, _joined(*parts))
        else:  # Written after the checkpoint, so it will be written again.
            path.unlink()
    last = max(theirs)
    if last not in snapshots.find(run.path) and old:
        arrays = _joined(run.params_in(old), snapshots.read(theirs[last], len(new.alive)))
        snapshots.save(run.path, last, arrays, lasting=False)
    rows = sorted([*((old and old.rows) or run.metrics()), *(new.rows or [])], key=metric_log.place)
    metric_log.rewrite(run.path, rows)
    if old is None:
        return None
    states = (
        restored_state(run.path, part.state, named_arrays.with_seeds(shapes, len(part.alive)))
        for part in (old, new)
    )
    sums = {
        name: old.sums.get(name, [[0.0] * len(totals[0])] * count) + totals
        for name, totals in new.sums.items()
    }
    state = _joined(*map(named_arrays.to_named, states))
    merged = Checkpoint(old.update, state, sums, old.alive + new.alive, rows)
    checkpoints.save(run.path / checkpoints.FOLDER, merged, kept=1)
    return merged


def _joined(old: Named, new: Named) -> Named:
    return {name: np.concatenate([x, new[name].view(x.dtype)]) for name, x in old.items()}
