"""A linear probe: can the optimal belief be read from a memory by an affine map?

Its episodes and hidden states are plain arrays, so that it suits a model from any framework.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import notice_changes
from metaopt._utils.keys import Purpose, key_for
from metaopt.analysis import episodes as shared
from metaopt.analysis.behaviour import comparable
from metaopt.analysis.projection import (
    MAX_STATE_NUMBERS,
    MAX_STATE_SIZE,
    MIN_EPISODES,
    as_vector,
    read_states,
)
from metaopt.bayes.agent import BayesAgent
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.solving import TooLargeError
from metaopt.envs.registry import make_env
from metaopt.types import (
    Agent,
    Array,
    Distribution,
    Environment,
    Key,
    Memory,
    Params,
    Percept,
    Policy,
)

if TYPE_CHECKING:
    import pandas as pd

EXPLORATION = 0.2
_EPISODES, _STEPS, _NUMBERS = 1000, 100_000, 2**25
_RIDGES = 10.0 ** np.arange(-9, 3)  # For states of unit variance.
_ROUNDING = 1e-6  # An entry that varies less, for its size, holds only float32 rounding.
_KEPT_POINTS = 20_000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class BeliefEpisodes:
    """Inputs for a model, and the optimal agent's beliefs. Arrays lead with [episode, time].

    The belief at time t follows the inputs up to and including t.

    Attributes:
        observations: In prediction, the episode's outcomes. Otherwise what the agent sees.
        actions, rewards: Those that led to each observation. On a bandit they are the episode's
            pulls. Where an observation comes before any action, that action is −1 and its reward 0.
        beliefs: [episode, time, size].
        mask: Which steps belong to the episode.
        on_simplex: Whether each belief is a vector of probabilities.
        skips_opening: Whether an agent's first percept, which shows nothing, is left out.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    beliefs: np.ndarray
    mask: np.ndarray
    on_simplex: bool
    skips_opening: bool = False

    def states_of(self, policy: Policy) -> np.ndarray:
        """A policy's memory [episode, time, size] after each step's inputs."""
        notice_changes(policy.agent)
        inputs = [self.observations, self.actions, self.rewards]
        if self.skips_opening:
            inputs = [np.concatenate([np.zeros_like(x[:, :1]), x], axis=1) for x in inputs]
        first = np.broadcast_to(np.arange(inputs[2].shape[1]) == 0, inputs[2].shape)
        inputs[1] = inputs[1].copy()
        inputs[1][:, 0] = 0
        percepts = Percept(*inputs, first)  # type: ignore[arg-type, call-arg]
        return np.asarray(_memories(policy, percepts))[:, int(self.skips_opening) :]

    def __repr__(self) -> str:
        episodes, steps, size = self.beliefs.shape
        return f"BeliefEpisodes({episodes:,} episodes of {steps:,} steps, beliefs of size {size:,})"


def belief_episodes(
    env: Environment | str,
    episodes: int | None = None,
    *,
    seed: int = 0,
    optimal: Policy | None = None,
    driver: Policy | None = None,
) -> BeliefEpisodes:
    """Sample episodes to feed a model, with the optimal agent's belief at every step.

    Args:
        env: A task, or its name.
        episodes: By default 1,000, or fewer if they are long.
        seed: Chooses the episodes.
        optimal: Your own optimal agent, in place of the task's.
        driver: Takes the actions on a decision task. By default it is the optimal agent, with a
            random action one time in five, so that every model is shown the same histories.

    Returns:
        NumPy arrays [episode, time, ...].

    Example:
        >>> belief_episodes("bernoulli_uniform", 100).beliefs.shape
        (100, 20, 2)
    """
    task = make_env(env)
    blank_start = bool(task.spec.forecast) or not task.spec.shows_observations
    return _sampled(task, episodes, seed, optimal, driver, skips_opening=blank_start)


def at_decisions(env: Environment, episodes: int, seed: int) -> BeliefEpisodes:
    """The beliefs at which an agent decides, the first one too. These inputs suit only a Policy."""
    return _sampled(env, episodes, seed, None, None, skips_opening=False)


