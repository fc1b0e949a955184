"""Gymnasium's v5 locomotion tasks, written once over any physics back end."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt.envs.control.physics.backends import make_physics, resolve_backend
from metaopt.envs.control.physics.scene import (
    Physics,
    Readings,
    Scene,
    flag_divergence,
    load_model,
    vector,
)
from metaopt.envs.control.robots import ROBOTS, Robot
from metaopt.rollout import MAX_HORIZON
from metaopt.types import Array, Box, Key, Spec, State, TimeStep

_VELOCITIES = ("qvel", "cvel")
_TRACKED_FIELD = {"root": (), "torso": ("xpos",), "centre_of_mass": ("xipos",)}
_TORSO = 1


class LocomotionState(NamedTuple):
    simulation: State
    lead: Array  # How far the tracked point is ahead of the root, which each step moves to x = 0.
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Locomotion:
    """A robot that is rewarded for running along x. Build it with `make_locomotion`."""

    robot: Robot = dataclasses.field(repr=False)
    physics: Physics
    hide_velocities: bool
    horizon: int

    slow_reset: ClassVar[bool] = True
    prevalidated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.flag(hide_velocities=self.hide_velocities)
        checks.count(1, MAX_HORIZON, horizon=self.horizon)

    @property
    def backend(self) -> str:
        return self.physics.name

    @property
    def gymnasium_id(self) -> str:
        return self.robot.gymnasium_id

    @functools.cached_property
    def visible(self) -> np.ndarray:
        """A mask of the entries of Gymnasium's observation that this task shows."""
        shapes = self.physics.scene.shapes
        return np.concatenate(
            [
                np.full((shapes[name][0] - skip) * math.prod(shapes[name][1:]), self._shows(name))
                for name, skip in self._observed
            ]
        )

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(
            observation=Box((int(self.visible.sum()),)),
            action=self.physics.scene.action_space,
            horizon=self.horizon,
        )

    def reset(self, key: Key) -> tuple[LocomotionState, TimeStep]:
        model, noise = self.physics.scene.model, self.robot.reset_noise
        uniform = functools.partial(jax.random.uniform, minval=-1.0, maxval=1.0)
        draw_velocities = jax.random.normal if self.robot.normal_velocities else uniform
        position_key, velocity_key = jax.random.split(key)
        rest = jnp.asarray(model.qpos0.astype(np.float32), float)  # As wide as the draws.
        return self.place(
            rest + noise * uniform(position_key, (model.nq,)),
            noise * draw_velocities(velocity_key, (model.nv,)),
        )

    def place(self, qpos: Array, qvel: Array) -> tuple[LocomotionState, TimeStep]:
        """Start an episode at the positions [nq] and velocities [nv] of your choice."""
        self.physics.scene.refuse_edits()
        model = self.physics.scene.model
        simulation, readings = self.physics.place(
            vector("qpos", qpos, model.nq), vector("qvel", qvel, model.nv)
        )
        state = LocomotionState(simulation, self._lead(readings), jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self._observe(readings))

    def step(
        self, key: Key, state: LocomotionState, action: Array
    ) -> tuple[LocomotionState, TimeStep]:
        robot, scene = self.robot, self.physics.scene
        action = vector("action", action, scene.model.nu)
        simulation, readings = self.physics.advance(state.simulation, action)
        qpos, lead, steps = readings["qpos"], self._lead(readings), state.steps + 1

        speed = (qpos[0] + lead - state.lead) / scene.seconds_per_step
        healthy = robot.healthy(qpos, readings["qvel"]) if robot.healthy else jnp.asarray(True)
        reward = (
            robot.forward_weight * speed
            + robot.healthy_bonus * healthy.astype(jnp.float32)
            - robot.control_cost * jnp.square(action).sum()
            - self._contact_cost(readings)
        )
        timestep = TimeStep.make(self._observe(readings), reward, ~healthy, steps >= self.horizon)
        state = LocomotionState(simulation, lead, steps)
        return state, flag_divergence(timestep, readings, action)

    def poses(self, states: LocomotionState) -> np.ndarray:
        """The `qpos` [time, nq] of one episode's states, with the way it travelled put back."""
        qpos = self.physics.positions(states.simulation).copy()
        qpos[:, : self.robot.unobserved] = qpos[:, : self.robot.unobserved].cumsum(axis=0)
        return qpos

    @property
    def _observed(self) -> tuple[tuple[str, int], ...]:
        return ("qpos", self.robot.unobserved), ("qvel", 0), *self.robot.observed

    def _shows(self, name: str) -> bool:
        return not (self.hide_velocities and name in _VELOCITIES)

    def _clipped(self, readings: Readings, name: str) -> Array:
        bounds = {"qvel": self.robot.velocity_clip, "cfrc_ext": self.robot.contact_clip}
        bound = bounds.get(name, math.inf)
        return readings[name] if math.isinf(bound) else jnp.clip(readings[name], -bound, bound)

    def _observe(self, readings: Readings) -> Array:
        shown = [(name, skip) for name, skip in self._observed if self._shows(name)]
        return jnp.concatenate(
            [self._clipped(readings, name)[skip:].ravel() for name, skip in shown]
        )

    def _contact_cost(self, readings: Readings) -> Array | float:
        if not self.robot.contact_cost:
            return 0.0
        cost = self.robot.contact_cost * jnp.square(self._clipped(readings, "cfrc_ext")).sum()
        return jnp.minimum(cost, self.robot.max_contact_cost)

    def _lead(self, readings: Readings) -> Array:
        root = readings["qpos"][0]
        if self.robot.tracked == "torso":
            return readings["xpos"][_TORSO, 0] - root
        if self.robot.tracked == "centre_of_mass":
            mass = self.physics.scene.model.body_mass
            return ((mass / mass.sum()).astype(np.float32) * (readings["xipos"][:, 0] - root)).sum()
        return jnp.zeros_like(root)


def make_locomotion(
    name: str,
    /,
    *,
    backend: str = "auto",
    hide_velocities: bool = False,
    horizon: int = 1000,
    warp_options: Mapping[str, Any] | None = None,
) -> Locomotion:
    """Make a MuJoCo robot run, as in Gymnasium's v5 tasks.

    `hide_velocities` drops `qvel`, and Humanoid's `cvel`, from the observation. Forces stay in it,
    and the reward is unchanged. The task's `place(qpos, qvel)` starts an episode from a state of
    your choice.
    """
    for module in ("mujoco", "gymnasium"):
        require(module, "control")
    robot = ROBOTS[name]
    key = robot, resolve_backend(backend), tuple((warp_options or {}).items())
    if _physics(*key).scene.is_edited:
        _physics.cache_clear()
    return Locomotion(
        robot=robot, physics=_physics(*key), hide_velocities=hide_velocities, horizon=horizon
    )


@functools.cache  # Equal options then give equal environments, which share jit's compilations.
def _physics(robot: Robot, backend: str, warp_options: tuple[tuple[str, Any], ...]) -> Physics:
    assets = Path(require("gymnasium", "control").__path__[0], "envs", "mujoco", "assets")
    scene = Scene(
        model=load_model(assets / robot.file),
        substeps=robot.substeps,
        derived=(*_TRACKED_FIELD[robot.tracked], *(name for name, _ in robot.observed)),
        recentred=robot.unobserved,
        mjx_options=dict(robot.solver),
        warp_options=dict((*robot.solver, ("nconmax", robot.max_contacts), *warp_options)),
    )
    return make_physics(scene, backend)
