"""A rollout as the learners read it: what each step pays, and what its target bootstraps from."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from metaopt import rollout
from metaopt.rollout import Transition
from metaopt.types import (
    Agent,
    Array,
    Average,
    Environment,
    Key,
    Memory,
    Metrics,
    Params,
    Percept,
    Policy,
    Spec,
    Tally,
)


class AgentWithFeatures(Agent, Protocol):
    """A network, or an agent that explores with one. It takes whole batches, and needs no key."""

    def observe(self, params: Params, key: Key | None, memory: Memory, percept: Percept) -> Memory:
        """The memory after one more percept."""

    def features(self, params: Params, memory: Memory) -> Array:
        """What actor and critic read."""


class Features(NamedTuple):
    """What a learner keeps of the memories of a rollout.

    Attributes:
        before: The features that decided each step [time, batch, feature].
        after: Those of what truly followed it. They mean nothing after a termination.
        memories: The memory before each chunk of steps [chunks, batch].
    """

    before: Array
    after: Array
    memories: Memory


def collect_features(
    env: Environment,
    agent: AgentWithFeatures,
    params: Params,
    key: Key,
    actors: rollout.Actor,
    length: int,
    chunk_length: int,
) -> tuple[rollout.Actor, Transition, Features]:
    """A rollout that stores the memory once for each chunk, and only its features at each step."""

    def features_after(memory: Memory, percept: Percept) -> Array:
        return agent.features(params, agent.observe(params, None, memory, percept))

    def read(step: Transition) -> tuple[Array, Array]:
        # The next step has the features that follow, unless it belongs to another episode.
        features = agent.features(params, step.memory)
        return features, jax.lax.cond(
            step.timestep.truncated.any(),
            lambda: features_after(step.memory, step.next_percept),
            lambda: features,
        )

    actors, transitions, memories = rollout.collect_chunks(
        env, Policy(agent, params), key, actors, length, chunk_length, read
    )
    before, at_truncation = transitions.memory
    following = jnp.concatenate([before[1:], features_after(actors.memory, actors.percept)[None]])
    after = rollout.select(transitions.timestep.truncated, at_truncation, following)
    return actors, transitions._replace(memory=None), Features(before, after, memories)


class Experience(NamedTuple):
    """One rollout [time, batch].

    A divergence must not pay. The rollout gives that step the lowest of its rewards, and every
    step that the episode loses by it is worth the same.

    Attributes:
        reward: In the learner's own units.
        discount: 0 at a termination.
        forfeit: After a step that diverged, the value of the lost steps. Elsewhere 0.
        tail_discount: From then to a time limit, beyond which values go on. 0 without one.
    """

    transitions: Transition
    reward: Array
    discount: Array
    forfeit: Array
    tail_discount: Array

    @classmethod
    def create(
        cls, transitions: Transition, reward: Array, discount: float, spec: Spec
    ) -> "Experience":
        decay, horizon = jnp.float32(discount), spec.horizon
        lost = jnp.clip(horizon - 1 - transitions.actor.steps.astype(jnp.float32), 0, horizon)
        # The inner `where` keeps a discount of 1 from dividing by 0.
        weight = jnp.where(decay < 1, (1 - decay**lost) / jnp.where(decay < 1, 1 - decay, 1), lost)
        discounts = jnp.where(transitions.timestep.terminated, 0.0, decay)
        forfeit = jnp.where(transitions.diverged, weight * reward, 0.0)
        tail_discount = decay**lost if spec.truncates else jnp.zeros_like(lost)
        return cls(transitions, reward, discounts, forfeit, tail_discount)

    def next_values(self, before: Array, after: Array) -> Array:
        """The values to bootstrap from, given the critic's before and after each step.

        No loss trains the value of what a diverged step shows, so the forfeit takes its place. The
        value before the step caps it, since a short rollout may have missed a rare, large cost.
        """
        charged = self.forfeit + self.tail_discount * before
        return jnp.where(self.transitions.diverged, jnp.minimum(before, charged), after)


def episode_metrics(transitions: Transition) -> Metrics:
    ended = transitions.timestep.last
    whole = ended & ~transitions.diverged
    return {
        "return": Average(jnp.where(whole, transitions.episode_return, 0.0).sum(), whole.sum()),
        "episodes": Tally(ended.sum()),
        "diverged": Tally(transitions.diverged.sum()),
    }


def cut_into_chunks(x: Array, length: int) -> Array:
    """From [time, batch] to [length, chunks × batch], with the first chunks first."""
    time, batch, *rest = x.shape
    pieces = x.reshape(time // length, length, batch, *rest).swapaxes(0, 1)
    return pieces.reshape(length, time // length * batch, *rest)


def join_chunks(x: Array, batch: int) -> Array:
    """The inverse of `cut_into_chunks`."""
    length, together, *rest = x.shape
    pieces = x.reshape(length, together // batch, batch, *rest).swapaxes(0, 1)
    return jax.lax.collapse(pieces, 0, 2)
