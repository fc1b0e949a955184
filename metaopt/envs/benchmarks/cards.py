"""POPGym's card games (Morad et al., 2023). Actions never affect the cards.

A card is drawn from those that are left as it is dealt, so a reset shuffles nothing. A state thus
holds only what the player has seen, and is also the memory of the optimal agent.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs.benchmarks.levels import sizes_at
from metaopt.spaces import Space
from metaopt.types import Array, Discrete, Key, MultiDiscrete, Spec, TimeStep

DECK, COLOURS, SUITS, RANKS = 52, 2, 4, 13


class Table(NamedTuple):
    left: Array  # [pile, kind]: the cards that are still to be dealt.
    shown: Array  # [pile]: the latest cards.
    kept: Array  # The earlier cards that the game will ask for.
    time: Array


@dataclasses.dataclass(frozen=True)
class CardGame(abc.ABC):
    """Each step deals a card from each pile of `decks` decks, and pays for the right answer."""

    decks: int

    piles: ClassVar[int] = 1
    most_decks: ClassVar[int] = 32

    def __post_init__(self) -> None:
        checks.count(1, self.most_decks, decks=self.decks)

    @property
    def cards(self) -> int:
        return DECK * self.decks

    @property
    def kinds(self) -> int:
        """How many kinds of card the game tells apart."""
        return SUITS

    @property
    def spec(self) -> Spec:
        return self._spec(Discrete(self.kinds), SUITS, self.cards - 1)

    def _spec(self, observation: Space, actions: int, horizon: int) -> Spec:
        # POPGym's agents see no reward, which would give the answer away.
        return Spec(
            observation=observation,
            action=Discrete(actions),
            horizon=horizon,
            truncates=False,
            hides_reward=True,
        )

    def reset(self, key: Key) -> tuple[Table, TimeStep]:
        table = self.dealt(self.unopened(), self._draw(key, self.unopened().left))
        return table, TimeStep.make(self.observation(table))

    def step(self, key: Key, state: Table, action: Array) -> tuple[Table, TimeStep]:
        return self.play(state, action, self._draw(key, state.left))

    def play(self, table: Table, action: Array, cards: Array) -> tuple[Table, TimeStep]:
        """A step in which `cards` [pile] come next."""
        reward, table = self.reward(table, action, cards), self.dealt(table, cards)
        return table, TimeStep.make(
            self.observation(table), reward, table.time >= self.spec.horizon
        )

    def unopened(self) -> Table:
        """The table before the first card."""
        left = jnp.full((self.piles, self.kinds), self.cards // self.kinds, jnp.int32)
        kept = jnp.zeros(self.capacity, jnp.int8)
        return Table(left, jnp.zeros(self.piles, jnp.int32), kept, jnp.array(-1, jnp.int32))

    def dealt(self, table: Table, cards: Array) -> Table:
        """The table after `cards` [pile]. An empty pile stays empty."""
        left = jnp.maximum(table.left - jax.nn.one_hot(cards, self.kinds, dtype=jnp.int32), 0)
        time = table.time + 1
        return Table(left, cards, self.keep(table.kept, cards[0].astype(jnp.int8), time), time)

    def _draw(self, key: Key, left: Array) -> Array:
        bounds = jnp.cumsum(left, axis=1)
        # One hash, where `randint` takes three. No chance is off by more than 1 in 2e6.
        bits = jax.random.bits(key, (self.piles,), jnp.uint32)
        place = (bits % jnp.maximum(bounds[:, -1], 1).astype(jnp.uint32)).astype(jnp.int32)
        return (bounds[:, :-1] <= place[:, None]).sum(axis=1, dtype=jnp.int32)

    @property
    def capacity(self) -> int:
        """How many cards are kept."""
        return 0

    def keep(self, kept: Array, card: Array, time: Array) -> Array:
        """By default, the first cards in order."""
        return jnp.where(jnp.arange(self.capacity, dtype=jnp.int32) == time, card, kept)

    def pending(self, table: Table) -> Array:
        """The kept cards in the order of their questions, and -1 where there is none."""
        return table.kept

    def observation(self, table: Table) -> Array:
        return table.shown[0]

    def cards_in(self, observation: Array) -> Array:
        """The cards [pile] that an observation shows."""
        return observation.reshape(-1)[-self.piles :]

    @abc.abstractmethod
    def reward(self, table: Table, action: Array, cards: Array) -> Array:
        """What `action` pays if `cards` come next."""


@dataclasses.dataclass(frozen=True)
class RecallGame(CardGame):
    """A game whose last steps each ask about cards that were seen. A perfect score is 1."""

    @property
    def questions(self) -> int:
        return self.spec.horizon

    def asks(self, time: Array) -> Array:
        return time >= self.spec.horizon - self.questions

    @abc.abstractmethod
    def answer(self, table: Table) -> Array:
        """The right action, where there is a question."""

    def reward(self, table: Table, action: Array, cards: Array) -> Array:
        sign = jnp.where(action == self.answer(table).astype(jnp.int32), 1.0, -1.0)
        return jnp.where(self.asks(table.time), sign / self.questions, 0.0)


@dataclasses.dataclass(frozen=True)
class RepeatPrevious(RecallGame):
    """Name the suit of the `k`-th latest card. The one on show is the first."""

    k: int

    optimum_class: ClassVar[str] = "metaopt.bayes.benchmarks.cards:RepeatPreviousOptimum"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(1, self.cards - 1, k=self.k)

    @property
    def questions(self) -> int:
        return self.cards - self.k

    @property
    def capacity(self) -> int:
        return self.k

    def keep(self, kept: Array, card: Array, time: Array) -> Array:
        return jnp.concatenate([kept[1:], card[None]])

    def pending(self, table: Table) -> Array:
        return jnp.where(self.asks(table.time + jnp.arange(self.k)), table.kept, -1)

    def answer(self, table: Table) -> Array:
        return table.kept[0]


@dataclasses.dataclass(frozen=True)
class RepeatFirst(RecallGame):
    """Name the suit of the first card, at every step."""

    optimum_class: ClassVar[str] = "metaopt.bayes.benchmarks.cards:RepeatFirstOptimum"

    @property
    def capacity(self) -> int:
        return 1

    def answer(self, table: Table) -> Array:
        return table.kept[0]


@dataclasses.dataclass(frozen=True)
class CountRecall(RecallGame):
    """See a card and a query, each from its own pile, and say how often the query was dealt."""

    values: int

    piles: ClassVar[int] = 2
    optimum_class: ClassVar[str] = "metaopt.bayes.benchmarks.cards:CountRecallOptimum"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(COLOURS, RANKS, values=self.values)
        if self.values not in (COLOURS, SUITS, RANKS):
            raise checks.UsageError(
                f"values must be 2 (colours), 4 (suits) or 13 (ranks), got {self.values}."
            )

    @property
    def kinds(self) -> int:
        return self.values

    @property
    def spec(self) -> Spec:
        observation = MultiDiscrete((self.kinds, self.kinds))
        return self._spec(observation, self.cards // self.kinds + 1, self.cards - 1)

    def observation(self, table: Table) -> Array:
        return table.shown

    def answer(self, table: Table) -> Array:
        return self.cards // self.kinds - table.left[0, table.shown[1]]


@dataclasses.dataclass(frozen=True)
class Autoencode(RecallGame):
    """Watch every card's suit, then recite them backwards.

    An observation is (1, suit) while watching, (0, suit) for the last card, and (0, 0) after it.
    """

    optimum_class: ClassVar[str] = "metaopt.bayes.benchmarks.cards:AutoencodeOptimum"

    @property
    def spec(self) -> Spec:
        return self._spec(MultiDiscrete((2, SUITS)), SUITS, 2 * self.cards - 1)

    @property
    def questions(self) -> int:
        return self.cards

    @property
    def capacity(self) -> int:
        return self.cards

    def observation(self, table: Table) -> Array:
        watching = (table.time < self.cards - 1).astype(jnp.int32)
        return jnp.stack([watching, jnp.where(table.time < self.cards, table.shown[0], 0)])

    def answer(self, table: Table) -> Array:
        return table.kept[self._top(table)]

    def pending(self, table: Table) -> Array:
        places = self._top(table) - jnp.arange(self.cards)
        return jnp.where(places >= 0, table.kept[places], -1)

    def _top(self, table: Table) -> Array:
        return jnp.minimum(table.time, 2 * self.cards - 2 - table.time)


@dataclasses.dataclass(frozen=True)
class HigherLower(CardGame):
    """Guess whether the next card's rank is higher (0) or lower (1). An equal one pays nothing."""

    most_decks: ClassVar[int] = 8  # The optimum's table grows as their cube.
    optimum_class: ClassVar[str] = "metaopt.bayes.benchmarks.cards:HigherLowerOptimum"

    @property
    def kinds(self) -> int:
        return RANKS

    @property
    def spec(self) -> Spec:
        return self._spec(Discrete(RANKS), 2, self.cards - 1)

    def reward(self, table: Table, action: Array, cards: Array) -> Array:
        rise = jnp.sign(cards[0] - table.shown[0]).astype(jnp.float32)
        return jnp.where(action == 0, rise, -rise) / self.cards


