"""Finite MDPs as environments: the toy MDP of Patil et al., and any MDP in a file."""

import dataclasses
import math
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.files import user_file
from metaopt.envs import rules
from metaopt.envs.finite_mdp import FiniteMDP, read_mdp
from metaopt.types import Array, Discrete, Key, Spec, TimeStep

# The discount at which the rest of an endless episode counts for no more than rounding does.
NEGLIGIBLE_WEIGHT = 1e-6
LONGEST_HORIZON = 15_000
_HORIZON_BEFORE_FORMAT_3 = 100


def default_horizon(
    discount: float, weight: float = NEGLIGIBLE_WEIGHT, longest: int = LONGEST_HORIZON
) -> int:
    """The steps until the discount has fallen to `weight`, or else the `longest`."""
    if discount**longest > weight:
        return longest
    return math.ceil(math.log(weight, discount)) if discount else 1


class Position(NamedTuple):
    state: Array
    time: Array


@dataclasses.dataclass(frozen=True)
class Tabular:
    """Shows the state of an MDP. The MDP never ends, but episodes are truncated at `horizon`.

    By default that is where the discount has fallen to 10⁻⁶, or after 15,000 steps.
    """

    mdp: FiniteMDP
    horizon: int = None  # type: ignore[assignment]

    optimum_class: ClassVar[str] = "metaopt.bayes.finite:TabularOptimum"

    def __post_init__(self) -> None:
        if self.horizon is None:
            steps = default_horizon(self.mdp.discount)
            steps = steps if rules.are_current() else _HORIZON_BEFORE_FORMAT_3
            object.__setattr__(self, "horizon", steps)
        checks.count(horizon=self.horizon)

    @property
    def spec(self) -> Spec:
        return Spec(
            observation=Discrete(self.mdp.states),
            action=Discrete(self.mdp.actions),
            horizon=self.horizon,
            discount=self.mdp.discount,
        )

    def reset(self, key: Key) -> tuple[Position, TimeStep]:
        state = _draw(key, jnp.asarray(self.mdp.start, jnp.float32))
        return Position(state, jnp.zeros((), jnp.int32)), TimeStep.make(state)

    def step(self, key: Key, position: Position, action: Array) -> tuple[Position, TimeStep]:
        reward = jnp.asarray(self.mdp.rewards, jnp.float32)[position.state, action]
        state = _draw(key, jnp.asarray(self.mdp.transitions, jnp.float32)[position.state, action])
        time = position.time + 1
        return Position(state, time), TimeStep.make(state, reward, truncated=time >= self.horizon)


def _draw(key: Key, probabilities: Array) -> Array:
    return jax.random.choice(key, len(probabilities), p=probabilities).astype(jnp.int32)


def toy_mdp(penalty: float = 100.0, discount: float = 0.95) -> FiniteMDP:
    """The ring of four states of section 2, with ring distance and the Laplace kernel on it.

    Action 0 stays or goes up, action 1 stays or goes down, and action 2 goes up or down, each
    with probability ½. State 3 costs `penalty`, the paper's K.
    """
    checks.positive(penalty=penalty)
    stay, up, down = (np.roll(np.eye(4), shift, axis=1) for shift in (0, 1, -1))
    apart = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    ring = np.minimum(apart, 4 - apart)
    return FiniteMDP(
        transitions=np.stack([stay + up, stay + down, up + down], axis=1) / 2,
        rewards=[-1, -1, 1, -penalty],
        discount=discount,
        state_metric=ring,
        kernel=np.exp(-ring),
    )


def toy(*, penalty: float = 100.0, discount: float = 0.95, horizon: int | None = None) -> Tabular:
    """Patil et al.'s four states on a ring, which pay −1, −1, 1 and minus `penalty`."""
    return Tabular(toy_mdp(penalty, discount), horizon)  # type: ignore[arg-type]


def finite_mdp(*, path: str | Path | None = None, horizon: int | None = None) -> Tabular:
    """Your own MDP, from a JSON or NPZ file."""
    if not isinstance(path, str | Path):
        raise checks.UsageError(
            f"finite_mdp needs the option `path`, the name of a JSON or NPZ file; got {path!r}."
        )
    with user_file("MDP file", path) as file:
        mdp, _ = read_mdp(file)
    return Tabular(mdp, horizon)  # type: ignore[arg-type]
