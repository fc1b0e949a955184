"""Score a policy in Gymnasium's own environments, as a check on ours."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt.envs.registry import make_env
from metaopt.envs.tasks import CONTROL
from metaopt.types import Array, Key, Memory, Percept, Policy, Spec

MAX_EPISODES = 1_000_000
_SIDE_BY_SIDE = 16  # Episodes that share one call of the policy.


def gymnasium_returns(
    task: str,
    policy: Policy,
    *,
    episodes: int,
    seed: int,
    hide_velocities: bool = False,
    horizon: int | None = None,
) -> np.ndarray:
    """The undiscounted returns [episodes] of the policy's mode action on a control task.

    Args:
        seed: Decides the first states. More episodes add to the same list.
        horizon: The time limit, if it is not Gymnasium's.
    """
    if task not in CONTROL:
        raise checks.UsageError(f"Gymnasium has only {', '.join(CONTROL)}, and not {task!r}.")
    checks.count(1, MAX_EPISODES, episodes=episodes)
    checks.count(0, seed=seed)
    gymnasium = require("gymnasium", "control")
    limit = {} if horizon is None else {"horizon": horizon}
    ours: Any = make_env(task, backend="native", hide_velocities=hide_velocities, **limit)
    envs = [
        gymnasium.make(ours.gymnasium_id, max_episode_steps=horizon)
        for _ in range(min(episodes, _SIDE_BY_SIDE))
    ]
    seeds = np.random.SeedSequence(seed).generate_state(episodes)
    try:
        groups = np.split(seeds, range(len(envs), episodes, len(envs)))
        return np.concatenate(
            [_play(envs, group, policy, ours.spec, ours.visible) for group in groups]
        )
    finally:
        for env in envs:
            env.close()


def _play(
    envs: list, seeds: np.ndarray, policy: Policy, spec: Spec, visible: np.ndarray
) -> np.ndarray:
    """One episode for each seed. The batch keeps its size throughout, so it compiles once."""
    size = len(envs)
    observations = np.zeros((size, *spec.observation.zeros().shape), np.float32)
    actions = np.zeros((size, *spec.action.zeros().shape), np.float32)
    rewards, returns = np.zeros(size, np.float32), np.zeros(size)
    running = list(range(len(seeds)))
    for index in running:
        observations[index] = envs[index].reset(seed=int(seeds[index]))[0][visible]
    keys = jax.vmap(jax.random.key)(np.resize(seeds, size))
    memories = jax.vmap(policy.initial_memory, axis_size=size)()
    first = np.ones(size, bool)
    while running:
        percepts = Percept(*map(jnp.array, (observations, actions, rewards, first)))
        keys, memories, chosen = _act(policy, spec, keys, memories, percepts)
        actions, first = np.asarray(chosen), np.zeros(size, bool)
        for index in list(running):
            observation, reward, terminated, truncated, _ = envs[index].step(actions[index])
            observations[index], rewards[index] = observation[visible], reward
            returns[index] += reward
            if terminated or truncated:
                running.remove(index)
    return returns[: len(seeds)]


@functools.partial(jax.jit, static_argnums=1)
def _act(
    policy: Policy, spec: Spec, keys: Key, memories: Memory, percepts: Percept
) -> tuple[Key, Memory, Array]:
    def act(key: Key, memory: Memory, percept: Percept) -> tuple[Key, Memory, Array]:
        key, observe_key, decide_key = jax.random.split(key, 3)
        memory = policy.observe(observe_key, memory, percept)
        return key, memory, spec.action.clip(policy.decide(decide_key, memory).mode())

    return jax.vmap(act)(keys, memories, percepts)
