"""Play episodes of any task, in batches. One key gives every agent the same draws."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import rollout
from metaopt._utils import checks, lazy, programs
from metaopt.analysis.progress import with_progress
from metaopt.capabilities import Capabilities
from metaopt.rollout import prediction_percepts
from metaopt.types import Array, Distribution, Environment, Key, Memory, Params, Percept, Policy

EPISODES = 500
MAX_EPISODES = 10_000_000
_BATCH_EPISODES, _BATCH_STEPS = 250, 32_000
# A step of fewer episodes is no quicker, so long ones still go in such batches, as memory allows.
_NARROWEST, _MOST_STEPS = 32, 500_000
_LARGE_CACHE = 2048


class Episode(NamedTuple):
    """Arrays lead with [time], which runs to the horizon even if the episode ends sooner.

    Attributes:
        percepts: What an agent knows before each step.
        decisions: Those of the agent that played.
        outcomes: Each step's target in prediction, and otherwise its reward.
        payoffs: Each step's log loss or discounted reward, and 0 after the end. A bandit's counts
            the arms' true means, which has the same expectation and less noise.
        mask: Which steps belong to the episode.
        actions: None in prediction.
        means: [time, arm], a bandit's true expected rewards. None on other tasks.
        ending: The percept that follows the last step. None in prediction and on bandits.
        cut_off: The discount at which a truncation cut the episode off, or 0 if it terminated.
            One that diverged counts as cut off at the horizon.
        lost: Which steps a divergence took, from its own on. None where there can be none.
    """

    percepts: Percept
    decisions: Distribution
    outcomes: Array
    payoffs: Array
    mask: Array
    actions: Array | None = None
    means: Array | None = None
    ending: Percept | None = None
    cut_off: Array | None = None
    lost: Array | None = None


@dataclasses.dataclass(frozen=True)
class Scripted:
    """Takes the actions [time] in its parameters, whatever it sees."""

    def initial_memory(self) -> Array:
        return jnp.array(-1, jnp.int32)

    def observe(self, params: Params, key: Key, memory: Array, percept: Percept) -> Array:
        return memory + 1

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        return lazy.distrax.Deterministic(params[memory])


def play(env: Environment, policy: Policy, key: Key) -> Episode:
    """One episode, with actions sampled from the agent's decisions."""
    if env.spec.forecast:
        observations, mask, lost = observations_of(env, key)
        percepts = prediction_percepts(observations, env.spec)
        return predicted(env, observations, mask, lost, decisions_along(policy, key, percepts))
    steps, mask = rollout.run_episode(env, policy, key)
    if Capabilities(env).arm_means:
        return pulled(env, steps, mask)
    rewards = steps.timestep.reward
    invalid = jnp.isnan(steps.log_prob).reshape(len(mask), -1).any(-1)
    payoffs = jnp.where(invalid, jnp.nan, rewards)
    played = Episode(steps.percept, steps.decision, rewards, payoffs, mask, steps.action)
    return discounted(env, played, steps.next_percept, steps.timestep.terminated, steps.diverged)


def decisions_along(policy: Policy, key: Key, percepts: Percept) -> Distribution:
    """An agent's decisions [time] along the episode with this key."""
    from metaopt.agents.network import NetworkAgent  # It would slow an exact `solve` by a quarter.

    agent, params = policy.agent, policy.params
    if not isinstance(agent, NetworkAgent) or agent.cache_size < _LARGE_CACHE:
        return rollout.replay(policy, jax.random.fold_in(key, 2), percepts)[1]
    # A step of attention copies its whole cache, which the parallel form never builds.
    memory = jax.tree.map(lambda x: x[None], agent.initial_memory())
    alone = jax.tree.map(lambda x: x[:, None], percepts)
    features = agent.unroll(params, memory, alone, resets=False)[1][:, 0]
    return jax.vmap(lambda one: agent.decision(params, one))(features)


def read_along(policy: Policy, key: Key, percepts: Percept, read: Callable[[Memory], Any]) -> Any:
    """`read(memory)` [time] along the episode with this key. No memory is kept."""

    def step(memory: Memory, inputs: tuple[Key, Percept]) -> tuple[Memory, Any]:
        memory = policy.observe(inputs[0], memory, inputs[1])
        return memory, read(memory)

    return jax.lax.scan(step, policy.initial_memory(), (observe_keys(key, percepts), percepts))[1]


def observe_keys(key: Key, percepts: Percept) -> Key:
    """Those [time] with which `decisions_along` has an agent observe."""
    return jax.random.split(jax.random.fold_in(key, 2), (len(percepts.first), 2))[:, 0]


def observations_of(env: Environment, key: Key) -> tuple[Array, Array, Array | None]:
    """`rollout.sample_observations` [time], and the episode's `mask` and `lost`."""
    if at_once := Capabilities(env).sample_observations:
        return at_once(key), jnp.ones(env.spec.horizon, bool), None
    null = env.spec.action.zeros()  # As in training.
    actions = jnp.zeros((env.spec.horizon, *null.shape), null.dtype)
    steps, mask = rollout.run_episode(env, Policy(Scripted(), actions), key)
    lost = lost_steps(steps.diverged, mask)
    observations = env.spec.with_inputs(steps.timestep.observation, steps.percept.observation)
    return observations, mask & ~lost, lost


