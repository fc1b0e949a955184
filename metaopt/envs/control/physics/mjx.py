"""MuJoCo wholly inside XLA, in float32."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from mujoco import mjx
from mujoco.mjx._src import collision_driver

from metaopt._utils.checks import UsageError
from metaopt._utils.promotion import lenient_promotion
from metaopt.envs.control.physics.scene import POST_CONSTRAINT_FIELDS, Physics, Readings, Scene
from metaopt.types import Array

# All that one step hands to the next. The rest of `mjx.Data` is recomputed from it.
_CARRIED = ("time", "qpos", "qvel", "act", "qacc_warmstart")
_UPRIGHT = 1e-5  # A capsule that leans less has no direction that float32 can tell.

MjxState = dict[str, Array]


class MjxPhysics(Physics):
    """The `mjx` back end."""

    name = "mjx"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        model = scene.model_with(scene.mjx_options)
        try:
            # Kept on the host, so that they belong to no device and to no enclosing trace.
            with jax.ensure_compile_time_eval(), lenient_promotion():
                self._on_host = jax.device_get(
                    (mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax"))
                )
        except NotImplementedError as error:
            raise UsageError(f'MJX cannot run this model, so use "native": {error}') from error

    def place(self, qpos: Array, qvel: Array) -> tuple[MjxState, Readings]:
        model, data = jax.tree.map(jnp.asarray, self._on_host)
        data = data.replace(qpos=qpos.astype(data.qpos.dtype), qvel=qvel.astype(data.qvel.dtype))
        state = _carried(data)
        if self.scene.derived:
            with _like_the_c_engine():
                data = mjx.forward(model, data)
        return state, self._before_any_step(self._read(data))

    def advance(self, state: MjxState, control: Array) -> tuple[MjxState, Readings]:
        model, blank = jax.tree.map(jnp.asarray, self._on_host)

        def substep(state: MjxState, _: None) -> tuple[MjxState, Readings]:
            data = mjx.step(model, blank.replace(ctrl=control.astype(blank.ctrl.dtype), **state))
            if POST_CONSTRAINT_FIELDS.intersection(self._shapes):
                data = mjx.rne_postconstraint(model, data)
            return _carried(data), self._read(data)

        state = state | {"qpos": state["qpos"].at[: self.scene.recentred].set(0)}
        with _like_the_c_engine():
            state, readings = jax.lax.scan(substep, state, length=self.scene.substeps)
        return state, {name: values[-1] for name, values in readings.items()}

    def _read(self, data: mjx.Data) -> Readings:
        return {
            name: _field(data, name).reshape(shape).astype(jnp.float32)
            for name, shape in self._shapes.items()
        }


@functools.wraps(collision_driver.plane_capsule)
def _plane_capsule(model: mjx.Model, data: mjx.Data, key: object, geoms: Array) -> tuple:
    """MJX's contacts, with the friction pyramid turned along the capsule as in the C engine.

    MJX turns it along the world's axes once a capsule is within 30° of upright, as Ant's legs
    often are. Velocities then differ from Gymnasium's by a tenth within two steps.
    """
    distance, position, frame = collision_driver.plane_capsule(model, data, key, geoms)
    normal, axis = frame[:, 0], data.geom_xmat[geoms[:, 1], :, 2].repeat(2, axis=0)
    across = jnp.cross(normal, axis)
    length = jnp.linalg.norm(across, axis=1, keepdims=True)
    across = jnp.where(length > _UPRIGHT, across / jnp.maximum(length, _UPRIGHT), frame[:, 2])
    return distance, position, jnp.stack([normal, jnp.cross(across, normal), across], axis=1)


@contextlib.contextmanager
def _like_the_c_engine() -> Iterator[None]:
    """Trace MJX with exact matrix products and our capsule contacts, then leave it as it was."""
    colliders, pair = collision_driver._COLLISION_FUNC, (mjx.GeomType.PLANE, mjx.GeomType.CAPSULE)
    stock, colliders[pair] = colliders[pair], _plane_capsule
    try:
        with jax.default_matmul_precision("highest"), lenient_promotion():
            yield
    finally:
        colliders[pair] = stock


def _carried(data: mjx.Data) -> MjxState:
    return {name: getattr(data, name) for name in _CARRIED if getattr(data, name).size}


def _field(data: mjx.Data, name: str) -> Array:
    # MJX files some of MjData's fields, such as cinert, under its implementation.
    return getattr(data._impl if hasattr(data._impl, name) else data, name)
