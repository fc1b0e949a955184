"""Carry a run on to a larger budget, where its updates so far did not depend on the budget."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.baselines.replay import Replay
from metaopt.config.experiment import Experiment
from metaopt.runs import named_arrays
from metaopt.runs.named_arrays import Named
from metaopt.types import Environment, Learner, State


def require_no_schedule(path: Path, env: Environment, steps: int, asked: Experiment) -> None:
    """Compare the programs of one update under both budgets, which works for any learner."""
    swept = asked.swept(asked.seed)
    longer = asked.make_learner(env, swept=swept)
    shorter = dataclasses.replace(asked, steps=steps).make_learner(env, swept=swept)
    key = jax.random.key(0)
    shapes = jax.eval_shape(longer.init, key)

    def program(learner: Learner) -> str:
        def start_and_step(key: jax.Array, state: State) -> object:
            # A learner might keep its budget in its state. Only a replay buffer's size may differ.
            parts = jax.tree.leaves(learner.init(key), is_leaf=_is_replay)
            return [part for part in parts if not _is_replay(part)], learner.step(key, state)

        return jax.jit(start_and_step).lower(key, shapes).as_text()

    if program(shorter) != program(longer):
        raise UsageError(
            f"{path} holds a run with a different config: steps is {steps} there, not "
            f"{asked.steps}. It cannot be extended, because a schedule of its learner is laid out "
            f"over its steps. To train on from its parameters, use --init={path} with another "
            "--workdir."
        )


def require_whole_replay(path: Path, arrays: Named, shapes: State) -> None:
    """Refuse to grow a replay buffer that has dropped records which the longer run would keep."""

    def check(wanted: State, found: State) -> None:
        capacity = _is_replay(wanted) and _outgrown_capacity(found, wanted)
        if capacity and (found.head[found.size == capacity] != 0).any():
            raise UsageError(
                f"{path} cannot be extended: its replay buffer was sized for the shorter run, "
                "and has dropped records that the longer one needs. To train on from its "
                f"parameters, use --init={path} with another --workdir."
            )

    jax.tree.map(check, shapes, _laid_out(arrays, shapes), is_leaf=_is_replay)


def restored_state(path: Path, arrays: Named, shapes: State) -> State:
    """A checkpoint's state, with each replay buffer grown to the size that more steps give it."""

    def grown(wanted: State, found: State) -> State:
        return _grown(found, wanted) if _is_replay(wanted) else found

    try:
        state = jax.tree.map(grown, shapes, _laid_out(arrays, shapes), is_leaf=_is_replay)
        structure: Any = jax.tree.structure(shapes)
        leaves = zip(named_arrays.names(shapes), structure.flatten_up_to(state), strict=True)
        return named_arrays.from_named({name: x for name, x in leaves if x is not None}, shapes)
    except ValueError as error:
        raise UsageError(
            f"The checkpoint in {path} does not fit the learner's state, so the code or data of "
            f"the task or learner must have changed: {error}."
        ) from error


def _laid_out(arrays: Named, shapes: State) -> State:
    names = named_arrays.names(shapes)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(arrays.get, names))


def _outgrown_capacity(replay: Replay, wanted: Replay) -> int:
    """That of `replay` if it is the smaller, and otherwise 0."""
    old, new = (np.shape(part.records.terminated)[-1:] for part in (replay, wanted))
    return old[0] if old and old < new else 0


def _is_replay(part: State) -> bool:
    return isinstance(part, Replay)


def _grown(replay: Replay, wanted: Replay) -> Replay:
    """The records [seeds, shards, envs, capacity] from the oldest on, then empty places."""
    if not (old_capacity := _outgrown_capacity(replay, wanted)):
        return replay
    capacity = wanted.records.terminated.shape[-1]
    head, size = np.asarray(replay.head), np.asarray(replay.size)
    order = ((head - size)[..., None] + np.arange(old_capacity)) % old_capacity

    def padded(x: np.ndarray) -> np.ndarray:
        rest = x.ndim - order.ndim
        ordered = np.take_along_axis(x, order.reshape(order.shape + (1,) * rest), axis=3)
        return np.pad(ordered, [(0, 0)] * 3 + [(0, capacity - old_capacity)] + [(0, 0)] * rest)

    return replay._replace(records=jax.tree.map(padded, replay.records), head=replay.size)
