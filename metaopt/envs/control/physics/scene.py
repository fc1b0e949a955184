"""What a task asks of a physics back end. Importing this loads no MuJoCo."""

import abc
import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt._utils.fingerprints import fingerprint
from metaopt.types import Array, Box, State, TimeStep

MUJOCO_LIMIT = 1e10  # Where the C engine gives up on a number.
SPEED_LIMIT = 1e4  # Far lower, as one such observation would wreck any running mean.
# MuJoCo fills these only in `mj_rnePostConstraint`. As in Gymnasium, they are 0 until a step.
POST_CONSTRAINT_FIELDS = frozenset({"cacc", "cfrc_ext", "cfrc_int"})

Readings = dict[str, Array]  # Float32 copies of `mujoco.MjData` fields, by name.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scene:
    """A model, and how a task drives and reads it.

    Attributes:
        model: A `mujoco.MjModel`.
        substeps: The physics steps that one action lasts.
        derived: The `MjData` fields to read besides `qpos` and `qvel`. As after `mj_step`, they
            lag those two by up to one substep.
        recentred: This many leading entries of `qpos`, on which the dynamics must not depend,
            are set to 0 before each step. Float32 then stays accurate however far a robot runs.
        mjx_options: The `MjOption` fields that differ on the `mjx` back end.
        warp_options: Those that differ on the `warp` back end, and the sizes of its buffers.
    """

    model: Any
    substeps: int
    derived: tuple[str, ...] = ()
    recentred: int = 0
    mjx_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    warp_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _as_built: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_as_built", fingerprint(self.model))

    @property
    def is_edited(self) -> bool:
        return fingerprint(self.model) != self._as_built

    def refuse_edits(self) -> None:
        """The back ends hold their own copies of the model, which an edit would not reach."""
        if self.is_edited:
            raise checks.UsageError(
                "This task's MuJoCo model was changed after the task was built. Make the change "
                "in an MJCF file for `from_mjcf`, or on one of Gymnasium's own environments."
            )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each reading."""
        data = require("mujoco", "control").MjData(self.model)
        return {name: np.shape(getattr(data, name)) for name in ("qpos", "qvel", *self.derived)}

    @property
    def seconds_per_step(self) -> float:
        return self.model.opt.timestep * self.substeps

    @property
    def action_space(self) -> Box:
        limited = self.model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, self.model.actuator_ctrlrange, [-np.inf, np.inf]).T
        return Box((self.model.nu,), tuple(low.tolist()), tuple(high.tolist()))

    def model_with(self, options: Mapping[str, Any]) -> Any:
        """A copy of the model in which these `MjOption` fields are changed."""
        model = copy.copy(self.model)
        for option, value in options.items():
            try:
                setattr(model.opt, option, value)
            except (AttributeError, TypeError) as error:
                message = f"MuJoCo has no option {option} that takes {value!r}."
                raise checks.UsageError(message) from error
        return model

    def refuse_sleep(self) -> None:
        if self.model.opt.enableflags & require("mujoco", "control").mjtEnableBit.mjENBL_SLEEP:
            raise checks.UsageError(
                "Sleeping bodies keep state that cannot be saved: disable `sleep`."
            )


class Physics(abc.ABC):
    """One simulation as pure functions. Its state is a pytree of plain arrays."""

    name: ClassVar[str]

    def __init__(self, scene: Scene) -> None:
        self.scene, self._shapes = scene, scene.shapes

    def __fingerprint__(self) -> Scene:
        return self.scene

    @abc.abstractmethod
    def place(self, qpos: Array, qvel: Array) -> tuple[State, Readings]:
        """Start a simulation at positions [nq] and velocities [nv]."""

    @abc.abstractmethod
    def advance(self, state: State, control: Array) -> tuple[State, Readings]:
        """Hold a control [nu] for the scene's substeps. Then call `flag_divergence`."""

    def positions(self, states: State) -> np.ndarray:
        """The `qpos` [..., nq] of states of any batch shape, on the host."""
        return np.asarray(states["qpos"], np.float64)

    def _before_any_step(self, readings: Readings) -> Readings:
        late = POST_CONSTRAINT_FIELDS.intersection(readings)
        return readings | {name: jnp.zeros_like(readings[name]) for name in sorted(late)}


def vector(name: str, value: Array, size: int) -> Array:
    """`value` as float32, which must have the shape [size]."""
    if jnp.shape(value) != (size,):
        raise checks.UsageError(
            f"{name} must have the shape ({size},), got {jnp.shape(value)}. Batch with jax.vmap."
        )
    return jnp.asarray(value, jnp.float32)


def flag_divergence(timestep: TimeStep, readings: Readings, control: Array) -> TimeStep:
    """Show NaN for the observation of a step that cannot be trusted."""
    sound = (  # Each comparison is false for NaN.
        (jnp.abs(readings["qpos"]) < MUJOCO_LIMIT).all()
        & (jnp.abs(readings["qvel"]) < SPEED_LIMIT).all()
        & (jnp.abs(control) < MUJOCO_LIMIT).all()
    )
    return timestep._replace(observation=jnp.where(sound, timestep.observation, jnp.nan))


def load_model(path: Path) -> Any:
    """Compile an MJCF file into a `mujoco.MjModel`, and turn MuJoCo's log off."""
    mujoco = require("mujoco", "control")
    # Diverged simulations are counted instead. The log would print a line for each, and write
    # MUJOCO_LOG.TXT into the working directory. MuJoCo has only this process-wide switch.
    log = mujoco.MjLogConfig.get()
    log.logto_console = log.logto_file = False
    log.set()
    try:
        return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        raise checks.UsageError(f"MuJoCo cannot load {path}: {str(error).strip()}") from error
