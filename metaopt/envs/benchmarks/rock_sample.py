"""RockSample (Smith and Simmons, 2004), in the version of POBAX (Tao et al., 2025)."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt.types import Array, Box, Discrete, Key, Spec, TimeStep

NORTH, EAST, SOUTH, WEST, SAMPLE, FIRST_CHECK = range(6)
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)], np.int32)
PRIZE = 10.0  # For a good rock, and for the exit. A bad rock costs as much.
HORIZON = 1000
_HALF_EFFICIENCY_DISTANCE = 20.0


class Rover(NamedTuple):
    position: Array  # Row and column.
    good: Array  # [rock]


@dataclasses.dataclass(frozen=True)
class RockSample:
    """Sample the good rocks on a grid, and leave by its last column.

    The actions are north, east, south, west, sample, and a check of each rock, which is less
    reliable from afar. The observation is the one-hot row and column, and for each rock the reading
    of this step: 1 for good, −1 for bad and 0 for none. The start and the rocks' qualities are
    drawn for each episode, and a rock is bad once it is sampled.

    A good rock and the exit each pay 10, and a bad rock costs 10. A check from a distance d is
    right with probability (1 + 2^(−d/20)) / 2. Bounds on the optimum are given up to a size of 25
    and 18 rocks.

    Attributes:
        size: The side of the grid, which includes the exit's column.
        map_seed: Chooses where the rocks lie, in every episode.
        discount: By default 0.99, and from a size of 15 on 0.999.
    """

    size: int = 11
    rocks: int = 11
    map_seed: int = 0
    discount: float | None = None

    optimum_class: ClassVar[str] = "metaopt.bayes.rock_sample.optimum:RockSampleOptimum"

    def __post_init__(self) -> None:
        checks.count(2, 100, size=self.size)
        checks.count(1, min(self.size * (self.size - 1), 100), rocks=self.rocks)
        checks.count(0, 2**32 - 1, map_seed=self.map_seed)
        if self.discount is not None:
            checks.number("discount", self.discount, lambda x: 0.5 <= x < 1, "from 0.5 to below 1")

    @property
    def spec(self) -> Spec:
        return Spec(
            observation=Box((2 * self.size + self.rocks,), -1.0, 1.0),
            action=Discrete(FIRST_CHECK + self.rocks),
            horizon=HORIZON,
            discount=self.discount or (0.99 if self.size < 15 else 0.999),
            hides_reward=True,
        )

    @functools.cached_property
    def cells(self) -> np.ndarray:
        """[cell, 2]: the positions outside the exit, row by row."""
        return np.argwhere(np.ones((self.size, self.size - 1))).astype(np.int32)

    @functools.cached_property
    def rock_positions(self) -> np.ndarray:
        """[rock, 2]."""
        # NumPy keeps this generator's stream frozen, so a stored run keeps its map.
        generator = np.random.RandomState(self.map_seed)
        return self.cells[generator.choice(len(self.cells), self.rocks, replace=False)]

    def reset(self, key: Key) -> tuple[Rover, TimeStep]:
        draws = jax.random.bits(key, (1 + self.rocks,), jnp.uint32)
        rover = Rover(jnp.asarray(self.cells)[draws[0] % len(self.cells)], draws[1:] % 2 == 1)
        return rover, TimeStep.make(self._observation(rover, jnp.zeros(self.rocks, jnp.float32)))

    def step(self, key: Key, state: Rover, action: Array) -> tuple[Rover, TimeStep]:
        sampled = self.underfoot(state.position) & (action == SAMPLE)
        rover = Rover(self.moved(state.position, action), state.good & ~sampled)
        quality = jnp.where(state.good, 1.0, -1.0).astype(jnp.float32)
        left = rover.position[1] == self.size - 1
        reward = PRIZE * (quality.sum(where=sampled) + left.astype(jnp.float32))

        correct = jax.random.uniform(key, (), jnp.float32) < self.accuracy(state.position)
        checked = jnp.arange(self.rocks, dtype=jnp.int32) == action - FIRST_CHECK
        readings = jnp.where(checked, jnp.where(correct, quality, -quality), 0.0)
        return rover, TimeStep.make(self._observation(rover, readings), reward, left)

    def moved(self, position: Array, action: Array) -> Array:
        shift = jnp.where(action < SAMPLE, jnp.asarray(MOVES)[action % SAMPLE], 0)
        return jnp.clip(position + shift, 0, self.size - 1)

    def underfoot(self, position: Array) -> Array:
        """[rock]: whether it lies at `position`."""
        return (position[None] == self.rock_positions).all(-1)

    def accuracy(self, position: Array) -> Array:
        """[rock]: the probability that a check from `position` is right."""
        offsets = (position[None] - self.rock_positions).astype(jnp.float32)
        return (1 + jnp.exp2(-jnp.linalg.norm(offsets, axis=1) / _HALF_EFFICIENCY_DISTANCE)) / 2

    def parse(self, observation: Array) -> tuple[Array, Array]:
        """The position and the readings [rock]."""
        position = observation[: 2 * self.size].reshape(2, self.size).argmax(1)
        return position.astype(jnp.int32), observation[2 * self.size :]

    def _observation(self, rover: Rover, readings: Array) -> Array:
        one_hot = jax.nn.one_hot(rover.position, self.size, dtype=jnp.float32)
        return jnp.concatenate([one_hot.ravel(), readings])
