"""Keep a costly or time-limited solution in a run's folder, so that the run's gaps repeat.

The run's task carries it, in a field `solution` that every task with a fingerprint has. So whoever
scores on that task gets that solution, and no other task is affected.
"""

import contextlib
import dataclasses
import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.files import write_atomically
from metaopt.bayes.base import Optimum, Solution
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.solving import TooLargeError
from metaopt.types import Environment

FORMAT_VERSION = 1
FOLDER = "solutions"
_LOG = logging.getLogger(__name__)


def stored(env: Environment, workdir: Path) -> Solution | None:
    """The solution that a run folder holds for a task."""
    if not (workdir / FOLDER).is_dir():
        return None
    path = _path(optimum_of(env), workdir)
    return None if path is None else _read(path)


def carrying(env: Any, solution: Solution | None) -> Environment:
    """The same task, whose optimum is built from this solution."""
    if solution is None or (fingerprint := optimum_of(env).fingerprint()) is None:
        return env
    from metaopt.envs.pomdp.task import CarriedSolution  # Other tasks need no sparse matrices.

    carried = CarriedSolution.of(fingerprint, solution)
    return env if env.solution == carried else dataclasses.replace(env, solution=carried)


def with_stored(env: Environment, workdir: Path) -> Environment:
    """The task, carrying the solution that a run folder holds for it, if any."""
    return carrying(env, stored(env, workdir))


def stored_optimum(env: Environment, workdir: Path) -> Optimum:
    """A task's optimum, with the run folder's solution. If that has none, one is stored there."""
    solution = stored(env, workdir)
    optimum = optimum_of(carrying(env, solution))
    if solution is None and (path := _path(optimum, workdir)):
        with contextlib.suppress(TooLargeError):
            _write(path, optimum.solution)
    return optimum


def _path(optimum: Optimum, workdir: Path) -> Path | None:
    fingerprint = optimum.fingerprint()
    return None if fingerprint is None else workdir / FOLDER / f"{fingerprint[:32]}.npz"


def _read(path: Path) -> Solution | None:
    if not path.exists():
        return None
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        version = int(arrays.pop("format"))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        _LOG.warning("%s is damaged (%s). Solving again, so gaps may differ slightly.", path, error)
        return None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, and this metaopt reads up to {FORMAT_VERSION}. "
            "Upgrade metaopt."
        )
    arrays.pop("allow_pickle", None)  # Before 2.2, `np.savez` stored that keyword as an array.
    return arrays


def _write(path: Path, solution: Solution) -> None:
    content = io.BytesIO()
    np.savez(content, format=FORMAT_VERSION, **solution)  # type: ignore[arg-type]
    try:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content.getvalue())
    except OSError as error:  # Another person's run can still be evaluated.
        _LOG.warning("The task's solution was not stored (%s), so gaps may not repeat.", error)
