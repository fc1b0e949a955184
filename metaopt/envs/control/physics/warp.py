"""MuJoCo Warp, in float32: hand-written GPU kernels, which also run on a CPU, slowly.

MJX's own bridge to Warp hands some thousand arrays through XLA at every substep, and sizes the
contact pool before it knows the batch. Here an action is one foreign call with one row for each
simulation. As on `native`, all state travels through JAX, and Warp's buffers are scratch space.

`warp_options` sets any `MjOption` field, MuJoCo Warp's `deterministic`, `broadphase` and
`graph_conditional`, and each simulation's room for contacts (`nconmax`, pooled over the batch) and
constraint rows (`njmax`). Simulations that overflow a buffer count as diverged, and a run stops if
over 1% of its steps do. The buffers lie outside the share of a GPU's memory that JAX reserves.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import warp as wp
from mujoco.mjx.third_party import mujoco_warp
from mujoco.mjx.third_party.mujoco_warp import OverflowType

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs.control.physics.scene import POST_CONSTRAINT_FIELDS, Physics, Readings, Scene
from metaopt.envs.host_calls import keep_error
from metaopt.types import Array

# All that one step hands to the next.
_CARRIED = ("time", "qpos", "qvel", "act", "history", "plastic", "qacc_warmstart")
_BUFFER_SIZES = {"nconmax": 64, "njmax": 128}  # Contacts and constraint rows for each simulation.
_WARP_ONLY_OPTIONS = ("broadphase", "deterministic", "graph_conditional")
_QUATERNION_OF = {"xmat": "xquat", "site_xmat": "site_xquat"}  # Warp keeps no rotation matrices.
# A solver that stops at its iteration limit does so in the C engine too.
_UNSOUND = int(OverflowType.ALL & ~(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS))
_BUFFER_FULL = _UNSOUND & ~int(OverflowType.BADQACC)
_FREE_OVERFLOWS, _OVERFLOW_SHARE = 10, 0.01
_LOG = logging.getLogger(__name__)

WarpState = dict[str, Array]


class WarpPhysics(Physics):
    """The `warp` back end."""

    name = "warp"

    def __init__(self, scene: Scene) -> None:
        if jax.default_backend() == "tpu":
            raise UsageError('Warp runs on NVIDIA GPUs and on CPUs. On a TPU, use "mjx".')
        scene.refuse_sleep()
        wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)  # It logs to stdout.
        super().__init__(scene)
        options = dict(scene.warp_options)
        self._buffer_sizes = {name: options.pop(name, size) for name, size in _BUFFER_SIZES.items()}
        checks.count(**self._buffer_sizes)
        self._own_options = {
            name: options.pop(name) for name in _WARP_ONLY_OPTIONS if name in options
        }
        self._model = scene.model_with(options)
        try:
            with wp.ScopedDevice("cpu"):
                blank = mujoco_warp.make_data(self._model)
                mujoco_warp.put_model(self._model)
        except (NotImplementedError, ValueError) as error:
            raise UsageError(
                f'Warp cannot run this model, so change `warp_options` or use "native": {error}'
            ) from error

        self._initial = {name: _host_copy(blank, name) for name in _CARRIED}
        self._initial = {name: value for name, value in self._initial.items() if value.size}
        self._inputs = _Layout(blank, [*self._initial, "ctrl"])
        read = [_QUATERNION_OF.get(name, name) for name in self._shapes]
        self._outputs = _Layout(blank, [*self._initial, *read])
        self._scratch: dict[tuple[str, int], _Simulations] = {}
        self._forward = self._foreign(_Simulations.forward)
        self._advance = self._foreign(_Simulations.advance)

    def place(self, qpos: Array, qvel: Array) -> tuple[WarpState, Readings]:
        state = jax.tree.map(jnp.asarray, self._initial) | {"qpos": qpos, "qvel": qvel}
        fields = state
        if self.scene.derived:
            row = self._inputs.pack(state | {"ctrl": jnp.zeros(self._model.nu)})
            fields = self._outputs.unpack(self._forward(row)[0])
        return state, self._before_any_step(self._read(fields))

    def advance(self, state: WarpState, control: Array) -> tuple[WarpState, Readings]:
        qpos = state["qpos"].at[: self.scene.recentred].set(0)
        row = self._inputs.pack(state | {"qpos": qpos, "ctrl": control})
        fields = self._outputs.unpack(self._advance(row)[0])
        return {name: fields[name] for name in state}, self._read(fields)

    def _read(self, fields: Mapping[str, Array]) -> Readings:
        return {
            name: (
                _rotation_matrices(fields[_QUATERNION_OF[name]])
                if name in _QUATERNION_OF
                else fields[name]
            ).reshape(shape)
            for name, shape in self._shapes.items()
        }

    def _foreign(self, method: Callable[..., None]) -> Callable[[Array], list[Array]]:
        """`method` as a JAX function of one row. It runs once for a whole vmapped batch."""

        def call(before: wp.array[float], after: wp.array[float]) -> None:
            size = before.size // self._inputs.width  # Nested vmaps have become one flat array.
            if size:
                # Warp lets one call in at a time, and a GPU runs them in order.
                method(self._simulations(size), before, after)

        return wp.jax_callable(
            call,
            graph_mode=wp.JaxCallableGraphMode.NONE,  # `_Replayed` keeps the graphs.
            vmap_method="broadcast_all",
            output_dims=(self._outputs.width,),
        )

    def _simulations(self, size: int) -> "_Simulations":
        """The scratch space for a batch, on the device that is calling."""
        key = wp.get_device().alias, size
        if key not in self._scratch:
            if not self._scratch:
                _LOG.info("Loading Warp's kernels. Their first build takes a minute or two.")
            model = mujoco_warp.put_model(self._model)
            model.opt.warn_overflow = 0  # It would print a line for each simulation and step.
            for name, value in self._own_options.items():
                setattr(model.opt, name, value)
            data = mujoco_warp.make_data(self._model, size, **self._buffer_sizes)
            self._scratch[key] = _Simulations(self.scene, model, data, self._inputs, self._outputs)
        return self._scratch[key]


class _Layout:
    """Where fields of Warp's `Data` lie in one simulation's row."""

    def __init__(self, blank: Any, names: list[str]) -> None:
        self._shapes = {name: _host_copy(blank, name).shape for name in names}
        self.columns: dict[str, slice] = {}
        self.width = 0
        for name, shape in self._shapes.items():
            self.columns[name] = slice(self.width, self.width + math.prod(shape))
            self.width = self.columns[name].stop

    def pack(self, fields: Mapping[str, Array]) -> Array:
        return jnp.concatenate([fields[name].ravel() for name in self.columns], dtype=jnp.float32)

    def unpack(self, row: Array) -> dict[str, Array]:
        return {name: row[at].reshape(self._shapes[name]) for name, at in self.columns.items()}

    def views(self, data: Any) -> list[tuple[wp.array, int]]:
        """Each field of `data` as floats [simulations, entries], with its first column."""
        return [
            (
                wp.array(
                    ptr=getattr(data, name).ptr,
                    dtype=float,
                    shape=(data.nworld, at.stop - at.start),
                ),
                at.start,
            )
            for name, at in self.columns.items()
        ]


class _Simulations:
    """A batch as scratch space: each call loads every state, and stores it with the readings."""

    def __init__(
        self, scene: Scene, model: Any, data: Any, inputs: _Layout, outputs: _Layout
    ) -> None:
        self._scene, self._model, self._data = scene, model, data
        self._loaded, self._stored = inputs.views(data), outputs.views(data)
        # XLA's buffers move between calls, and a graph needs addresses that stay.
        self._before = wp.zeros((data.nworld, inputs.width), float)
        self._after = wp.zeros((data.nworld, outputs.width), float)
        self._full = wp.zeros(1, int)
        self._full_on_host = wp.zeros(1, int, device="cpu", pinned=wp.get_device().is_cuda)
        self._calls = self._overflows = 0
        self._load, self._store = _Replayed(self._load_rows), _Replayed(self._store_rows)
        self._forward, self._step, self._post_constraint = (
            _Replayed(functools.partial(stage, model, data))
            for stage in (mujoco_warp.forward, mujoco_warp.step, mujoco_warp.rne_postconstraint)
        )

    def forward(self, before: wp.array, after: wp.array) -> None:
        self._run([self._forward], before, after)

    def advance(self, before: wp.array, after: wp.array) -> None:
        stages = [self._step] * self._scene.substeps
        if POST_CONSTRAINT_FIELDS.intersection(self._scene.derived):
            stages.append(self._post_constraint)
        self._run(stages, before, after)

    def _run(self, stages: list["_Replayed"], before: wp.array, after: wp.array) -> None:
        wp.copy(self._before, before)
        for stage in (self._load, *stages, self._store):
            stage()
        wp.copy(after, self._after)
        wp.copy(self._full_on_host, self._full)
        self._report_overflow()

    def _load_rows(self) -> None:
        self._data.overflow.zero_()
        self._full.zero_()
        for field, start in self._loaded:
            wp.launch(_load_field, field.shape, [self._before, start, field])

    def _store_rows(self) -> None:
        overflow = self._data.overflow
        for field, start in self._stored:
            wp.launch(_store_field, field.shape, [field, overflow, start, self._after])
        wp.launch(_note_full_buffers, overflow.shape, [overflow, self._full])

    def _report_overflow(self) -> None:
        # Nothing waits for a GPU's copy, so the flags may come a few steps late.
        flags = int(self._full_on_host.numpy()[0])
        self._calls += 1
        if not flags:
            return
        self._overflows += 1
        cause = (
            f"A buffer of the warp back end overflowed ({OverflowType(flags).name}), so contacts "
            "or constraints were lost."
        )
        remedy = (
            f"Raise `nconmax` (now {self._data.naconmax // self._data.nworld} contacts) or `njmax` "
            f"(now {self._data.njmax} constraint rows) in `warp_options`."
        )
        if self._overflows == 1:
            _LOG.warning("%s Such steps show NaN, and count as diverged. %s", cause, remedy)
        # An exploding simulation overflows now and then. More would cut contact out of the task.
        if self._overflows > max(_FREE_OVERFLOWS, _OVERFLOW_SHARE * self._calls):
            error = UsageError(f"{cause} {self._overflows} of {self._calls} steps did. {remedy}")
            keep_error(error)
            raise error


class _Replayed:
    """Kernel launches that a GPU runs once as they are, and from then on as one CUDA graph."""

    def __init__(self, launches: Callable[[], None]) -> None:
        self._launches = launches
        self._graph: Any = None

    def __call__(self) -> None:
        if self._graph is not None:
            wp.capture_launch(self._graph)
            return
        self._launches()  # This builds and loads the kernels.
        if wp.get_device().is_cuda:
            with wp.ScopedCapture() as capture:
                self._launches()
            self._graph = capture.graph


@wp.kernel(enable_backward=False)
def _load_field(rows: wp.array2d[float], start: int, field: wp.array2d[float]) -> None:
    world, entry = wp.tid()
    field[world, entry] = rows[world, start + entry]


@wp.kernel(enable_backward=False)
def _store_field(
    field: wp.array2d[float], overflow: wp.array[int], start: int, rows: wp.array2d[float]
) -> None:
    # When the pool of contacts overflows, Warp flags every simulation that shares it.
    world, entry = wp.tid()
    sound = (overflow[world] & _UNSOUND) == 0
    rows[world, start + entry] = wp.where(sound, field[world, entry], wp.nan)


@wp.kernel(enable_backward=False)
def _note_full_buffers(overflow: wp.array[int], full: wp.array[int]) -> None:
    flags = overflow[wp.tid()] & _BUFFER_FULL
    if flags != 0:
        wp.atomic_or(full, 0, flags)


def _host_copy(data: Any, name: str) -> np.ndarray:
    return np.array(getattr(data, name).numpy()[0])


def _rotation_matrices(quaternions: Array) -> Array:
    """[..., 9] in row-major order, from unit quaternions [..., 4] that lead with the real part."""
    w, x, y, z = jnp.moveaxis(quaternions, -1, 0)
    rows = (
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )
    return jnp.stack([entry for row in rows for entry in row], axis=-1)
