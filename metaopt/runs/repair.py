"""Take up a run's newest checkpoint, and repair from it what the folder has lost.

Every stored array has a checksum. A damaged checkpoint is renamed, and the one before is used. If
both are damaged, training is refused and nothing is deleted. An unfinished run without checkpoints
moves its files to `before_restart/`, and starts again. Lost metric rows and a lost last snapshot
are rebuilt from the checkpoint.
"""

import contextlib
import logging
import shutil

from metaopt._utils.checks import UsageError
from metaopt.runs import checkpoints, metric_log, snapshots, tensorboard
from metaopt.runs.checkpoints import Checkpoint
from metaopt.runs.run import Run

_SET_ASIDE = "before_restart"
_LOG = logging.getLogger(__name__)


def restore_checkpoint(run: Run) -> Checkpoint | None:
    """The checkpoint to go on from, with its metric rows. Hold the lock for this."""
    checkpoint = checkpoints.restore(run.path / checkpoints.FOLDER)
    if checkpoint is None:
        return None
    checkpoint = checkpoint.of_seeds(run.experiment.seed_numbers)
    if checkpoint.rows is None:
        rows = [row for row in run.metrics() if row["update"] <= checkpoint.update]
        checkpoint = checkpoint._replace(rows=rows)
    else:
        _repair_rows(run, checkpoint.rows)
    _repair_snapshot(run, checkpoint)
    return checkpoint


def _repair_rows(run: Run, saved: list[metric_log.Row]) -> None:
    seeds = run.experiment.seed_numbers
    written = [row for row in metric_log.read_rows(run.metrics_path) if row["seed"] in seeds]
    if written[: len(saved)] != saved:
        _LOG.warning("%s was damaged, and is rebuilt from the checkpoint.", run.metrics_path)
        metric_log.rewrite(run.path, saved)


def _repair_snapshot(run: Run, checkpoint: Checkpoint) -> None:
    step = checkpoint.update * run.learner.steps_per_update
    found = snapshots.find(run.path)
    if (path := found.get(step)) is None and step < max(found, default=0):
        return  # It gave way to a later one, whose checkpoint was never written.
    if path is not None:
        with contextlib.suppress(UsageError):
            snapshots.read(path, len(run.seeds))
            return
    _LOG.warning("The snapshot of step %s was lost, and is rebuilt from the checkpoint.", step)
    lasting = step == run.total_steps or (path is not None and snapshots.is_lasting(path))
    snapshots.save(run.path, step, run.params_in(checkpoint), lasting=lasting)


def set_records_aside(run: Run) -> None:
    """Keep what an unfinished run with no checkpoint had recorded, as it starts again."""
    folder = run.path / _SET_ASIDE
    while folder.exists():
        folder = folder.with_name(f"{folder.name}_")
    _LOG.warning(
        "%s is unfinished and has no checkpoint, so it starts again from step 0. Its metrics and "
        "snapshots so far are moved to %s.",
        *(run.path, folder),
    )
    folder.mkdir()
    for name in (metric_log.FILE, snapshots.FOLDER):
        if (run.path / name).exists():
            (run.path / name).rename(folder / name)
    shutil.rmtree(run.path / tensorboard.FOLDER, ignore_errors=True)