def lost_steps(diverged: Array, mask: Array) -> Array:
    return jnp.cumsum(diverged & mask) > 0


def predicted(
    env: Environment, observations: Array, mask: Array, lost: Array | None, decisions: Distribution
) -> Episode:
    targets, percepts = (
        env.spec.target_of(observations),
        prediction_percepts(observations, env.spec),
    )
    losses = jnp.where(mask, env.spec.family.log_loss(decisions, targets), 0.0)
    return Episode(percepts, decisions, targets, losses, mask, lost=lost)


def pulled(env: Any, steps: rollout.Transition, mask: Array) -> Episode:
    """A bandit's episode."""
    means = jax.vmap(env.arm_means)(steps.actor.env_state)
    payoffs, rewards = discounted_mean(env, steps.decision, means), steps.timestep.reward
    return Episode(steps.percept, steps.decision, rewards, payoffs, mask, steps.action, means)


def discounts(discount: float, steps: int) -> np.ndarray:
    """γ^t [steps]. Powers of a float32 γ of 0.9999 would be off in the fourth digit."""
    return (float(discount) ** np.arange(steps, dtype=np.float64)).astype(np.float32)


def discounted(
    env: Environment, played: Episode, after: Percept, terminated: Array, diverged: Array
) -> Episode:
    """Discount an episode's payoffs, and note its end, given what followed each step [time]."""
    weights = jnp.asarray(discounts(env.spec.discount, env.spec.horizon + 1))
    length, lost = played.mask.sum(), lost_steps(diverged, played.mask)
    return played._replace(
        payoffs=jnp.where(played.mask, played.payoffs * weights[:-1], 0.0),
        ending=jax.tree.map(lambda x: x[length - 1], after),
        cut_off=jnp.where(terminated[length - 1], 0.0, weights[jnp.where(lost[-1], -1, length)]),
        lost=lost,
    )


def discounted_mean(env: Environment, decisions: Distribution, by_action: Array) -> Array:
    """γ^t Σ_a π_t(a) by_action[t, a], of shape [time]. An action never taken may be infinite."""
    means = (decisions.probs * jnp.where(decisions.probs == 0, 0.0, by_action)).sum(-1)
    return means * discounts(env.spec.discount, len(means))


@functools.partial(programs.Jitted, static=1)
def play_batch(env: Environment, policy: Policy, keys: Key) -> Episode:
    return jax.vmap(lambda key: play(env, policy, key))(keys)


@functools.partial(programs.Jitted, static=1)
def sealed_batch(env: Environment, policy: Policy, keys: Key) -> programs.Sealed:
    """`play_batch` for another program. Importing distrax takes longer than most scores."""
    return programs.Sealed.of(play_batch(env, policy, keys))


class Batch(NamedTuple):
    """The episodes from number `first` on. Only `used` of the keys count."""

    keys: Key
    first: int
    used: int

    def kept(self, tree: Any) -> Any:
        """The results [key, ...] that count, as NumPy arrays."""
        return jax.tree.map(lambda x: np.asarray(x)[: self.used], tree)


def batches(key: Key, episodes: int, horizon: int) -> Iterator[Batch]:
    """All of one size, so that one compiled program serves them."""
    checks.count(1, MAX_EPISODES, episodes=episodes)
    narrowest = np.clip(_MOST_STEPS // horizon, 1, _NARROWEST)
    largest = int(np.clip(_BATCH_STEPS // horizon, narrowest, _BATCH_EPISODES))
    size = math.ceil(episodes / math.ceil(episodes / largest))
    firsts = range(0, episodes, size)
    for first in with_progress(firsts, "Batches of episodes", len(firsts)):
        yield Batch(episode_keys(key, size, first), first, min(size, episodes - first))


def episode_keys(key: Key, count: int, first: int = 0) -> Key:
    return _numbered_keys(count, key, first)


@functools.partial(programs.Jitted, static=1)
def _numbered_keys(count: int, key: Key, first: int) -> Key:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(count))


def each_episode(measure: Callable[[Key], Any], key: Key, episodes: int, horizon: int) -> Any:
    """What `measure` gives for batches of episode keys, joined into arrays [episode, ...]."""
    parts = [batch.kept(measure(batch.keys)) for batch in batches(key, episodes, horizon)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def mean_over_episodes(
    measure: Callable[[Key], Any], key: Key, episodes: int, horizon: int
) -> np.ndarray:
    """The float64 mean of the one array that `measure` gives, without keeping each episode's."""
    totals = [
        batch.kept(measure(batch.keys)).sum(0, dtype=np.float64)
        for batch in batches(key, episodes, horizon)
    ]
    return np.sum(totals, axis=0) / episodes