def _sampled(
    task: Environment,
    episodes: int | None,
    seed: int,
    optimal: Policy | None,
    driver: Policy | None,
    *,
    skips_opening: bool,
) -> BeliefEpisodes:
    if optimal is None and (optimal := optimum_of(task).policy) is None:
        raise UsageError("This task has no known optimal agent, and so no belief. Pass `optimal`.")
    optimal, chosen = comparable(task, optimal, driver or optimal)
    if driver is None and not task.spec.forecast:
        chosen = Policy(_Exploring(optimal.agent), optimal.params)
    size = jax.eval_shape(lambda: _belief(optimal, optimal.initial_memory())).size
    episodes = default_episodes(task.spec.horizon, size) if episodes is None else episodes
    checks.count(episodes=episodes)
    checks.count(0, 2**32 - 1, seed=seed)
    check_numbers(episodes, task.spec.horizon, size)
    play = functools.partial(_beliefs, task, skips_opening, optimal, chosen)
    key = jax.random.fold_in(key_for(seed, Purpose.ANALYSE), 2**31)
    percepts, beliefs, mask = shared.each_episode(play, key, episodes, task.spec.horizon)
    if not (skips_opening or task.spec.forecast):
        percepts.action[:, 0] = -1
    return BeliefEpisodes(
        observations=percepts.observation,
        actions=percepts.action,
        rewards=percepts.reward,
        beliefs=beliefs,
        mask=mask,
        on_simplex=BayesAgent.of(optimal.agent).belief_on_simplex,
        skips_opening=skips_opening,
    )


