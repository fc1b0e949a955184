"""A Markov chain whose table of transitions is drawn anew for each episode."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs import sampling
from metaopt.envs.sources.source import Source
from metaopt.types import Array, Key

MAX_ORDER, MAX_ENTRIES = 3, 2**16


class Chain(NamedTuple):
    """`context` has the last symbols as the digits of a number, and `steps` counts them."""

    thresholds: Array
    context: Array
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class MarkovChain(Source):
    """Predict a Markov chain of some `order`, whose rows each episode draws from a Dirichlet.

    The first `order` symbols are uniform.
    """

    symbols: int = 4  # type: ignore[assignment]
    order: int = 1
    concentration: float = 1.0

    optimum_class: ClassVar[str] = "metaopt.bayes.sources.markov_chain:MarkovChainOptimum"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(2, symbols=self.symbols)
        checks.count(1, MAX_ORDER, order=self.order)
        checks.positive(concentration=self.concentration)
        if (entries := self.symbols ** (self.order + 1)) > MAX_ENTRIES:
            raise checks.UsageError(
                f"With symbols={self.symbols} and order={self.order}, the table of transitions has "
                f"{entries:,} entries. The limit is {MAX_ENTRIES:,}."
            )

    @property
    def markov_order(self) -> int:
        return self.order

    def _start(self, key: Key) -> Chain:
        shape = self.symbols**self.order, self.symbols
        totals = jax.nn.softmax(sampling.log_gamma(key, self.concentration, shape)).cumsum(-1)
        zero = jnp.zeros((), jnp.int32)
        return Chain(totals[:, :-1] / totals[:, -1:], zero, zero)

    def _noise(self, key: Key, steps: sampling.Shape) -> Array:
        return jax.random.uniform(key, steps, jnp.float32)

    def _advance(self, hidden: Chain, noise: Array) -> tuple[Chain, Array]:
        even = jnp.arange(1, self.symbols, dtype=jnp.float32) / self.symbols
        row = jnp.where(hidden.steps < self.order, even, hidden.thresholds[hidden.context])
        symbol = sampling.category(noise, row)
        context = (hidden.context * self.symbols + symbol) % self.symbols**self.order
        return Chain(hidden.thresholds, context, hidden.steps + 1), symbol
