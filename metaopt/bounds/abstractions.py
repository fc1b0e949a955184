"""Finite history-based abstractions (Definition 3.2), and their approximators (Definition 3.3)."""

import dataclasses
import functools
from typing import Any

import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs import tables
from metaopt.envs.finite_mdp import FiniteMDP

# Reachable pairs × actions × states: the transition probabilities of the product chain.
MAX_PRODUCT_ENTRIES = 50_000_000


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Abstraction:
    """A finite-state summary of the history. Tables are kept as read-only arrays.

    Attributes:
        first_memory: σ₁(s), the memory after the first state, [states].
        update: f̂(z, s′, a), the next memory, [memories, states, actions].
        memory_metric: Distances [memories, memories], which only Corollary 3.7 uses. By default
            distinct memories are 1 apart.
    """

    first_memory: Any
    update: Any
    memory_metric: Any = None

    def __post_init__(self) -> None:
        keep = functools.partial(object.__setattr__, self)
        axes = ("memories", None), ("states", None), ("actions", None)
        keep("update", tables.indices("update", self.update, axes))
        size, states, actions = self.update.shape
        memories = "memories", size
        tables.check_size("The dynamic program", memories, ("actions", actions), memories)
        first = tables.indices("first_memory", self.first_memory, (("states", states),), size)
        keep("first_memory", first)
        distances = 1 - np.eye(size) if self.memory_metric is None else self.memory_metric
        keep("memory_metric", tables.metric("memory_metric", distances, memories))

    @property
    def memories(self) -> int:
        return len(self.update)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Approximator:
    """What a memory predicts.

    Attributes:
        rewards: r̂(z, a), [memories, actions].
        transitions: P̂(s′ | z, a), [memories, actions, states].
    """

    rewards: Any
    transitions: Any

    def __post_init__(self) -> None:
        keep = functools.partial(object.__setattr__, self)
        keep("rewards", tables.reals("r̂", self.rewards, (("memories", None), ("actions", None))))
        memories, actions = self.rewards.shape
        axes = ("memories", memories), ("actions", actions), ("states", None)
        keep("transitions", tables.distributions("P̂", self.transitions, axes))


def window(mdp: FiniteMDP, features: Any, length: int) -> Abstraction:
    """Remember the last `length` features, given each state's feature 0 to F - 1, [states].

    A memory is the number whose digits in base F are those features, the newest last. At the
    start, the first feature fills the window.
    """
    checks.count(1, 64, window=length)
    limit = tables.LIMITS["memories"]
    features = tables.indices("features", features, (("states", mdp.states),), limit)
    base = int(features.max()) + 1
    size = base ** int(length)
    axes = ("memories", size), ("states", mdp.states), ("actions", mdp.actions)
    tables.check_size(f"A window of {length} over {base} features", *axes)
    shifted = (np.arange(size)[:, None] * base + features) % size
    return Abstraction(
        first_memory=features * sum(base**digit for digit in range(length)),
        update=np.repeat(shifted[..., None], mdp.actions, axis=-1),
    )


def aggregation(mdp: FiniteMDP, features: Any) -> Abstraction:
    """Remember the current state's feature alone. `range(mdp.states)` gives the identity."""
    return window(mdp, features, 1)


def reachable(mdp: FiniteMDP, abstraction: Abstraction) -> np.ndarray:
    """The pairs [states, memories] to which some start state and some actions can lead."""
    if abstraction.update.shape[1:] != (mdp.states, mdp.actions):
        raise UsageError(
            f"update must have the shape [memories, {mdp.states} states, {mdp.actions} actions], "
            f"got {list(abstraction.update.shape)}."
        )
    possible = (mdp.transitions > 0).reshape(mdp.states, -1).astype(np.float32)
    reached = np.zeros((mdp.states, abstraction.memories), bool)
    starts = np.flatnonzero(mdp.start)
    reached[starts, abstraction.first_memory[starts]] = True
    frontier = reached
    while frontier.any():
        states, memories = np.flatnonzero(frontier.any(1)), np.flatnonzero(frontier.any(0))
        ways = frontier[np.ix_(states, memories)].T.astype(np.float32) @ possible[states]
        row, action, state = np.nonzero(ways.reshape(-1, mdp.actions, mdp.states))
        found = np.zeros_like(reached)
        found[state, abstraction.update[memories[row], state, action]] = True
        frontier, reached = found & ~reached, found | reached
    if (pairs := int(reached.sum())) * mdp.actions * mdp.states > MAX_PRODUCT_ENTRIES:
        raise UsageError(
            f"The product chain has {pairs:,} reachable pairs × {mdp.actions} actions × "
            f"{mdp.states:,} states; the limit is {MAX_PRODUCT_ENTRIES:,} entries."
        )
    return reached


def fit(mdp: FiniteMDP, abstraction: Abstraction) -> Approximator:
    """Fit each memory to the states in which it can occur.

    r̂ is the midpoint of their rewards, which gives the least ε. P̂ is the mean of their
    transitions. A memory that never occurs is fitted to all the states that do.
    """
    pairs = reachable(mdp, abstraction)
    groups = np.where(pairs.any(0), pairs, pairs.any(1, keepdims=True)).T
    midpoints = [(mdp.rewards[group].min(0) + mdp.rewards[group].max(0)) / 2 for group in groups]
    weights = groups / groups.sum(-1, keepdims=True)
    return Approximator(rewards=midpoints, transitions=np.tensordot(weights, mdp.transitions, 1))
