"""Gymnasium's Pendulum-v1 in plain JAX."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt.envs.control.physics.backends import BACKENDS
from metaopt.envs.control.physics.scene import vector
from metaopt.rollout import MAX_HORIZON
from metaopt.types import Array, Box, Key, Spec, TimeStep

_GRAVITY = 10.0
_SECONDS_PER_STEP = 0.05
_MAX_SPEED = 8.0
_MAX_TORQUE = 2.0


class PendulumState(NamedTuple):
    angle: Array  # From upright, anticlockwise, within ±π.
    velocity: Array
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pendulum:
    """Swing a rod of unit mass and length upright, with too little torque to lift it directly."""

    hide_velocities: bool = False
    horizon: int = 200

    prevalidated: ClassVar[bool] = True
    backend: ClassVar[str] = "jax"
    gymnasium_id: ClassVar[str] = "Pendulum-v1"
    seconds_per_step: ClassVar[float] = _SECONDS_PER_STEP

    def __post_init__(self) -> None:
        checks.flag(hide_velocities=self.hide_velocities)
        checks.count(1, MAX_HORIZON, horizon=self.horizon)

    @property
    def visible(self) -> np.ndarray:
        """A mask of the entries of Gymnasium's observation that this task shows."""
        return np.array([True, True, not self.hide_velocities])

    @property
    def spec(self) -> Spec:
        high = (1.0, 1.0) if self.hide_velocities else (1.0, 1.0, _MAX_SPEED)
        return Spec(
            observation=Box((len(high),), tuple(-bound for bound in high), high),
            action=Box((1,), -_MAX_TORQUE, _MAX_TORQUE),
            horizon=self.horizon,
        )

    def reset(self, key: Key) -> tuple[PendulumState, TimeStep]:
        turn, velocity = jax.random.uniform(key, (2,), jnp.float32, -1.0, 1.0)
        state = PendulumState(jnp.pi * turn, velocity, jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self._observe(state))

    def step(self, key: Key, state: PendulumState, action: Array) -> tuple[PendulumState, TimeStep]:
        torque = jnp.clip(vector("action", action, 1)[0], -_MAX_TORQUE, _MAX_TORQUE)
        cost = state.angle**2 + 0.1 * state.velocity**2 + 0.001 * torque**2
        acceleration = 1.5 * _GRAVITY * jnp.sin(state.angle) + 3.0 * torque
        velocity = state.velocity + acceleration * _SECONDS_PER_STEP
        velocity = jnp.clip(velocity, -_MAX_SPEED, _MAX_SPEED)
        angle = state.angle + velocity * _SECONDS_PER_STEP
        angle -= 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))
        state = PendulumState(angle, velocity, state.steps + 1)
        return state, TimeStep.make(self._observe(state), -cost, False, state.steps >= self.horizon)

    def _observe(self, state: PendulumState) -> Array:
        observation = jnp.stack([jnp.cos(state.angle), jnp.sin(state.angle), state.velocity])
        return observation[:2] if self.hide_velocities else observation


def make_pendulum(
    *, backend: str = "auto", hide_velocities: bool = False, horizon: int = 200
) -> Pendulum:
    """Swing up a pendulum, as in Gymnasium's Pendulum-v1 but in plain JAX.

    `backend` changes nothing. It is taken so that one setting serves every control task.
    """
    checks.choice("backend", backend, (*BACKENDS, Pendulum.backend))
    return Pendulum(hide_velocities=hide_velocities, horizon=horizon)
