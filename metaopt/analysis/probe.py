"""A linear probe: can what the optimal agent knows be read from a memory by an affine map?

Its episodes and hidden states are plain arrays, so that it suits a model from any framework.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import notice_changes
from metaopt._utils.keys import Purpose, key_for
from metaopt.agents.network import NetworkAgent
from metaopt.agents.wrapper import AgentWrapper
from metaopt.analysis import episodes as shared
from metaopt.analysis.behaviour import as_policies
from metaopt.analysis.probe_targets import Target, read_target, targets_for
from metaopt.analysis.projection import (
    MAX_STATE_NUMBERS,
    MAX_STATE_SIZE,
    MIN_EPISODES,
    as_vector,
    memory_size,
    read_states,
)
from metaopt.analysis.reduction import SKETCH_SIZE, sketch
from metaopt.analysis.ridge import Probe, Ridge
from metaopt.bayes.agent import BayesAgent
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.solving import TooLargeError
from metaopt.envs.registry import make_env
from metaopt.envs.sampling import random_action
from metaopt.networks.transformer import oldest_first
from metaopt.spaces import Space
from metaopt.types import (
    Array,
    Box,
    Discrete,
    Distribution,
    Environment,
    Key,
    Memory,
    Params,
    Percept,
    Policy,
)

EXPLORATION = 0.2
WHOLE = "memory"  # Its name among the parts that are probed.
_EPISODES, _STEPS, _NUMBERS = 1000, 100_000, 2**25


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class BeliefEpisodes:
    """Inputs for a model, and the optimal agent's beliefs. Arrays lead with [episode, time].

    The belief at time t follows the inputs up to and including t.

    Attributes:
        observations: In prediction without inputs, the episode's outcomes. Otherwise what the
            agent sees.
        actions, rewards: Those that led to each observation. On a bandit they are the episode's
            pulls. Where an observation comes before any action, that action is −1 and its reward 0.
        beliefs: [episode, time, size], or the other `target` that was asked for.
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
        return self._read(_vector, policy)

    def parts_of(self, policy: Policy) -> dict[str, np.ndarray]:
        """What a report probes, each [episode, time, size], and sketched if it is large.

        That is the `memory`, and in a stack `layer_1.state`, `layer_1.output` and so on.
        """
        return dict(self._read(_parts_for(policy, self.mask.shape[1]), policy))

    def _read(self, read: Callable[[Policy, Memory], Any], policy: Policy) -> Any:
        notice_changes(policy.agent)
        inputs = [self.observations, self.actions, self.rewards]
        if self.skips_opening:
            inputs = [np.concatenate([np.zeros_like(x[:, :1]), x], axis=1) for x in inputs]
        first = np.broadcast_to(np.arange(inputs[2].shape[1]) == 0, inputs[2].shape)
        inputs[1] = inputs[1].copy()
        inputs[1][:, 0] = 0
        percepts = Percept(*inputs, first)  # type: ignore[arg-type, call-arg]
        found = _along_episodes(read, policy, percepts)
        return jax.tree.map(lambda x: np.asarray(x)[:, int(self.skips_opening) :], found)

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
    target: Target = "belief",
) -> BeliefEpisodes:
    """Sample episodes to feed a model, with the optimal agent's belief at every step.

    Args:
        env: A task, or its name.
        episodes: By default 1,000, or fewer if they are long.
        seed: Chooses the episodes.
        optimal: Your own optimal agent, in place of the task's.
        driver: Takes the actions on a decision task. By default it is the optimal agent, with a
            random action one time in five, or continuous actions scaled by 20% noise, so that
            every model is shown the same histories.
        target: What `beliefs` holds. In place of the `belief`, a prediction task offers its
            `predictive_state`, the optimal probabilities of the next few observations, and a
            decision task its `advantages`, the optimal action values less their mean.

    Returns:
        NumPy arrays [episode, time, ...].

    Example:
        >>> belief_episodes("bernoulli_uniform", 100).beliefs.shape
        (100, 20, 2)
    """
    task = make_env(env)
    spec = task.spec
    blank_start = not spec.inputs if spec.forecast else not spec.shows_observations
    if optimal is None and (optimal := optimum_of(task).policy) is None:
        raise UsageError("This task has no known optimal agent, and so no belief. Pass `optimal`.")
    (optimal,) = as_policies(task, optimal)
    checks.choice("target", target, targets_for(task.spec, optimal))
    return _sampled(task, episodes, seed, optimal, driver, (target,), blank_start)[target]


