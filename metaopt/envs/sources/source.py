"""What all sources share: one rule for a step, behind both `step` and the episode sampler."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs.prediction import MAX_HORIZON
from metaopt.envs.sampling import Shape
from metaopt.types import Array, Discrete, Key, Spec, State, TimeStep


class SourceState(NamedTuple):
    hidden: State
    time: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(abc.ABC):
    """Predict each of `horizon` symbols from those before it. Actions are ignored."""

    horizon: int = 64

    def __post_init__(self) -> None:
        checks.count(1, MAX_HORIZON, horizon=self.horizon)

    @property
    def symbols(self) -> int:
        """The size of the alphabet."""
        return 2

    @property
    def spec(self) -> Spec:
        return Spec(
            observation=Discrete(self.symbols),
            action=Discrete(self.symbols),
            horizon=self.horizon,
            truncates=False,
            forecast="bernoulli" if self.symbols == 2 else "categorical",
        )

    def reset(self, key: Key) -> tuple[SourceState, TimeStep]:
        state = SourceState(self._start(key), jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self.spec.observation.zeros())

    def step(self, key: Key, state: SourceState, action: Array) -> tuple[SourceState, TimeStep]:
        hidden, symbol = self._advance(state.hidden, self._noise(key, ()))
        state = SourceState(hidden, state.time + 1)
        return state, TimeStep.make(symbol, terminated=state.time >= self.horizon)

    def sample_observations(self, key: Key) -> Array:
        """A whole episode [horizon]. Its random numbers are drawn at once, which is quicker."""
        start_key, noise_key = jax.random.split(key)
        noise = self._noise(noise_key, (self.horizon,))
        return jax.lax.scan(self._advance, self._start(start_key), noise)[1]

    @abc.abstractmethod
    def _start(self, key: Key) -> State:
        """The hidden state before the first symbol."""

    @abc.abstractmethod
    def _noise(self, key: Key, steps: Shape) -> Any:
        """The random numbers that `_advance` uses, with the leading axes `steps`."""

    @abc.abstractmethod
    def _advance(self, hidden: State, noise: Any) -> tuple[State, Array]:
        """The next hidden state, and the int32 symbol shown on the way."""
