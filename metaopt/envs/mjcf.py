"""Your own MJCF model with your own reward, on any physics back end."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt.envs.adapters.common import flatten
from metaopt.envs.control.physics.backends import make_physics
from metaopt.envs.control.physics.scene import (
    POST_CONSTRAINT_FIELDS,
    Physics,
    Readings,
    Scene,
    flag_divergence,
    load_model,
    vector,
)
from metaopt.envs.validation import described, unpacked
from metaopt.rollout import MAX_HORIZON
from metaopt.types import Array, Box, Key, Spec, State, TimeStep

# The MjData fields that all back ends compute at every step. Others can be silently stale.
FIELDS = (
    *("time", "act", "xpos", "xquat", "xmat", "xipos", "geom_xpos", "site_xpos", "site_xmat"),
    *("subtree_com", "cinert", "cvel", "ten_length", "actuator_force", "qfrc_actuator"),
    *("sensordata", *sorted(POST_CONSTRAINT_FIELDS)),
)
MAX_SUBSTEPS = 10_000


class MjcfState(NamedTuple):
    simulation: State
    readings: Readings
    steps: Array


class _Readings(dict):
    def __missing__(self, name: str) -> Array:
        raise checks.UsageError(
            f"There is no reading {name!r}, only {', '.join(self)}. Ask for more with `fields`."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MjcfEnv:
    """A task made of a model and four functions. `from_mjcf` builds it and describes them."""

    physics: Physics
    reward: Callable[[Readings, Array, Readings], Array]
    observe: Callable[[Readings], Array]
    terminated: Callable[[Readings], Array | bool]
    initial: Callable[[Key], tuple[Array, Array]]
    horizon: int

    slow_reset: ClassVar[bool] = True
    prevalidated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.count(1, MAX_HORIZON, horizon=self.horizon)
        for name in ("reward", "observe", "terminated", "initial"):
            if not callable(getattr(self, name)):
                raise checks.UsageError(f"{name} must be a function, got {getattr(self, name)!r}.")
        # Tracing the functions now refuses a mistake before anything is compiled.
        jax.eval_shape(lambda: self._initial_state(jax.random.key(0)))
        zeros, action = self._zero_readings, self.spec.action.zeros
        jax.eval_shape(lambda: self._reward_and_termination(zeros(), action(), zeros()))

    @property
    def backend(self) -> str:
        return self.physics.name

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(
            observation=Box(jax.eval_shape(lambda: self._observe(self._zero_readings())).shape),
            action=self.physics.scene.action_space,
            horizon=self.horizon,
        )

    def reset(self, key: Key) -> tuple[MjcfState, TimeStep]:
        self.physics.scene.refuse_edits()
        simulation, readings = self.physics.place(*self._initial_state(key))
        state = MjcfState(simulation, readings, jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self._observe(readings))

    def step(self, key: Key, state: MjcfState, action: Array) -> tuple[MjcfState, TimeStep]:
        action = vector("action", action, self.physics.scene.model.nu)
        simulation, readings = self.physics.advance(state.simulation, action)
        steps = state.steps + 1
        reward, terminated = self._reward_and_termination(state.readings, action, readings)
        timestep = TimeStep.make(self._observe(readings), reward, terminated, steps >= self.horizon)
        state = MjcfState(simulation, readings, steps)
        return state, flag_divergence(timestep, readings, action)

    def poses(self, states: MjcfState) -> np.ndarray:
        """The `qpos` [time, nq] of one episode's states."""
        return self.physics.positions(states.simulation)

    def _zero_readings(self) -> Readings:
        shapes = self.physics.scene.shapes
        return {name: jnp.zeros(shape, jnp.float32) for name, shape in shapes.items()}

    def _initial_state(self, key: Key) -> tuple[Array, Array]:
        model = self.physics.scene.model
        qpos, qvel = unpacked("initial", self.initial(key), "qpos", "qvel")
        return (
            vector("The initial qpos", qpos, model.nq),
            vector("The initial qvel", qvel, model.nv),
        )

    def _observe(self, readings: Readings) -> Array:
        return flatten(self.observe(_Readings(readings)))

    def _reward_and_termination(
        self, before: Readings, action: Array, after: Readings
    ) -> tuple[Any, Any]:
        reward = self.reward(_Readings(before), action, _Readings(after))
        terminated = self.terminated(_Readings(after))
        for name, value in (("reward", reward), ("terminated", terminated)):
            if value is None or jnp.shape(value) != ():
                raise checks.UsageError(f"{name} must return a scalar, got {described(value)}.")
        return reward, terminated


