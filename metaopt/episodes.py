"""Whole episodes of a prediction task, whose observations do not depend on the agent."""

import jax
import jax.numpy as jnp

from metaopt._utils.subclasses import shortcut
from metaopt.types import Array, Environment, Key, Percept, State


def sample_observations(env: Environment, key: Key) -> Array:
    """One episode's observations [horizon].

    A task may have a faster method of this name. It is used unless a subclass has changed the
    `reset` or `step` that it stands for.
    """
    if at_once := shortcut(env, "sample_observations"):
        return at_once(key)

    def step(state: State, key: Key) -> tuple[State, Array]:
        state, timestep = env.step(key, state, env.spec.action.zeros())
        return state, timestep.observation

    keys = jax.random.split(key, env.spec.horizon + 1)
    return jax.lax.scan(step, env.reset(keys[0])[0], keys[1:])[1]


def prediction_percepts(observations: Array) -> Percept:
    """What a predictor perceives [time] before each of the observations [time]."""
    null, length = jnp.zeros_like(observations), len(observations)
    previous = jnp.concatenate([null[:1], observations[:-1]])
    return Percept(previous, null, jnp.zeros(length, jnp.float32), jnp.arange(length) == 0)
