"""metaopt, as the runner drives it."""

from typing import Any

import jax
import numpy as np

import metaopt
from benchmarks.sides import Side, network_flops
from metaopt._utils import hardware
from metaopt.bayes import gittins
from metaopt.config.catalogue import load_experiment
from metaopt.training.seeds import SeedGroup


def training(
    experiment: str, seeds: int, updates: int, settings: dict[str, Any], warm_up: int = 1
) -> Side:
    """Each call is one chunk of `updates`, but for the first, which compiles."""
    hardware.use_all_cores()
    config = load_experiment(experiment, settings | {"seeds": seeds})
    group = SeedGroup(config, config.make_env())
    state, done, alive = group.init(), 0, np.ones(seeds, bool)
    parameters = sum(x[0].size for x in jax.tree.leaves(group.params(state)))

    def run() -> int:
        nonlocal state, done
        count = updates if done else warm_up
        state, _ = group.advance(state, done, count, alive)
        done += count
        return seeds * count * group.learner.steps_per_update

    epochs = getattr(config.learner, "epochs", 1)
    return Side(run, network_flops(parameters, acts=config.kind != "supervised", epochs=epochs))


def stepping(backend: str, batch: int, steps: int) -> Side:
    """Whole task steps, with observation and reward, under random actions."""
    env = metaopt.make_env("half_cheetah", backend=backend)
    keys = jax.random.split(jax.random.key(0), batch)
    actions = jax.random.uniform(jax.random.key(1), (steps, batch, 6), minval=-1.0)
    states = jax.jit(jax.vmap(env.reset))(keys)[0]

    @jax.jit
    def play(states: Any, actions: jax.Array) -> Any:
        return jax.lax.scan(lambda s, a: jax.vmap(env.step)(keys, s, a), states, actions)

    def run() -> int:
        nonlocal states
        states, _ = jax.block_until_ready(play(states, actions))
        return batch * steps

    return Side(run)


def gittins_indices(largest_count: int, discount: float) -> np.ndarray:
    """For whole α, β ≥ 1 with α + β ≤ `largest_count`, ordered by α and then β."""
    counts = np.arange(1, largest_count)
    alpha, beta = np.nonzero(counts[:, None] + counts <= largest_count)
    return np.asarray(gittins.bernoulli_index(alpha + 1.0, beta + 1.0, discount))


def gittins_table(largest_count: int, discount: float) -> Side:
    def run() -> int:
        gittins_indices(largest_count, discount)
        return 1

    return Side(run)
