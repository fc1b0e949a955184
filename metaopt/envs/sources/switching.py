"""Coins whose bias is redrawn at hidden times (Genewein et al., 2023).

A segment is a stretch of flips with one bias. The tasks differ in how long segments last.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs import sampling
from metaopt.envs.sampling import Shape
from metaopt.envs.sources.source import Source
from metaopt.types import Array, Key


class Segment(NamedTuple):
    bias: Array
    start: Array  # The number of flips before it.
    length: Array  # Its own flips so far.


class _Noise(NamedTuple):
    flip: Array
    switch: Array
    next_bias: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Switching(Source):
    """Each segment's bias is drawn from Beta(`alpha`, `beta`)."""

    alpha: ClassVar[float] = 0.5
    beta: ClassVar[float] = 0.5

    @abc.abstractmethod
    def end_chance(self, start: Array, length: Array) -> Array:
        """The probability that a segment ends after its flip number `length` = 1, 2, ...

        Both arguments are whole numbers in a floating type, which the result shares.
        """

    def _start(self, key: Key) -> Segment:
        zero = jnp.zeros((), jnp.float32)
        return Segment(sampling.beta(key, self.alpha, self.beta), zero, zero)

    def _noise(self, key: Key, steps: Shape) -> _Noise:
        uniform_key, bias_key = jax.random.split(key)
        flip, switch = jax.random.uniform(uniform_key, (2, *steps), jnp.float32)
        return _Noise(flip, switch, sampling.beta(bias_key, self.alpha, self.beta, steps))

    def _advance(self, hidden: Segment, noise: _Noise) -> tuple[Segment, Array]:
        length = hidden.length + 1
        ends = noise.switch < self.end_chance(hidden.start, length)
        following = Segment(
            bias=jnp.where(ends, noise.next_bias, hidden.bias),
            start=jnp.where(ends, hidden.start + length, hidden.start),
            length=jnp.where(ends, 0, length),
        )
        return following, (noise.flip < hidden.bias).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwitchingCoin(Switching):
    """After each flip, a coin's bias is redrawn from its Beta prior with probability `hazard`."""

    hazard: float = 0.1
    alpha: float = 1.0  # type: ignore[misc]
    beta: float = 1.0  # type: ignore[misc]

    optimum_class: ClassVar[str] = "metaopt.bayes.sources.optima:RunLengthOptimum"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fraction(hazard=self.hazard)
        checks.positive(alpha=self.alpha, beta=self.beta)

    def end_chance(self, start: Array, length: Array) -> Array:
        return jnp.full_like(length, self.hazard)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwitchingLin(Switching):
    """A coin's bias is redrawn from Beta(½, ½) after its k-th flip with probability 1/(2k)."""

    optimum_class: ClassVar[str] = "metaopt.bayes.sources.optima:RunLengthOptimum"

    def end_chance(self, start: Array, length: Array) -> Array:
        return 0.5 / length


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwitchingPtw(Switching):
    """A block of flips has one bias with probability ½, or else two halves drawn likewise.

    The first block is the horizon, rounded up to a power of 2. Biases come from Beta(½, ½).
    """

    optimum_class: ClassVar[str] = "metaopt.bayes.sources.optima:PartitionTreeOptimum"

    @property
    def depth(self) -> int:
        """How often the first block can be halved."""
        return (int(self.horizon) - 1).bit_length()

    def block_size(self, start: Array) -> Array:
        """The size of the largest block that begins after `start` flips."""
        marked = start.astype(jnp.int32) | 2**self.depth
        return (marked & -marked).astype(start.dtype)

    def end_chance(self, start: Array, length: Array) -> Array:
        # In a block of size B, a segment has the length n = 2, 4, ..., B with probability n/(2B),
        # and so is at least that long with probability 1 − n/(2B). The rest, 1/B, goes to n = 1.
        size, whole = self.block_size(start), length.astype(jnp.int32)
        chance = jnp.where(whole == 1, 1 / size, length / (2 * size - length))
        return jnp.where(whole & (whole - 1) == 0, chance, 0)
