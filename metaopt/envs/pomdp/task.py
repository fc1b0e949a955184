"""A POMDP as an environment."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import user_file
from metaopt.envs import rules
from metaopt.envs.finite.tabular import default_horizon
from metaopt.envs.pomdp import cassandra, dense, pomdpx
from metaopt.envs.pomdp.model import Pomdp
from metaopt.envs.sampling import category, thresholds
from metaopt.types import Array, Discrete, Key, Spec, TimeStep

# By default an episode is truncated where the discount has fallen to this, or at the longest.
NEGLIGIBLE_WEIGHT = 1e-3
LONGEST_DEFAULT_HORIZON = 10_000
# With no discount to follow, and in runs from before format 3, the longest is this.
_SHORT_HORIZON = 1_000
MAX_HORIZON = 100_000
_READERS = {".json": dense, ".npz": dense, ".pomdpx": pomdpx, ".xml": pomdpx}


class Hidden(NamedTuple):
    state: Array
    time: Array


@dataclasses.dataclass(frozen=True)
class CarriedSolution:
    """A solver's arrays, which compare by their content.

    Attributes:
        fingerprint: That of the model which they solve.
    """

    fingerprint: str
    digest: str
    arrays: Mapping[str, np.ndarray] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, fingerprint: str, arrays: Mapping[str, np.ndarray]) -> "CarriedSolution":
        digest = hashlib.sha256()
        for name, array in sorted(arrays.items()):
            digest.update(f"{name} {array.shape}".encode() + array.tobytes())
        return cls(fingerprint, digest.hexdigest(), arrays)

    def __fingerprint__(self) -> str:
        return self.fingerprint + self.digest


@dataclasses.dataclass(frozen=True)
class PomdpTask:
    """Shows a model's observations, and hides its state and its rewards.

    The first action comes before any observation, so an episode begins with an extra symbol, of
    `model.first_symbols`. It terminates once no reward can follow, and is truncated at `horizon`.

    Attributes:
        solution: What gaps are measured against, in place of the solver's default. A run's task
            carries the one in the run's folder.
    """

    model: Pomdp
    horizon: int
    solution: CarriedSolution | None = dataclasses.field(default=None, repr=False, kw_only=True)

    optimum_class: ClassVar[str] = "metaopt.bayes.pomdp.optimum:PomdpOptimum"

    def __post_init__(self) -> None:
        checks.count(1, MAX_HORIZON, horizon=self.horizon)

    @property
    def spec(self) -> Spec:
        return Spec(
            observation=Discrete(self.model.all_symbols),
            action=Discrete(self.model.actions),
            horizon=self.horizon,
            discount=self.model.discount,
            hides_reward=True,
        )

    def reset(self, key: Key) -> tuple[Hidden, TimeStep]:
        state = category(jax.random.uniform(key, dtype=jnp.float32), thresholds(self.model.start))
        symbol = jnp.asarray(self.model.first_symbols, jnp.int32)[state]
        return Hidden(state, jnp.zeros((), jnp.int32)), TimeStep.make(symbol)

    def step(self, key: Key, hidden: Hidden, action: Array) -> tuple[Hidden, TimeStep]:
        model = self.model
        moves, shows = model.transitions, model.emissions
        to_move, to_show = jax.random.uniform(key, (2,), jnp.float32)
        move = category(to_move, thresholds(moves.probabilities)[hidden.state, action])
        state = jnp.asarray(moves.columns)[hidden.state, action, move]
        shown = category(to_show, thresholds(shows.probabilities)[action, state])
        symbol = jnp.asarray(shows.columns)[action, state, shown]

        _, _, by_move, by_symbol = model.rewards.shape
        place = hidden.state, action, move if by_move > 1 else 0, symbol if by_symbol > 1 else 0
        reward = jnp.asarray(model.rewards, jnp.float32)[place]
        time, terminated = hidden.time + 1, jnp.asarray(model.terminal)[state]
        truncated = (time >= self.horizon) & ~terminated
        return Hidden(state, time), TimeStep.make(symbol, reward, terminated, truncated)


def as_task(model: Pomdp, horizon: int | None = None) -> PomdpTask:
    """The model as an environment. By default, its episodes last until the rest matters little."""
    if horizon is not None:
        return PomdpTask(model, horizon)
    longest = LONGEST_DEFAULT_HORIZON
    if model.discount == 1 or not rules.are_current():
        longest = _SHORT_HORIZON
    return PomdpTask(model, default_horizon(model.discount, NEGLIGIBLE_WEIGHT, longest))


def pomdp(
    *,
    path: str | os.PathLike[str] | None = None,
    transitions: Any = None,
    observations: Any = None,
    rewards: Any = None,
    start: Any = None,
    discount: float | None = None,
    horizon: int | None = None,
) -> PomdpTask:
    """Your own POMDP, from a file or from tables.

    Args:
        path: A `.json` or `.npz` file of the tables, or a `.pomdpx` file. Any other is read in
            Cassandra's `.POMDP` format.
        transitions: [state, action, next state], in place of `path`.
        observations: [action, next state, observation], or [next state, observation].
        rewards: [state, action], which the axes [next state, observation] may follow; or [state].
        start: [state]. By default it is uniform.
        discount: With `path`, it takes the place of the file's.
        horizon: The step at which episodes are truncated.

    Returns:
        The environment.

    Example:
        >>> tables = dict(transitions=[[[1, 0]], [[0, 1]]], observations=[[1, 0], [0, 1]])
        >>> pomdp(**tables, rewards=[0, 1], discount=0.5).spec.horizon
        10
    """
    if discount is not None:
        checks.fraction(discount=discount)
    if path is None:
        if discount is None or any(x is None for x in (transitions, observations, rewards)):
            raise UsageError(
                "pomdp needs the option `path` (with an experiment, --set=env.path=FILE), or else "
                "transitions, observations, rewards and discount."
            )
        model = dense.from_tables(transitions, observations, rewards, discount, start)
        return as_task(model, horizon)
    if any(table is not None for table in (transitions, observations, rewards, start)):
        raise UsageError("pomdp takes either `path` or tables, but was given both.")
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be the name of a file, got {path!r}.")
    with user_file("POMDP file", path) as file:
        model = _READERS.get(file.suffix.lower(), cassandra).read(file, discount)
    return as_task(model, horizon)
