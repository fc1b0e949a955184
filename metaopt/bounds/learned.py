"""From a trained agent to a certificate: quantise its memory into a finite abstraction."""

import dataclasses
import functools
from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.cluster import vq

from metaopt import rollout
from metaopt._utils import checks
from metaopt._utils.fingerprints import notice_changes
from metaopt.agents.wrapper import AgentWrapper
from metaopt.analysis.episodes import play
from metaopt.analysis.gap import gaps_of
from metaopt.analysis.statistics import Mean, mean_of
from metaopt.bayes.finite import optimal_player
from metaopt.bounds.abstractions import Abstraction
from metaopt.bounds.certificate import Certificate, certify
from metaopt.bounds.dynamic_program import value_losses
from metaopt.envs import tables
from metaopt.envs.finite.tabular import Position, Tabular, default_horizon
from metaopt.envs.finite_mdp import FiniteMDP
from metaopt.types import Array, Distribution, Key, Memory, Params, Percept, Policy, TimeStep

MEMORIES = 16
EPISODES = 1024
# Short episodes, so that the memories near a start are well represented among the clusters.
_EXPLORATION_EPISODES, _EXPLORATION_STEPS = 512, 16
_LLOYD_STEPS = 20
_MAX_SIMULATED_STEPS = 5_000


class Quantised(NamedTuple):
    """A finite abstraction, and the agent's action probabilities [memories, actions] in it."""

    abstraction: Abstraction
    policy: np.ndarray


class PolicyCertificate(NamedTuple):
    """Three policies that come from one agent. Only the first is covered by the bounds.

    Attributes:
        certificate: For the greedy policy of the quantised memory's dynamic program. Exact.
        quantised_actor_gap: Δ of the agent's own decisions at the centroids. Exact.
        actor_gap: What the agent itself loses from its worst start state, by simulation. Its Δ,
            a supremum over all histories, is at least the quantity estimated.
        actor_later_loss: The most that the agent can lose after the simulated steps, which
            `actor_gap` leaves out. It is negligible up to a discount of 0.997.
    """

    memories: int
    certificate: Certificate
    quantised_actor_gap: float
    actor_gap: Mean
    actor_later_loss: float


def certify_policy(
    mdp: FiniteMDP, policy: Policy, key: Key, *, memories: int = MEMORIES, episodes: int = EPISODES
) -> PolicyCertificate:
    """Quantise an agent's memory, fit (r̂, P̂) to the result, and certify that.

    The memories that it visits under random actions are clustered by k-means, so ε and δ measure
    what the quantised memory retains, and not the errors of the network's own predictors. The
    bounds cover `true_gap` alone, which is that of the dynamic program's policy.
    `quantised_actor_gap` is exact for the trained actor on the quantised memory. `actor_gap`
    simulates the actor with its own memory from its worst start, and `actor_gap_upper` adds what it
    could lose after that simulation.
    """
    quantise_key, simulate_key = jax.random.split(key)
    abstraction, decisions = quantise(mdp, policy, quantise_key, memories)
    return PolicyCertificate(
        memories=abstraction.memories,
        certificate=certify(mdp, abstraction),
        quantised_actor_gap=float(np.nanmax(value_losses(mdp, abstraction, decisions))),
        actor_gap=simulate_gap(mdp, policy, simulate_key, episodes),
        actor_later_loss=float(mdp.discount ** _simulated_steps(mdp) * mdp.worst_losses.max()),
    )


def quantise(mdp: FiniteMDP, policy: Policy, key: Key, memories: int = MEMORIES) -> Quantised:
    """Cluster an agent's memories into at most `memories` centroids.

    f̂(z, s′, a) is the centroid nearest to the agent's next memory from centroid z. The memories
    are gathered under random actions, as ε and δ range over all action sequences. An agent that
    reads rewards is shown the mean reward of action a in cluster z.
    """
    checks.count(1, tables.LIMITS["memories"], memories=memories)
    axes = ("memories", memories), ("states", mdp.states), ("actions", mdp.actions)
    tables.check_size("The quantised memory", *axes)
    notice_changes(policy.agent)
    explore_key, cluster_key, step_key = jax.random.split(key, 3)
    points, states = jax.device_get(_explore(mdp, policy, explore_key))
    if not np.isfinite(points).all():
        raise checks.UsageError("The agent's memory is not finite, so it cannot be quantised.")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(cluster_key)))
    centroids, labels = _cluster(points.astype(np.float64), memories, rng)
    rewards = [mdp.rewards[states[labels == z]].mean(0) for z in range(len(centroids))]
    first, update, decisions = jax.device_get(
        _tabulate(mdp, policy, step_key, centroids, np.array(rewards))
    )
    return Quantised(Abstraction(first_memory=first, update=update), decisions)


