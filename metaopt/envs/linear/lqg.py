"""Linear-quadratic-Gaussian control: a partly observed linear system with quadratic costs."""

import dataclasses
import functools
import itertools
import os
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.sums import summed, times
from metaopt.envs.finite.tabular import default_horizon
from metaopt.envs.linear.kalman import kalman_steps
from metaopt.envs.linear.riccati import Regulator, regulator
from metaopt.envs.linear.system import LinearSystem, read_system, shipped_file, square_root
from metaopt.types import Array, Box, Key, Spec, TimeStep

MAX_HORIZON = 100_000
_LIMIT_IN_DEVIATIONS = 6
# A rollout takes a reward of 1e16 for a divergence, and poor agents need room below that.
_LARGEST_COST = 1e12


class Plan(NamedTuple):
    """Optimal control.

    Attributes:
        kalman_gains: [step, state, observation], until they settle.
        cost: The expected discounted cost of endless play.
        action_limits: Powers of two [action] that the optimal actions stay within.
    """

    regulator: Regulator
    kalman_gains: np.ndarray
    cost: float
    action_limits: np.ndarray


@functools.lru_cache(maxsize=16)
def plan_for(system: LinearSystem, steps: int) -> Plan:
    """Follows the covariances for `steps`, after which the filter counts as settled."""
    feedback = regulator(system)
    gain, cost_to_go, curvature = feedback
    discount, closed_loop = system.discount, system.A - system.B @ gain
    # The cost with the state known, to which each step adds the regret of knowing only its mean.
    cost = np.vdot(cost_to_go, system.initial_covariance)
    cost += np.vdot(cost_to_go, system.process_noise) * discount / (1 - discount)
    gains: list[np.ndarray] = []
    spread, variances, dearest = np.zeros_like(system.A), np.zeros(system.actions), 0.0
    for time, step in enumerate(itertools.islice(kalman_steps(system), steps)):
        weight = discount**time / (1 - discount if time == steps - 1 else 1)
        cost += weight * np.vdot(curvature, gain @ step.posterior @ gain.T)
        spread = closed_loop @ spread @ closed_loop.T + step.gain @ step.innovation @ step.gain.T
        actions = gain @ spread @ gain.T
        variances = np.maximum(variances, actions.diagonal())
        now = np.vdot(system.Q, spread + step.posterior) + np.vdot(system.R, actions)
        if not (dearest := max(now, dearest)) < _LARGEST_COST:
            raise UsageError(
                f"Under optimal control, step {time:,} costs {dearest:.3g}; the limit is "
                f"{_LARGEST_COST:g}. Scale Q and R down, or shorten the horizon."
            )
        if not gains or not np.allclose(step.gain, gains[-1], rtol=1e-9, atol=0):
            gains += [*gains[-1:] * (time - len(gains)), step.gain]
    # An action that the optimum hardly uses still gets room to double a step's cost.
    variances = np.maximum(variances, ((1 - discount) * cost or 1) / curvature.diagonal())
    limits = 2 ** np.ceil(np.log2(_LIMIT_IN_DEVIATIONS * np.sqrt(variances)))
    return Plan(feedback, np.stack(gains), float(cost), limits)


@dataclasses.dataclass(frozen=True)
class Lqg:
    """The agent sees y, takes u, and earns −(xᵀQx + uᵀRu), which it is not shown.

    The system never ends, but episodes are truncated at `horizon`. By default that is where the
    discount has fallen to 10⁻⁶, or after 15,000 steps.
    """

    system: LinearSystem
    horizon: int = None  # type: ignore[assignment]

    optimum_class: ClassVar[str] = "metaopt.bayes.linear.lqg:LqgOptimum"

    def __post_init__(self) -> None:
        if not self.system.actions:
            raise UsageError("Control needs a system with B, Q, R and discount.")
        if self.horizon is None:
            object.__setattr__(self, "horizon", default_horizon(self.system.discount))
        checks.count(1, MAX_HORIZON, horizon=self.horizon)
        _ = self.plan  # It refuses a system that has no optimum.

    @property
    def plan(self) -> Plan:
        return plan_for(self.system, max(self.horizon, default_horizon(self.system.discount)))

    @property
    def spec(self) -> Spec:
        limits = self.plan.action_limits
        return Spec(
            observation=Box((self.system.observations,)),
            action=Box(limits.shape, tuple(-limits), tuple(limits)),
            horizon=self.horizon,
            discount=self.system.discount,
            hides_reward=True,
        )

    def reset(self, key: Key) -> tuple[Array, TimeStep]:
        state, observation = self._draw(key, 0.0, self.system.initial_covariance)
        return state, TimeStep.make(observation)

    def step(self, key: Key, state: Array, action: Array) -> tuple[Array, TimeStep]:
        system = self.system
        cost = sum(
            summed(jnp.square(_times(square_root(weights).T, vector)))
            for weights, vector in ((system.Q, state), (system.R, action))
        )
        mean = _times(system.A, state) + _times(system.B, action)
        state, observation = self._draw(key, mean, system.process_noise)
        return state, TimeStep.make(observation, -cost)

    def _draw(self, key: Key, mean: Array | float, covariance: np.ndarray) -> tuple[Array, Array]:
        """A state, and what it shows."""
        system, size = self.system, self.system.states
        noise = jax.random.normal(key, (size + system.observations,), jnp.float32)
        state = mean + _times(square_root(covariance), noise[:size])
        error = _times(square_root(system.observation_noise), noise[size:])
        return state, _times(system.C, state) + error


def _times(matrix: np.ndarray, vector: Array) -> Array:
    return times(jnp.asarray(matrix, jnp.float32), vector)


def lqg(
    *,
    path: str | os.PathLike[str] | None = None,
    system: str | None = None,
    horizon: int | None = None,
) -> Lqg:
    """Control a partly observed linear-Gaussian system at a quadratic cost.

    The system is that of the file `path`, or else `system`: `cart`, `two_carts` or `four_carts`.
    Springs join the carts, and only their positions are seen. Actions are clipped at a power of two
    that is at least six standard deviations of the optimal action. By default an episode lasts
    until the discount is 10⁻⁶, for at most 15,000 steps.
    """
    if path is not None and system is not None:
        raise UsageError("Give either path, your own file, or system, a built-in one's name.")
    source = path if system is None else shipped_file(system)
    return Lqg(read_system(source, control=True), horizon)  # type: ignore[arg-type]
