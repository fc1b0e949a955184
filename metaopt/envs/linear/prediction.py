"""Predict each observation of a linear-Gaussian system from the earlier ones."""

import contextlib
import dataclasses
import functools
import os
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs.linear.kalman import KalmanStep, kalman_table
from metaopt.envs.linear.system import LinearSystem, read_system, square_root
from metaopt.envs.prediction import MAX_HORIZON
from metaopt.types import Array, Box, Key, Spec, TimeStep

# An observation may be so many times its noise, before float32's rounding adds 1% to that.
_RESOLUTION, _LARGEST = 1e5, 1e14
_SINGULAR = 1e-12


class KalmanState(NamedTuple):
    state: Array
    time: Array


@dataclasses.dataclass(frozen=True)
class KalmanTask:
    """The system runs with no control. Observations are vectors, even of one entry."""

    system: LinearSystem
    horizon: int = 64

    optimum_class: ClassVar[str] = "metaopt.bayes.linear.forecasts:KalmanOptimum"

    def __post_init__(self) -> None:
        checks.count(1, MAX_HORIZON, horizon=self.horizon)
        innovation = self.filter.innovation
        scale = np.sqrt(np.abs(np.diagonal(innovation, axis1=1, axis2=2))).clip(1e-150)
        least = np.linalg.eigvalsh(innovation / scale[:, None] / scale[..., None])[:, 0]
        if (exact := (least < _SINGULAR) | (scale < _SINGULAR * scale.max(0)).any(1)).any():
            raise UsageError(
                f"At step {exact.argmax() + 1} a part of the observation can be predicted exactly, "
                "so there is no log loss. Make observation_noise positive definite."
            )

    @property
    def spec(self) -> Spec:
        space = Box((self.system.observations,))
        return Spec(
            observation=space,
            action=space,
            horizon=self.horizon,
            truncates=False,
            forecast="normal",
        )

    @functools.cached_property
    def filter(self) -> KalmanStep:
        """The Kalman filter's matrices at each step."""
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            if np.isfinite((table := kalman_table(self.system, self.horizon)).innovation).all():
                return table
        raise UsageError("This system's state overflows within the horizon. Shorten `horizon`.")

    @functools.cached_property
    def state_covariances(self) -> np.ndarray:
        """[horizon, state, state], given no observation."""
        system, found = self.system, [self.system.initial_covariance]
        with np.errstate(all="ignore"):
            for _ in range(self.horizon - 1):
                found.append(system.A @ found[-1] @ system.A.T + system.process_noise)
        return np.stack(found)

    @functools.cached_property
    def beyond_float32(self) -> str | None:
        """Why its episodes cannot be simulated, if so. The optimal log loss is known even then."""
        # That of each entry, given the earlier observations and the other entries.
        noise = np.diagonal(np.linalg.inv(self.filter.innovation), axis1=1, axis2=2) ** -0.5
        with np.errstate(all="ignore"):
            states = np.sqrt(np.abs(np.diagonal(self.state_covariances, axis1=1, axis2=2)))
            ratios = states @ np.abs(self.system.C.T) / noise
        if (sound := (states < _LARGEST).all(1) & (ratios < _RESOLUTION).all(1)).all():
            return None
        steps = int(sound.argmin())
        return (
            f"At step {steps + 1} this system's state is so large beside its noise that float32 "
            f"would round the noise away. "
            + (f"Set horizon to at most {steps}." if steps else "Reduce initial_covariance.")
        )

    def reset(self, key: Key) -> tuple[KalmanState, TimeStep]:
        state = KalmanState(self._start(key), jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self.spec.observation.zeros())

    def step(self, key: Key, state: KalmanState, action: Array) -> tuple[KalmanState, TimeStep]:
        hidden, observation = self._advance(state.state, self._noise(key))
        state = KalmanState(hidden, state.time + 1)
        return state, TimeStep.make(observation, terminated=state.time >= self.horizon)

    def sample_observations(self, key: Key) -> Array:
        """A whole episode [horizon, observation]. Its noise is drawn at once, which is quicker."""
        start_key, noise_key = jax.random.split(key)
        noise = self._noise(noise_key, self.horizon)
        return jax.lax.scan(self._advance, self._start(start_key), noise)[1]

    def _start(self, key: Key) -> Array:
        if self.beyond_float32:
            raise UsageError(self.beyond_float32)
        return _drawn(key, self.system.initial_covariance)

    def _noise(self, key: Key, *steps: int) -> tuple[Array, Array]:
        moved, seen = jax.random.split(key)
        return (
            _drawn(moved, self.system.process_noise, *steps),
            _drawn(seen, self.system.observation_noise, *steps),
        )

    def _advance(self, state: Array, noise: tuple[Array, Array]) -> tuple[Array, Array]:
        return _times(self.system.A, state) + noise[0], _times(self.system.C, state) + noise[1]


def kalman(*, path: str | os.PathLike[str] | None = None, horizon: int = 64) -> KalmanTask:
    """Predict the observations of a linear-Gaussian system: your file's, or else a cart.

    An unstable system can outgrow float32. If an observation would pass 10⁵ times its noise, the
    task can be solved but not played, and the message gives the longest horizon that fits.
    """
    return KalmanTask(read_system(path, control=False), horizon)


def _drawn(key: Key, covariance: np.ndarray, *steps: int) -> Array:
    draws = jax.random.normal(key, (*steps, len(covariance)), jnp.float32)
    return _times(square_root(covariance), draws)


def _times(matrix: np.ndarray, vectors: Array) -> Array:
    return jnp.matmul(vectors, np.float32(matrix.T), precision="highest")
