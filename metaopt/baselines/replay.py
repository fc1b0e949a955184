"""A replay buffer of sequences, as plain arrays in a learner's state.

It is in every checkpoint, and each shard has its own. It holds an episode's true last observation,
and no step that diverged. A sequence may run on into the next episode, where the model starts
afresh, so short episodes are learnt from too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt.rollout import Transition
from metaopt.types import Array, Key, Percept, Spec

MAX_CAPACITY = 2**30  # Indices are int32, and reach twice this.


class Record(NamedTuple):
    """An observation with what led to it. An episode runs from its opening to its last one."""

    percept: Percept
    terminated: Array


def records_per_env(
    spec: Spec, capacity: int, num_envs: int, steps: int, repeat: int = 1, ends_early: bool = False
) -> int:
    """The share of `capacity`, or the records that each environment's `steps` make, if fewer.

    With `ends_early`, each step may be a whole episode. Without it, the oldest records give way
    to those that early ends add.
    """
    if ends_early:
        return min(capacity // num_envs, 2 * steps)
    episodes, rest = divmod(steps, spec.horizon)
    made = episodes * (1 + -(-spec.horizon // repeat)) + (rest > 0) + rest // repeat
    return min(capacity // num_envs, made)


class Replay(NamedTuple):
    """One ring of consecutive records for each environment.

    Attributes:
        records: [envs, capacity].
        head: [envs], where the next record goes.
        size: [envs], how many records the ring holds.
    """

    records: Record
    head: Array
    size: Array

    @classmethod
    def empty(cls, spec: Spec, envs: int, capacity: int) -> "Replay":
        record = Record(Percept.opening(spec), jnp.zeros((), bool))
        records = jax.tree.map(lambda x: jnp.zeros((envs, capacity, *x.shape), x.dtype), record)
        return cls(records, jnp.zeros(envs, jnp.int32), jnp.zeros(envs, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.records.terminated.shape[1]

    def with_rollout(
        self, steps: Transition, earned: Array | float = 0.0, closes: Array | bool = True
    ) -> "Replay":
        """Add a rollout [time, envs], leaving out the steps that diverged.

        Under an action repeat, `closes` marks the last step of each repeat, and `earned` is the
        reward of the steps before it. The end of an episode closes a repeat too.
        """
        opening = Record(steps.percept, jnp.zeros_like(steps.diverged))
        percept = steps.next_percept._replace(reward=earned + steps.timestep.reward)
        closing = Record(percept, steps.timestep.terminated)
        closes = (closes | steps.timestep.last) & ~steps.diverged

        def interleave(a: Array, b: Array) -> Array:
            return jnp.stack([a, b], axis=1).reshape(2 * len(a), *a.shape[1:])

        records = jax.tree.map(interleave, opening, closing)
        return self._extended(records, interleave(steps.percept.first, closes))

    def _extended(self, records: Record, kept: Array) -> "Replay":
        rank, count = jnp.cumsum(kept, 0, jnp.int32) - 1, kept.sum(0, dtype=jnp.int32)
        kept &= rank >= count[None] - self.capacity  # No slot is written twice.
        slots = jnp.where(kept, (self.head[None] + rank) % self.capacity, self.capacity)
        envs = jnp.arange(len(self.head))[None]
        return Replay(
            jax.tree.map(
                lambda x, new: x.at[envs, slots].set(new, mode="drop"), self.records, records
            ),
            (self.head + count) % self.capacity,
            jnp.minimum(self.size + count, self.capacity),
        )

    def _read(self, envs: Array, starts: Array, length: int) -> Record:
        """`starts` count from each ring's oldest record."""
        slots = _consecutive((self.head - self.size)[envs] + starts.astype(jnp.int32), length)
        return jax.tree.map(lambda x: x[envs, slots % self.capacity], self.records)

    def sequences(self, key: Key, count: int, length: int) -> Record:
        """Uniformly drawn runs of consecutive records [length, count]. Each ring must hold one.

        A run may go on into the next episode, whose `first` tells a model to start afresh. It
        never goes from the newest record to the oldest.
        """
        env_key, start_key = jax.random.split(key)
        envs = jax.random.randint(env_key, (count,), 0, len(self.head))
        starts = jax.random.randint(start_key, (count,), 0, self.size[envs] - length + 1)
        return self._read(envs, starts, length)

    def episodes(self, key: Key, count: int, length: int) -> tuple[Record, Array]:
        """Uniformly drawn episodes from their openings, the unfinished ones included.

        Returns:
            Records [length, count], and a mask of those that belong to the episode.
        """
        openings = jnp.cumsum(self.records.percept.first.ravel())
        drawn = jax.random.randint(key, (count,), 0, openings[-1])
        envs, slots = jnp.divmod(jnp.searchsorted(openings, drawn, side="right"), self.capacity)
        starts = (slots - (self.head - self.size)[envs]) % self.capacity
        records = self._read(envs, starts, length)
        stored = _consecutive(starts, length) < self.size[envs][None]
        return records, stored & (jnp.cumsum(records.percept.first, axis=0) == 1)


def _consecutive(starts: Array, length: int) -> Array:
    """The indices [length, count] that follow each of `starts` [count]."""
    return starts[None] + jnp.arange(length, dtype=starts.dtype)[:, None]