def _positions_and_velocities(readings: Readings) -> Array:
    return jnp.concatenate([readings["qpos"], readings["qvel"]])


def _never(readings: Readings) -> bool:
    return False


def _near_rest(model: Any, key: Key) -> tuple[Array, Array]:
    noise = jax.random.uniform(key, (model.nq + model.nv,), minval=-0.01, maxval=0.01)
    return model.qpos0 + noise[: model.nq], noise[model.nq :]


def from_mjcf(
    path: str | Path,
    *,
    reward: Callable[[Readings, Array, Readings], Array],
    observe: Callable[[Readings], Array] = _positions_and_velocities,
    terminated: Callable[[Readings], Array | bool] = _never,
    initial: Callable[[Key], tuple[Array, Array]] | None = None,
    fields: Sequence[str] = (),
    substeps: int = 1,
    horizon: int = 1000,
    backend: str = "auto",
    mjx_options: Mapping[str, Any] | None = None,
    warp_options: Mapping[str, Any] | None = None,
) -> MjcfEnv:
    """Make an environment of an MJCF file. The action is the model's `ctrl`, within its range.

    The functions are written in JAX for one example. Readings are a dict of float32 `MjData`
    fields, which always holds `qpos` and `qvel`.

    `fields` may hold `time`, `act`, `xpos`, `xquat`, `xmat`, `xipos`, `geom_xpos`, `site_xpos`,
    `site_xmat`, `subtree_com`, `cinert`, `cvel`, `ten_length`, `actuator_force`, `qfrc_actuator`,
    `sensordata`, `cacc`, `cfrc_ext` and `cfrc_int`. As after `mj_step`, they lag `qpos` and `qvel`
    by up to one substep. A difference of float32 positions loses accuracy far from the origin, so
    reward a velocity if the robot travels hundreds of metres.

    Args:
        reward: A scalar from the readings before a step, the action and the readings after it.
        observe: The observation, from the readings. It is flattened.
        terminated: Whether the readings end the episode.
        initial: Draws `qpos` [nq] and `qvel` [nv] from a key. The default is the model's own
            pose at rest, with uniform noise of ±0.01 on both.
        fields: Further fields to read, from `FIELDS`.
        substeps: The physics steps that one action lasts.
        mjx_options: `MjOption` fields to change on `mjx` alone, such as `{"ls_iterations": 8}`.
        warp_options: The same for `warp`, which also takes the room for each simulation's
            contacts (`nconmax`, 64 by default) and constraint rows (`njmax`, 128).
    """
    checks.count(1, MAX_SUBSTEPS, substeps=substeps)
    names = [fields] if isinstance(fields, str) else fields
    derived = tuple(name for name in dict.fromkeys(names) if name not in ("qpos", "qvel"))
    for name in derived:
        checks.choice("field", name, FIELDS)
    path = Path(path).expanduser()
    if not path.is_file():
        raise checks.UsageError(f"There is no MJCF file at {path}.")
    model = load_model(path)
    if not model.nu:
        raise checks.UsageError(f"{path} has no actuators, so an agent could do nothing in it.")
    scene = Scene(
        model=model,
        substeps=substeps,
        derived=derived,
        mjx_options=mjx_options or {},
        warp_options=warp_options or {},
    )
    for name, shape in scene.shapes.items():
        if 0 in shape:
            raise checks.UsageError(f"The field {name} is empty in {path}.")
    return MjcfEnv(
        physics=make_physics(scene, backend),
        reward=reward,
        observe=observe,
        terminated=terminated,
        initial=initial or functools.partial(_near_rest, model),
        horizon=horizon,
    )
