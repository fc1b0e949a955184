"""`--init`: start each seed of a new run from the parameters of another run's seed."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.config.experiment import Experiment
from metaopt.runs import manifests, named_arrays, resuming
from metaopt.runs.run import Run
from metaopt.training.seeds import SeedGroup, finite_seeds
from metaopt.types import Params, State

_LOG = logging.getLogger(__name__)

Origin = dict[str, Any]  # What run.json records under `init`.


def new_origin(source: Path, experiment: Experiment) -> Origin:
    """Seeds are matched by number if the source has the first of them, and otherwise in order."""
    run = Run(source)
    if not run.finished:
        _LOG.warning("%s is unfinished, so --init takes its step %s.", source, f"{run.steps:,}")
    ours, theirs = experiment.flat, run.experiment.flat
    for name in ("network.activation", "network.log_observations"):
        if name in ours and name in theirs and ours[name] != theirs[name]:
            raise UsageError(
                f"The weights of {source} would act otherwise here: {name} is "
                f"{theirs[name]!r} there. --init needs --set={name}={theirs[name]}."
            )
    first = experiment.seed if experiment.seed in run.seeds else run.seeds[0]
    return {
        "path": str(source.resolve()),
        "experiment": run.experiment.name,
        "step": run.steps,
        "first_seed": first,
        "checksum": _checksum(run, run.steps, first),
    }


def same_origin(path: Path, manifest: manifests.Manifest, source: Path | None) -> Origin | None:
    """A run's origin, given a later command's `--init`, which may be left out or have moved."""
    stored = manifest["init"]
    if source is None:
        return stored
    place = str(source.resolve())
    if stored and (place == str((path / stored["path"]).resolve()) or not source.exists()):
        return stored
    if stored and _is_origin(Run(source), stored):
        return stored | {"path": place}
    raise resuming.config_error(path, {"init": (stored and stored["path"], place)})


def _is_origin(run: Run, stored: Origin) -> bool:
    step, seed = stored["step"], stored["first_seed"]
    has_them = step in run.snapshot_steps and seed in run.seeds
    return has_them and _checksum(run, step, seed) == stored["checksum"]


def _checksum(run: Run, step: int, seed: int) -> int:
    index = seed - run.seeds[0]
    return named_arrays.checksum(
        {k: x[index : index + 1] for k, x in run.named_params(step).items()}
    )


def parameters(path: Path, source: Origin, group: SeedGroup, skipped: int = 0) -> Params:
    """The parameters that some seeds start from. `skipped` of the run's seeds come before them."""
    run, count = _source_of(path, source), group.experiment.seeds
    start = source["first_seed"] - run.seeds[0] + skipped
    if start + count > len(run.seeds):
        raise UsageError(
            f"--init starts each seed from one of its own, so it needs {skipped + count} seeds "
            f"from seed {source['first_seed']} on, but {run.path} ends at seed {run.seeds[-1]}."
        )
    if group.param_places is None:
        raise UsageError(
            f"--init cannot be used with the learner {group.experiment.kind}: its `params` must "
            "return a part of its state, not compute something from it."
        )
    theirs = {k: x[start : start + count] for k, x in run.named_params(source["step"]).items()}
    ours = {name: x.shape[1:] for name, x in named_arrays.leaves(group.param_shapes).items()}
    misfits = [
        f"{name} is {_shown(there)} there and {_shown(here)} here"
        for name in sorted(theirs.keys() | ours.keys())
        if (there := theirs[name].shape[1:] if name in theirs else None) != (here := ours.get(name))
    ]
    if misfits:
        raise UsageError(
            f"The parameters of {run.path} do not fit this experiment: {'; '.join(misfits[:3])}. "
            "--init needs the same network, observations and actions."
        )
    params = named_arrays.from_named(theirs, group.param_shapes)
    if not (finite := finite_seeds(params, count)).all():
        raise UsageError(
            f"--init cannot start from seed {run.seeds[start + finite.argmin()]} of {run.path}, "
            "whose parameters are NaN. Choose others with --seeds and --set=seed=N."
        )
    return params


def _source_of(path: Path, source: Origin) -> Run:
    """The folder may hold another run by now, or the same one at a later step."""
    folder, step = (path.resolve() / source["path"]).resolve(), source["step"]
    if (folder / manifests.FILE).is_file() and _is_origin(run := Run(folder), source):
        return run
    raise UsageError(
        f"This run began from step {step:,} of {folder}, which no longer holds those parameters. "
        "If that run has moved, give its folder as --init."
    )


def _shown(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else f"of shape {shape}"


def initial_state(group: SeedGroup, params: Params) -> State:
    """A fresh state with these parameters. The optimiser, episodes and schedules start anew.

    Whole copies of the fresh parameters are replaced too: a target network, or lagging actors'.
    """
    arrays = named_arrays.to_named(group.fetch(group.init()))
    state = named_arrays.from_named(arrays, group.state_shapes)
    leaves, structure = jax.tree.flatten(state)
    places, given = group.param_places or [], jax.tree.leaves(params)
    fresh = [leaves[place][:, 0] for place in places]
    layout: Any = jax.tree.structure(params)
    is_random = any(x.size and np.ptp(x[0].astype(float)) > 0 for x in fresh)

    def is_copy(part: State) -> bool:
        alike = is_random and layout == jax.tree.structure(part)
        return alike and all(map(_repeats, jax.tree.leaves(part), fresh))

    def replaced(part: State) -> State:
        return jax.tree.map(_spread, params, part) if is_copy(part) else part

    leaves = jax.tree.leaves(jax.tree.map(replaced, state, is_leaf=is_copy))
    for place, value in zip(places, given, strict=True):
        leaves[place] = _spread(value, leaves[place])
    return group.restore(jax.tree.unflatten(structure, leaves))


def _spread(value: np.ndarray, like: np.ndarray) -> np.ndarray:
    """[seeds, *shape] repeated to fill [seeds, ..., *shape]."""
    added = tuple(range(1, 1 + like.ndim - value.ndim))
    return np.broadcast_to(np.expand_dims(value, added), like.shape)


def _repeats(stored: np.ndarray, value: np.ndarray) -> bool:
    fits = (
        stored.ndim > value.ndim and stored.shape[stored.ndim - value.ndim + 1 :] == value.shape[1:]
    )
    return fits and stored.dtype == value.dtype and np.array_equal(stored, _spread(value, stored))
