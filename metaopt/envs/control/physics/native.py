"""MuJoCo's C engine, called from inside jit and vmap.

The whole float64 state travels through JAX as raw bits and the host remembers nothing, so a step
is a pure function and a resumed run is exact.
"""

import collections
import contextlib
import copy
import ctypes
import functools
import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from metaopt._utils.hardware import usable_cores
from metaopt.envs.control.physics.scene import POST_CONSTRAINT_FIELDS, Physics, Readings, Scene
from metaopt.envs.host_calls import host_call
from metaopt.types import Array

_STATE = mujoco.mjtState
# These lead a state row. What follows is input that stays at its default, save for the last two.
_EVOLVING = (
    _STATE.mjSTATE_TIME
    | _STATE.mjSTATE_QPOS
    | _STATE.mjSTATE_QVEL
    | _STATE.mjSTATE_ACT
    | _STATE.mjSTATE_HISTORY
    | _STATE.mjSTATE_WARMSTART
)
_TRAILING = _STATE.mjSTATE_PLUGIN | _STATE.mjSTATE_PLASTIC


class NativePhysics(Physics):
    """The `native` back end. A state is uint32 [2 × float64 entries]."""

    name = "native"

    def __init__(self, scene: Scene) -> None:
        scene.refuse_sleep()
        _stop_profiler()
        super().__init__(scene)
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()]).tolist()
        self._columns = dict(zip(self._shapes, map(slice, [0, *ends], ends), strict=False))
        has_trailing = mujoco.mj_stateSize(scene.model, _TRAILING) > 0
        carried = _STATE.mjSTATE_INTEGRATION if has_trailing else _EVOLVING
        self._width = mujoco.mj_stateSize(scene.model, carried)
        self._results = (
            jax.ShapeDtypeStruct((2 * self._width,), jnp.uint32),
            jax.ShapeDtypeStruct((ends[-1],), jnp.float32),
        )
        self._idle: dict[tuple[int, int], list[_Simulations]] = collections.defaultdict(list)
        # A program may outlive this task and serve an equal one, so no edit must reach it.
        self._as_built = copy.deepcopy(scene)

    def __reduce__(self) -> tuple[type, tuple[Scene]]:
        return type(self), (self.scene,)

    def place(self, qpos: Array, qvel: Array) -> tuple[Array, Readings]:
        return self._call(_Simulations.place, qpos, qvel)

    def advance(self, state: Array, control: Array) -> tuple[Array, Readings]:
        return self._call(_Simulations.advance, state, control)

    def positions(self, states: Array) -> np.ndarray:
        return np.ascontiguousarray(states).view(np.float64)[..., 1 : 1 + self.scene.model.nq]

    def _call(self, method: Callable[..., None], *inputs: Array) -> tuple[Array, Readings]:
        fill = functools.partial(self._on_host, method, _threads_per_device())
        state, packed = host_call(fill, self._results, *inputs)
        return state, {
            name: packed[columns].reshape(self._shapes[name])
            for name, columns in self._columns.items()
        }

    def _on_host(self, method: Callable[..., None], threads: int, *arrays: np.ndarray) -> None:
        size = len(arrays[0])
        # Devices call at the same time, and a Batch must not be shared: each borrows its own.
        idle = self._idle[size, threads]
        try:
            simulations = idle.pop()
        except IndexError:
            simulations = _Simulations(self._as_built, self._columns, self._width, size, threads)
        method(simulations, *arrays)
        idle.append(simulations)


class _Simulations:
    """A `Batch` as scratch space: each call loads every state, and stores it with the readings."""

    def __init__(
        self, scene: Scene, columns: dict[str, slice], width: int, size: int, threads: int
    ) -> None:
        self._scene = scene
        self._late = {name: at for name, at in columns.items() if name in POST_CONSTRAINT_FIELDS}
        self._batch = batch = Batch(
            scene.model, size, min(threads, size), persistent=bool(self._late)
        )
        self._bound = [
            (batch.bind(name).reshape(size, -1), at)
            for name, at in columns.items()
            if name not in self._late
        ]
        self._data = mujoco.MjData(scene.model)
        self._defaults = batch.state.copy()
        self._rows = batch.state[:, :width]
        self._qpos, self._qvel, self._control = map(batch.bind, ("qpos", "qvel", "ctrl"))
        self._warnings = batch.warning[:, :, 1]

    def place(
        self, states: np.ndarray, packed: np.ndarray, qpos: np.ndarray, qvel: np.ndarray
    ) -> None:
        self._batch.state[:] = self._defaults
        self._qpos[:], self._qvel[:] = qpos, qvel
        if self._scene.derived:
            self._run(self._batch.forward)
        packed[:] = 0
        self._store(states, packed)

    def advance(
        self, states: np.ndarray, packed: np.ndarray, before: np.ndarray, control: np.ndarray
    ) -> None:
        self._rows[:] = before.view(np.float64)
        self._qpos[:, : self._scene.recentred] = 0
        self._control[:] = control
        self._run(self._batch.step, nstep=self._scene.substeps)
        self._store(states, packed)
        if self._late:
            self._store_post_constraint(packed)

    def _run(self, call: Callable[..., None], **options: int) -> None:
        self._warnings[:] = 0
        with contextlib.suppress(SimulationError):  # `status` says which ones failed.
            call(**options)
        status = self._batch.status
        if self._warnings.any() or status.any():
            # MuJoCo has quietly restarted these from the model's default pose, or left them be.
            self._rows[self._warnings.any(axis=1) | (status != 0), 1:] = np.nan

    def _store(self, states: np.ndarray, packed: np.ndarray) -> None:
        states.view(np.float64)[:] = self._rows
        with np.errstate(over="ignore"):
            for values, columns in self._bound:
                packed[:, columns] = values

    def _store_post_constraint(self, packed: np.ndarray) -> None:
        # A force sensor would have MuJoCo compute these itself, but at the first Runge-Kutta
        # stage. Gymnasium reads them after the last, and impacts make the two differ widely.
        data = self._data
        fields = [(getattr(data, name).reshape(-1), at) for name, at in self._late.items()]
        sound = np.isfinite(self._qvel[:, 0])
        packed[~sound] = np.nan
        for index in np.flatnonzero(sound).tolist():
            self._batch.get_data(index, data)
            mujoco.mj_rnePostConstraint(self._scene.model, data)
            for values, columns in fields:
                packed[index, columns] = values


@functools.cache
def _stop_profiler() -> None:
    """The bindings have MuJoCo time each stage of a step, which takes a fifth of the step.

    They offer no way to turn that off. It is process-wide, and `MjData.timer` then stays at 0.
    """
    if mujoco.get_mjcb_time() is None:  # Otherwise the user wants the times.
        for library in Path(mujoco.__file__).parent.glob("libmujoco*"):
            with contextlib.suppress(OSError, ValueError):
                ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time").value = None


def _threads_per_device() -> int:
    """Share the cores among this host's devices in the enclosing `shard_map`, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
    return max(1, usable_cores() // min(devices, jax.local_device_count()))
