"""Take a folder for writing: a new one, or one that holds this same experiment."""

import contextlib
import fnmatch
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from metaopt.checks import UsageError
from metaopt.files import PARTIAL_SUFFIX
from metaopt.training import (
    checkpoints,
    comparison,
    manifests,
    metric_log,
    migrations,
    snapshots,
    tensorboard,
)
from metaopt.training.experiment import Experiment
from metaopt.training.manifests import Manifest
from metaopt.training.runs import Run
from metaopt.types import Environment

_LOCK = ".lock"
# What systems, schedulers and loggers put in a folder before training starts.
_HARMLESS = (
    *(".*", "thumbs.db", "desktop.ini", "__macosx", "__pycache__", "lost+found", "icon\r"),
    *("*.log", "*.log.*", "*.out", "*.err", "*.pid", "*.[oe][0-9]*", "*stdout*", "*stderr*"),
    *("log", "logs", "log.txt", "*[._-]log.txt", "out.txt", "output.txt", "wandb", "mlruns"),
)
DERIVED = ("evaluation.json", "summary.png")  # What `metaopt train` adds at the end.


class InUse(UsageError):
    """Another process holds the folder."""


def existing_run(path: Path, experiment: Experiment) -> Run | None:
    """The run to go on with, or None if the folder is free. Anything else is refused, untouched.

    The run may have fewer seeds or steps than `experiment`.
    """
    manifest = stored_manifest(path)
    if manifest is None:
        return None
    experiment = migrations.keeping(experiment, manifest["kept"])
    return Run.known(path, manifest, comparison.stored_experiment(path, manifest, experiment))


def stored_manifest(path: Path) -> Manifest | None:
    """None for a folder that is new, or in which nothing was ever trained."""
    if not (path / manifests.FILE).exists():
        require_empty(path, manifests.FILE)
        return None
    manifest = manifests.read(path)
    trained = (
        any(snapshots.find(path))
        or any(entry.name.partition(".")[0] != "0" for entry in path.glob("checkpoints/[0-9]*"))
        or any(row["step"] for row in metric_log.read_rows(path / metric_log.FILE))
    )
    return manifest if trained else None


def require_empty(path: Path, manifest: str) -> None:
    """Allow only harmless files, and what a crash before the writing of `manifest` can leave."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file, not a folder.")
    allowed = (*_HARMLESS, manifest + PARTIAL_SUFFIX)
    for name in sorted(entry.name for entry in path.glob("*")):
        if not any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in allowed):
            raise UsageError(
                f"{path} is not empty: it holds other files, such as {name}, and no {manifest}. "
                "Use a new or empty --workdir."
            )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, so a killed run leaves none."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InUse(f"{path} is in use by another run.") from None
    with held:
        yield


def create(path: Path, manifest: Manifest, experiment: Experiment, total_steps: int) -> Manifest:
    """Start a run in a free folder, clearing away a start that failed. Hold the lock for this."""
    if stored_manifest(path) is not None:
        raise InUse(f"Another process has just trained in {path}. Run the command again.")
    for folder in (checkpoints.FOLDER, snapshots.FOLDER, tensorboard.FOLDER):
        shutil.rmtree(path / folder, ignore_errors=True)
    for name in (metric_log.FILE, *DERIVED):
        (path / name).unlink(missing_ok=True)
    return manifests.write(path, manifest, experiment, total_steps)


def open_or_create(path: Path, experiment: Experiment, env: Environment, total_steps: int) -> Run:
    """The folder's run, which is made if there is none. Hold the lock for this."""
    if run := existing_run(path, experiment):
        return run
    manifest = create(path, manifests.new(experiment, env), experiment, total_steps)
    return Run.known(path, manifest, experiment)