def simulate_gap(mdp: FiniteMDP, policy: Policy, key: Key, episodes: int = EPISODES) -> Mean:
    """Estimate V* - V^π from the agent's worst start state, as it samples with its own memory.

    One batch of episodes picks that state and a fresh one measures it, since the maximum of
    noisy means would be biased upwards.
    """
    checks.count(2, 1_000_000, episodes=episodes)
    notice_changes(policy.agent)
    pick_key, measure_key = jax.random.split(key)
    candidates = np.flatnonzero(mdp.start).astype(np.int32)
    starts = np.resize(candidates, max(episodes, len(candidates)))
    losses = np.asarray(_discounted_regrets(mdp, policy, pick_key, starts))
    worst = max(candidates, key=lambda state: losses[starts == state].mean())
    starts = np.full(episodes, worst)
    return mean_of(_discounted_regrets(mdp, policy, measure_key, starts))


@dataclasses.dataclass(frozen=True)
class _ActingAtRandom(AgentWrapper):
    actions: int

    def decide(self, params: Params, key: Key, memory: Memory) -> Distribution:
        return distrax.Categorical(jnp.zeros(self.actions))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StartingIn(Tabular):
    state: Array

    def reset(self, key: Key) -> tuple[Position, TimeStep]:
        return Position(self.state, jnp.zeros((), jnp.int32)), TimeStep.make(self.state)


def _simulated_steps(mdp: FiniteMDP) -> int:
    return default_horizon(mdp.discount, longest=_MAX_SIMULATED_STEPS)


def _flat(memory: Memory) -> Array:
    return ravel_pytree(memory)[0].astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _explore(mdp: FiniteMDP, policy: Policy, key: Key) -> tuple[Array, Array]:
    """Memories [samples, width] under random actions, and the states [samples] they were in."""
    env = Tabular(mdp, _EXPLORATION_STEPS)
    explorer = Policy(_ActingAtRandom(policy.agent, mdp.actions), policy.params)

    def episode(key: Key) -> tuple[Array, Array]:
        steps, _ = rollout.run_episode(env, explorer, key)
        return jax.vmap(_flat)(steps.memory), steps.percept.observation

    points, states = jax.vmap(episode)(jax.random.split(key, _EXPLORATION_EPISODES))
    return points.reshape(states.size, points.shape[-1]), states.ravel()


def _cluster(
    points: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """k-means: the centroids, none of them empty, and each point's label."""
    if points.shape[1] == 0:
        raise checks.UsageError("The agent has no memory to quantise.")
    # Farthest-first seeds cover rare memories too, which suits errors that are worst cases.
    seeds, nearest = [points[rng.integers(len(points))]], np.full(len(points), np.inf)
    while len(seeds) < size:
        nearest = np.minimum(nearest, ((points - seeds[-1]) ** 2).sum(-1))
        if nearest.max() == 0:
            break
        seeds.append(points[nearest.argmax()])
    centroids = np.array(seeds)
    for _ in range(_LLOYD_STEPS):
        used, labels = np.unique(vq.vq(points, centroids)[0], return_inverse=True)
        centroids = np.array([points[labels == z].mean(0) for z in range(len(used))])
    return centroids, labels


@functools.partial(jax.jit, static_argnums=0)
def _tabulate(
    mdp: FiniteMDP, policy: Policy, key: Key, centroids: Array, rewards: Array
) -> tuple[Array, Array, Array]:
    """σ₁ [S], f̂ [Z, S, A] and the decisions [Z, A]."""
    empty = policy.initial_memory()
    template, unravel = ravel_pytree(empty)
    states, actions = (jnp.arange(size, dtype=jnp.int32) for size in (mdp.states, mdp.actions))

    def nearest(memory: Memory, percept: Percept) -> Array:
        point = _flat(policy.observe(key, memory, percept)).astype(centroids.dtype)
        return ((centroids - point[None]) ** 2).sum(-1).argmin()

    def row(cluster: tuple[Array, Array]) -> tuple[Array, Array]:
        centroid, reward = cluster
        memory = unravel(centroid.astype(template.dtype))

        def successor(state: Array, action: Array) -> Array:
            return nearest(memory, Percept(state, action, reward[action], jnp.zeros((), bool)))

        update = jax.vmap(jax.vmap(successor, (None, 0)), (0, None))(states, actions)
        return update, policy.decide(key, memory).probs

    first = jax.vmap(lambda state: nearest(empty, Percept.opening(Tabular(mdp).spec, state)))
    update, decisions = jax.lax.map(row, (centroids, rewards))
    return first(states), update, decisions


@functools.partial(jax.jit, static_argnums=0)
def _discounted_regrets(mdp: FiniteMDP, policy: Policy, key: Key, starts: Array) -> Array:
    """Σ_t γ^t (V* - Σ_a π(a) Q*(a)) along one episode from each start, [starts]."""
    optimal = optimal_player(mdp)

    def episode(key: Key, start: Array) -> Array:
        env = _StartingIn(mdp, _simulated_steps(mdp), state=start)
        return gaps_of(env, optimal, play(env, policy, key)).sum()

    keys = jax.random.split(key, len(starts))
    return jax.lax.map(lambda pair: episode(*pair), (keys, starts), batch_size=EPISODES)
