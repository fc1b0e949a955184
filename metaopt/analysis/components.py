"""The principal components of two agents' states, fitted on episodes in bounded memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.analysis import episodes as shared
from metaopt.analysis.projection import (
    MAX_STATE_NUMBERS,
    MAX_STATE_SIZE,
    MIN_EPISODES,
    Projection,
    as_vector,
    memory_size,
)
from metaopt.types import Array, Environment, Key, Memory, Policy

FITTING_EPISODES = 500
# For a large memory: the numbers in its axes, those that a pass computes, and those that it keeps.
_AXES, _COMPUTED, _KEPT = 2**22, 2**29, 2**25
_MOST_SAMPLED = 2048


class Plan(NamedTuple):
    """How much of some agents' states a comparison can afford.

    Attributes:
        episodes: To fit on.
        sampled: None if the PCA sees every state. Otherwise, how many states of each episode
            choose the subspace in which it is done.
    """

    components: int
    episodes: int
    sampled: int | None = None

    @classmethod
    def of(cls, horizon: int, reference: Policy, policies: Sequence[Policy]) -> "Plan":
        size = max(map(memory_size, {p.agent: p for p in (reference, *policies)}.values()))
        components = memory_size(reference)
        if size <= min(MAX_STATE_SIZE, MAX_STATE_NUMBERS // (FITTING_EPISODES * horizon)):
            return cls(components, FITTING_EPISODES)
        components = max(min(components, _AXES // size), 1)
        steps = min(_COMPUTED // size, _KEPT // components)
        episodes = int(np.clip(steps // horizon, MIN_EPISODES, FITTING_EPISODES))
        sampled = np.clip(min(_KEPT // size, _MOST_SAMPLED) // episodes, 1, horizon)
        return cls(components, episodes, int(sampled))

    def held_out(self, asked: int) -> int:
        return asked if self.episodes == FITTING_EPISODES else min(asked, self.episodes)


def fit_components(
    env: Environment, plan: Plan, agents: Sequence[Policy], driver: Policy, key: Key
) -> tuple[list[Projection], np.ndarray]:
    """Each agent's projection, and the coordinates [agent, sample, n] of the fitting episodes."""

    def collect(read: functools.partial) -> tuple[list, np.ndarray]:
        found, mask = shared.each_episode(read, key, plan.episodes, env.spec.horizon)
        return jax.tree.map(lambda x: x[mask], found), mask

    if plan.sampled is None:
        states, mask = collect(functools.partial(_states, env, agents, driver))
        projections = [Projection.fit(x, plan.components) for x in states]
        coordinates = [_whiten(*pair) for pair in zip(projections, states, strict=True)]
    else:
        states, _ = collect(functools.partial(_sample, env, plan.sampled, agents, driver))
        bases = [Projection.fit(x, plan.components) for x in states]
        inside, mask = collect(functools.partial(_in_bases, env, agents, bases, driver))
        refined = [_refined(basis, *found) for basis, found in zip(bases, inside, strict=True)]
        projections, coordinates = map(list, zip(*refined, strict=True))
    # Episodes that end early are repeated, so that all the maps are fitted on arrays of one size.
    rows = np.resize(np.arange(mask.sum()), mask.size)
    return projections, np.stack([np.asarray(x, np.float32)[rows] for x in coordinates])


_whiten = jax.jit(Projection.whiten)


def _refined(
    basis: Projection, inside: np.ndarray, squares: np.ndarray
) -> tuple[Projection, Array]:
    """The PCA of all states within a sample's subspace. A small sample overstates its variances."""
    inside = inside * (basis.scale != 0)
    inner = Projection.fit(inside, inside.shape[1])
    total = squares.mean(dtype=np.float64) - np.square(inner.mean).sum()
    explained = float(np.square(inner.scale).sum() / total) if total > 0 else np.nan
    mean, axes = basis.mean + basis.axes @ inner.mean, basis.axes @ inner.axes
    return Projection(mean, axes, inner.scale, explained), _whiten(inner, inside)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, None, None, 0))
def _states(env: Environment, agents: Sequence[Policy], driver: Policy, key: Key) -> tuple:
    history = shared.play(env, driver, key)
    return [shared.read_along(x, key, history.percepts, as_vector) for x in agents], history.mask


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.vmap, in_axes=(None, None, None, None, 0))
def _sample(
    env: Environment, count: int, agents: Sequence[Policy], driver: Policy, key: Key
) -> tuple:
    """Each agent's states [count, size] at evenly spaced steps, and which of them there are."""
    history = shared.play(env, driver, key)
    places = jnp.arange(count, dtype=jnp.float32) + jax.random.uniform(key, dtype=jnp.float32)
    times = (places * history.mask.sum(dtype=jnp.float32) / count).astype(jnp.int32)
    # The other steps write to a spare row.
    rows = jnp.full(env.spec.horizon, count).at[times].min(jnp.arange(count))

    def states(agent: Policy) -> Array:
        def step(carry: tuple[Memory, Array], inputs: tuple) -> tuple[tuple[Memory, Array], None]:
            (memory, kept), (key, percept, row) = carry, inputs
            memory = agent.observe(key, memory, percept)
            return (memory, kept.at[row].set(as_vector(memory))), None

        start = agent.initial_memory(), jnp.zeros((count + 1, memory_size(agent)), jnp.float32)
        inputs = shared.observe_keys(key, history.percepts), history.percepts, rows
        return jax.lax.scan(step, start, inputs)[0][1][:count]

    return [states(agent) for agent in agents], jnp.isin(jnp.arange(count), rows)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, None, None, None, 0))
def _in_bases(
    env: Environment,
    agents: Sequence[Policy],
    bases: Sequence[Projection],
    driver: Policy,
    key: Key,
) -> tuple:
    """Each state's coordinates in its agent's basis, and its squared distance from the mean."""
    history = shared.play(env, driver, key)

    def read(basis: Projection, memory: Memory) -> tuple[Array, Array]:
        centred = as_vector(memory).astype(basis.mean.dtype) - basis.mean
        return jnp.matmul(centred, basis.axes, precision="highest"), jnp.square(centred).sum()

    found = [
        shared.read_along(agent, key, history.percepts, functools.partial(read, basis))
        for agent, basis in zip(agents, bases, strict=True)
    ]
    return found, history.mask