def default_episodes(horizon: int, size: int) -> int:
    """For states of `size` numbers."""
    steps = min(_STEPS, _NUMBERS // max(size, 1))
    return int(np.clip(steps // horizon, 2 * MIN_EPISODES, _EPISODES))


def check_numbers(episodes: int, horizon: int, size: int) -> None:
    if episodes * horizon * size > MAX_STATE_NUMBERS:
        raise TooLargeError(
            f"States of {size:,} numbers on {episodes:,} episodes of {horizon:,} steps are over "
            "the limit of 2²⁷ numbers in all."
        )


@dataclasses.dataclass(frozen=True)
class _Exploring:
    agent: Agent

    def initial_memory(self) -> Memory:
        return self.agent.initial_memory()

    def observe(self, params: Params, key: Key, memory: Memory, percept: Percept) -> Memory:
        return self.agent.observe(params, key, memory, percept)

    def decide(self, params: Params, key: Key, memory: Memory) -> Distribution:
        probs = self.agent.decide(params, key, memory).probs
        mixed = (1 - EXPLORATION) * probs + EXPLORATION / len(probs)
        return distrax.Categorical(probs=mixed, dtype=jnp.int32)


def _belief(optimal: Policy, memory: Memory) -> Array:
    return as_vector(BayesAgent.of(optimal.agent).belief(optimal.params, memory))


def _after_each_step(env: Environment, played: shared.Episode) -> Percept:
    """The percepts [time] that follow the steps, on a task that shows only their outcomes."""
    after = played.percepts._replace(first=jnp.zeros_like(played.mask))
    if played.actions is None:
        return after._replace(observation=played.outcomes)
    rewards = jnp.zeros_like(played.outcomes) if env.spec.hides_reward else played.outcomes
    return after._replace(action=played.actions, reward=rewards)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _beliefs(
    env: Environment, skips_opening: bool, optimal: Policy, driver: Policy, keys: Key
) -> tuple:
    def episode(key: Key) -> tuple[Percept, Array, Array]:
        played = shared.play(env, driver, key)
        percepts = played.percepts
        if skips_opening:
            after = _after_each_step(env, played)
            percepts = jax.tree.map(lambda x, y: jnp.concatenate([x[:1], y]), percepts, after)
        memories = shared.replay(optimal, key, percepts)[0]
        percepts, memories = jax.tree.map(lambda x: x[int(skips_opening) :], (percepts, memories))
        beliefs = jax.vmap(lambda m: _belief(optimal, m), axis_size=env.spec.horizon)(memories)
        return percepts, jnp.where(played.mask[:, None], beliefs, 0.0), played.mask

    return jax.vmap(episode)(keys)


@jax.jit
def _memories(policy: Policy, percepts: Percept) -> Array:
    def episode(percepts: Percept) -> Array:
        memories = shared.replay(policy, jax.random.key(0), percepts)[0]
        return jax.vmap(as_vector, axis_size=len(percepts.first))(memories)

    return jax.vmap(episode)(percepts)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Probe:
    """All on held-out episodes.

    Attributes:
        error: The mean squared error as a share of the belief's variance, which is 1 − R². It is
            0 for a perfect decoding, and 1 for always guessing the mean. NaN if the belief never
            varies.
        mse: The mean squared error of one entry of the belief.
        shuffled_error: The `error` of a control, fitted after shuffling which state goes with
            which belief. It should be near 1.
        true, decoded: [point, size], up to 20,000 beliefs and their decodings, to draw.
    """

    error: float
    mse: float
    shuffled_error: float
    true: np.ndarray
    decoded: np.ndarray

    @property
    def r2(self) -> float:
        return 1 - self.error

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        row = self.error, self.r2, self.mse, self.shuffled_error
        return pd.DataFrame([row], columns=["error", "r2", "mse", "shuffled_error"])

    def __repr__(self) -> str:
        return (
            f"Probe(error={self.error:.3g}, r2={self.r2:.5f}, mse={self.mse:.3g}, "
            f"shuffled_error={self.shuffled_error:.3g})"
        )


def linear_probe(states: Any, beliefs: Any, mask: Any = None) -> Probe:
    """Fit a ridge regression from hidden states to beliefs, and measure it on other episodes.

    The first half of the episodes fits it, the next tenth chooses the ridge penalty, and the rest
    are held out. An untrained network often decodes well too, so probe one for comparison.

    Args:
        states: [episode, time, ...], an array or a tensor.
        beliefs: [episode, time, ...], as `belief_episodes` gives them.
        mask: [episode, time], the steps that belong to the episodes. By default all do.

    Returns:
        The held-out errors, beside those of a shuffled control.

    Example:
        >>> shown = belief_episodes("bernoulli_uniform")
        >>> linear_probe(shown.states_of(metaopt.load("runs/coin")), shown.beliefs, shown.mask)
    """
    (states, beliefs), mask = read_states(mask, states=states, beliefs=beliefs)
    if states.shape[-1] > MAX_STATE_SIZE:
        raise TooLargeError(
            f"A state of {states.shape[-1]:,} numbers is over the limit of {MAX_STATE_SIZE:,}."
        )
    x, y = states[mask].astype(np.float64), beliefs[mask].astype(np.float64)
    ends = mask.sum(1).cumsum()[[len(mask) // 2 - 1, len(mask) * 6 // 10 - 1]]
    fit, tune, test = slice(ends[0]), slice(*ends), slice(ends[1], None)

    centre, scale = x[fit].mean(0), x[fit].std(0)
    x = (x - centre) / np.where(scale > _ROUNDING * np.abs(centre) + 1e-30, scale, np.inf)
    variances, axes = np.linalg.eigh(x[fit].T @ x[fit] / ends[0])

    def decode(targets: np.ndarray) -> np.ndarray:
        mean = targets[fit].mean(0)
        rotated = axes.T @ (x[fit].T @ (targets[fit] - mean)) / ends[0]
        maps = (axes @ (rotated / (variances + ridge)[:, None]) for ridge in _RIDGES)
        best = min(maps, key=lambda w: np.square(mean + x[tune] @ w - targets[tune]).sum())
        return mean + x[test] @ best

    decoded = decode(y)
    control = decode(np.random.default_rng(0).permutation(y[: ends[1]]))
    mse, variance = np.square(decoded - y[test]).mean(), y[test].var(0).mean()
    if variance <= _ROUNDING**2 * np.square(y[test]).mean():
        variance = np.nan
    return Probe(
        error=float(mse / variance),
        mse=float(mse),
        shuffled_error=float(np.square(control - y[test]).mean() / variance),
        true=y[test][:_KEPT_POINTS].astype(np.float32),
        decoded=decoded[:_KEPT_POINTS].astype(np.float32),
    )
