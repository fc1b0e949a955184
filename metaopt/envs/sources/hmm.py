"""Hidden Markov models, among them Mess3 and RRXOR as Shai et al. (2024) use them."""

import dataclasses
import functools
import hashlib
import os
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import user_file
from metaopt.envs import tables
from metaopt.envs.prediction import MAX_HORIZON
from metaopt.envs.sampling import Shape, category, thresholds
from metaopt.envs.sources.source import Source
from metaopt.types import Array, Key

_STATES = ("states", None)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HiddenMarkov(Source):
    """At each step the hidden state shows a symbol, and then moves.

    Attributes:
        transitions: [state, next state]. Without `emissions`, it is instead the joint probability
            of the symbol and the move, [symbol, state, next state].
        emissions: [state, symbol].
        start: [state], "uniform" or "stationary": the state that shows the first symbol.

    Example:
        >>> HiddenMarkov(transitions=[[0.9, 0.1], [0.2, 0.8]], emissions=[[1, 0], [0.5, 0.5]])
        HiddenMarkov(2 states, 2 symbols, horizon=32)
    """

    transitions: Any
    emissions: Any = None
    start: Any = "uniform"
    horizon: int = 32

    optimum_class: ClassVar[str] = "metaopt.bayes.sources.optima:HiddenMarkovOptimum"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.emissions is None:
            transitions, emissions = _checked_joint(self.transitions), None
        else:
            transitions = tables.distributions("transitions", self.transitions, (_STATES, _STATES))
            axes = (("states", len(transitions)), ("symbols", None))
            emissions = tables.distributions("emissions", self.emissions, axes)
        object.__setattr__(self, "transitions", transitions)
        object.__setattr__(self, "emissions", emissions)
        if self.symbols < 2:
            raise UsageError("The model has one symbol; prediction needs at least 2.")
        object.__setattr__(self, "start", _checked_start(self.start, self.chain))

    @property
    def symbols(self) -> int:
        return self.symbol_chances.shape[1]

    @functools.cached_property
    def chain(self) -> np.ndarray:
        """P(next state | state), as [state, next state]."""
        return self.transitions.sum(0) if self.emissions is None else self.transitions

    @functools.cached_property
    def symbol_chances(self) -> np.ndarray:
        """P(symbol | state), as [state, symbol]."""
        return self.transitions.sum(-1).T if self.emissions is None else self.emissions

    @functools.cached_property
    def move_chances(self) -> np.ndarray:
        """P(next state | state, symbol), as [symbol, state, next state].

        The first axis has length 1 if moves do not depend on the symbol.
        """
        if self.emissions is not None:
            return self.transitions[None]
        # A state that cannot show the symbol gets its overall move, so that every row sums to 1.
        possible = self.transitions.sum(-1, keepdims=True) > 0
        weights = np.where(possible, self.transitions, self.chain)
        return weights / weights.sum(-1, keepdims=True)

    def _start(self, key: Key) -> Array:
        return category(jax.random.uniform(key, (), jnp.float32), thresholds(self.start))

    def _noise(self, key: Key, steps: Shape) -> Array:
        return jax.random.uniform(key, (*steps, 2), jnp.float32)

    def _advance(self, hidden: Array, noise: Array) -> tuple[Array, Array]:
        symbol = category(noise[0], thresholds(self.symbol_chances)[hidden])
        moves = thresholds(self.move_chances)
        return category(noise[1], moves[symbol % len(moves), hidden]), symbol

    @functools.cached_property
    def _identity(self) -> tuple:
        """Tasks with equal tables are equal, and so share their compiled programs."""
        arrays = self.start, self.symbol_chances, self.move_chances
        return self.horizon, *((a.shape, hashlib.sha256(a.tobytes()).digest()) for a in arrays)

    def __fingerprint__(self) -> tuple:
        return self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self._identity == other._identity

    def __repr__(self) -> str:
        sizes = f"{len(self.start)} states, {self.symbols} symbols"
        return f"{type(self).__name__}({sizes}, horizon={self.horizon})"


def mess3(*, x: float = 0.05, a: float = 0.85, horizon: int = 32) -> HiddenMarkov:
    """Three hidden states each move to another with probability `x`, and show with accuracy `a`."""
    checks.number("x", x, lambda value: 0 <= value <= 0.5, "a number from 0 to 0.5")
    checks.fraction(a=a)
    same = np.eye(3, dtype=bool)
    moves, shows = np.where(same, 1 - 2 * x, x), np.where(same, a, (1 - a) / 2)
    return HiddenMarkov(transitions=moves * shows[:, None, :], horizon=horizon)


def rrxor(*, horizon: int = 32) -> HiddenMarkov:
    """Two fair bits and then their XOR, over and over, from a random place in the cycle."""
    fresh, after_one_bit, owing = 0, (1, 2), (3, 4)
    joint = np.zeros((2, 5, 5))
    for bit in 0, 1:
        joint[bit, fresh, after_one_bit[bit]] = 0.5
        joint[bit, owing[bit], fresh] = 1.0
        for earlier in 0, 1:
            joint[bit, after_one_bit[earlier], owing[earlier ^ bit]] = 0.5
    return HiddenMarkov(transitions=joint, start=np.array([2, 1, 1, 1, 1]) / 6, horizon=horizon)


def from_file(*, path: str | os.PathLike[str] | None = None, horizon: int = 32) -> HiddenMarkov:
    """Your own hidden Markov model, from a JSON or NPZ file."""
    checks.count(1, MAX_HORIZON, horizon=horizon)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            "The task hmm needs path, a JSON or NPZ file of tables. Give --set=env.path=FILE "
            "to train, or --set=path=FILE to solve."
        )
    with user_file("HMM file", path) as file:
        entries = tables.read_entries(file, ("transitions", "emissions", "start"), ["transitions"])
        return HiddenMarkov(**entries, horizon=horizon)


def _checked_joint(value: Any) -> np.ndarray:
    if tables.as_array("transitions", value).ndim == 2:
        raise UsageError(
            "emissions [states, symbols] is missing. Only transitions of the shape "
            "[symbols, states, states] can do without it."
        )
    joint = tables.reals("transitions", value, (("symbols", None), _STATES, _STATES))
    tables.refuse_negative("transitions", joint)
    sums = joint.sum((0, 2))
    worst = np.abs(sums - 1).argmax()
    if abs(sums[worst] - 1) > tables.ROUNDING:
        raise UsageError(
            f"transitions[:, {worst}, :] sums to {sums[worst]:.10g}. In the shape [symbols, states,"
            " states], each state's probabilities must sum to 1 over symbols and next states."
        )
    return joint / np.where(np.abs(sums - 1) > 1e-14, sums, 1)[:, None]


def _checked_start(value: Any, chain: np.ndarray) -> np.ndarray:
    size = len(chain)
    if isinstance(value, str):
        checks.choice("start", value, ("uniform", "stationary"))
        value = np.full(size, 1 / size) if value == "uniform" else _stationary(chain)
    return tables.distributions("start", value, (("states", size),))


def _stationary(chain: np.ndarray) -> np.ndarray:
    size = len(chain)
    equations = np.vstack([chain.T - np.eye(size), np.ones(size)])
    solution, _, rank, _ = np.linalg.lstsq(equations, np.append(np.zeros(size), 1), rcond=1e-12)
    if rank < size:
        raise UsageError("The chain has several stationary distributions. Give start as numbers.")
    return np.where(solution > 1e-14, solution, 0)