def repeat_previous(
    *, level: str = "easy", decks: int | None = None, k: int | None = None
) -> RepeatPrevious:
    """Name the suit of the `k`-th latest card, where `k` is 4, 32 or 64 by level."""
    return RepeatPrevious(*sizes_at(level, (decks, (1, 2, 3)), (k, (4, 32, 64))))


def repeat_first(*, level: str = "easy", decks: int | None = None) -> RepeatFirst:
    """Name the first card's suit at every step."""
    return RepeatFirst(*sizes_at(level, (decks, (1, 8, 16))))


def count_recall(
    *, level: str = "easy", decks: int | None = None, values: int | None = None
) -> CountRecall:
    """Say how often a queried value has been dealt."""
    return CountRecall(*sizes_at(level, (decks, (1, 2, 4)), (values, (COLOURS, SUITS, RANKS))))


def autoencode(*, level: str = "easy", decks: int | None = None) -> Autoencode:
    """Watch the suits of all the cards, then recite them backwards."""
    return Autoencode(*sizes_at(level, (decks, (1, 2, 3))))


def higher_lower(*, level: str = "easy", decks: int | None = None) -> HigherLower:
    """Guess whether the next card's rank is higher or lower."""
    return HigherLower(*sizes_at(level, (decks, (1, 2, 3))))