def at_decisions(
    env: Environment, optimal: Policy, policy: Policy, seed: int
) -> dict[Target, BeliefEpisodes]:
    """Each target wherever an agent decides, at first too. These inputs suit only a Policy.

    There are as many episodes as suit the sizes of `policy`.
    """
    read = _parts_for(policy, env.spec.horizon)
    parts = jax.eval_shape(lambda: read(policy, policy.initial_memory()))
    sizes = [part.size for part in parts.values()]
    # These bound one regression, what all of them store, and the time that the agents take.
    size = max(*sizes, sum(sizes) // 4, memory_size(policy) // 32, memory_size(optimal))
    episodes = _default_episodes(env.spec.horizon, size)
    return _sampled(env, episodes, seed, optimal, None, targets_for(env.spec, optimal), False)


def _sampled(
    task: Environment,
    episodes: int | None,
    seed: int,
    optimal: Policy,
    driver: Policy | None,
    targets: tuple[Target, ...],
    skips_opening: bool,
) -> dict[Target, BeliefEpisodes]:
    optimal, chosen = as_policies(task, optimal, driver or optimal)
    if driver is None and not task.spec.forecast:
        chosen = Policy(_Exploring(optimal.agent, task.spec.action), optimal.params)
    shapes = jax.eval_shape(lambda: _targets(task, targets, optimal, optimal.initial_memory()))
    size, horizon = max(shape.size for shape in shapes), task.spec.horizon
    episodes = _default_episodes(horizon, size) if episodes is None else episodes
    checks.count(episodes=episodes)
    checks.count(0, 2**32 - 1, seed=seed)
    if episodes * horizon * size > MAX_STATE_NUMBERS:
        raise TooLargeError(
            f"Beliefs of {size:,} numbers on {episodes:,} episodes of {horizon:,} steps are over "
            "the limit of 2²⁷ numbers in all."
        )
    play = functools.partial(_play, task, targets, skips_opening, optimal, chosen)
    key = jax.random.fold_in(key_for(seed, Purpose.ANALYSE), 2**31)
    percepts, found, mask = shared.each_episode(play, key, episodes, horizon)
    if not (skips_opening or task.spec.forecast):
        percepts.action[:, 0] = -1
    return {
        target: BeliefEpisodes(
            observations=percepts.observation,
            actions=percepts.action,
            rewards=percepts.reward,
            beliefs=values,
            mask=mask,
            on_simplex=target == "belief" and BayesAgent.of(optimal.agent).belief_on_simplex,
            skips_opening=skips_opening,
        )
        for target, values in zip(targets, found, strict=True)
    }


def _default_episodes(horizon: int, size: int) -> int:
    """For states of `size` numbers."""
    steps = min(_STEPS, _NUMBERS // max(size, 1))
    return int(np.clip(steps // horizon, 2 * MIN_EPISODES, _EPISODES))


@dataclasses.dataclass(frozen=True)
class _Exploring(AgentWrapper):
    space: Space

    def decide(self, params: Params, key: Key, memory: Memory) -> Distribution:
        decision = self.agent.decide(params, key, memory)
        if isinstance(self.space, Discrete):
            mixed = (1 - EXPLORATION) * decision.probs + EXPLORATION / self.space.size
            return distrax.Categorical(probs=mixed, dtype=jnp.int32)
        own_key, noise_key, choice_key = jax.random.split(key, 3)
        action = decision.sample(seed=own_key)
        if isinstance(self.space, Box):  # One action from its whole range could upset a system.
            noise = jax.random.normal(noise_key, action.shape, action.dtype)
            return distrax.Deterministic(action * (1 + EXPLORATION * noise))
        explores = jax.random.bernoulli(choice_key, EXPLORATION)
        return distrax.Deterministic(
            jnp.where(explores, random_action(noise_key, self.space), action)
        )


def _targets(
    env: Environment, targets: Sequence[Target], optimal: Policy, memory: Memory
) -> list[Array]:
    return [read_target(target, env, optimal, memory) for target in targets]


def _after_each_step(env: Environment, played: shared.Episode) -> Percept:
    """The percepts [time] that follow the steps, on a task that shows only their outcomes."""
    after = played.percepts._replace(first=jnp.zeros_like(played.mask))
    if played.actions is None:
        return after._replace(observation=played.outcomes)
    rewards = jnp.zeros_like(played.outcomes) if env.spec.hides_reward else played.outcomes
    return after._replace(action=played.actions, reward=rewards)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _play(
    env: Environment,
    targets: tuple[Target, ...],
    skips_opening: bool,
    optimal: Policy,
    driver: Policy,
    keys: Key,
) -> tuple:
    def episode(key: Key) -> tuple[Percept, list[Array], Array]:
        played = shared.play(env, driver, key)
        percepts = played.percepts
        if skips_opening:
            after = _after_each_step(env, played)
            percepts = jax.tree.map(lambda x, y: jnp.concatenate([x[:1], y]), percepts, after)
        read = functools.partial(_targets, env, targets, optimal)
        found = shared.read_along(optimal, key, percepts, read)
        percepts, found = jax.tree.map(lambda x: x[int(skips_opening) :], (percepts, found))
        return percepts, [jnp.where(played.mask[:, None], x, 0.0) for x in found], played.mask

    return jax.vmap(episode)(keys)


@functools.partial(jax.jit, static_argnums=0)
def _along_episodes(read: Callable, policy: Policy, percepts: Percept) -> Any:
    def episode(percepts: Percept) -> Any:
        return shared.read_along(policy, jax.random.key(0), percepts, lambda m: read(policy, m))

    return jax.vmap(episode)(percepts)


def is_sketched(policy: Policy, horizon: int) -> bool:
    """Whether a report probes a sketch of this policy's memory."""
    if _is_stack(policy):  # It has a regression for each layer, so each must be quicker.
        return memory_size(policy) > SKETCH_SIZE
    limit = min(MAX_STATE_SIZE, MAX_STATE_NUMBERS // (2 * MIN_EPISODES * horizon))
    return memory_size(policy) > max(limit, SKETCH_SIZE)


def _is_stack(policy: Policy) -> bool:
    return isinstance(policy.agent, NetworkAgent) and bool(policy.agent.config.layers)


def _parts_for(policy: Policy, horizon: int) -> Callable[[Policy, Memory], dict[str, Array]]:
    return _sketches if _is_stack(policy) or is_sketched(policy, horizon) else _whole


def _vector(policy: Policy, memory: Memory) -> Array:
    return as_vector(memory)


def _whole(policy: Policy, memory: Memory) -> dict[str, Array]:
    return {WHOLE: as_vector(memory)}


def _sketches(policy: Policy, memory: Memory) -> dict[str, Array]:
    parts, agent = {WHOLE: sketch(oldest_first(memory))}, policy.agent
    if isinstance(agent, NetworkAgent) and _is_stack(policy):
        for number, layer in enumerate(agent.probed_layers(policy.params, memory), 1):
            parts |= {f"layer_{number}.{name}": sketch(x) for name, x in layer._asdict().items()}
    # JAX would sort the keys of a plain dict.
    return OrderedDict((name, part) for name, part in parts.items() if part.size)


def linear_probe(states: Any, beliefs: Any, mask: Any = None) -> Probe:
    """Fit a ridge regression from hidden states to beliefs, and measure it on other episodes.

    The first half of the episodes fits it, the next tenth chooses the ridge penalty, and the rest
    are held out. An untrained network often decodes well too, so probe one for comparison.
    A state of over 8,192 numbers is first reduced to 1,024, by a fixed random projection.

    What a probe of that projection finds is there, but it can miss what a probe of every number
    would find, above all in a long cache. Reports project a stack from 1,024 numbers on.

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
        states = np.stack([_sketch_steps(episode) for episode in states])
    return Ridge(states, mask).probe(beliefs)


_sketch_steps = jax.jit(jax.vmap(sketch))
