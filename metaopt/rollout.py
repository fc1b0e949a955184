"""The one place where agents meet environments, and where episodes are reset."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from metaopt._utils.promotion import lenient_promotion
from metaopt.capabilities import Capabilities, HostEnvironment
from metaopt.spaces import HUGE
from metaopt.types import (
    Agent,
    Array,
    Distribution,
    Environment,
    Key,
    Memory,
    Percept,
    Policy,
    Spec,
    State,
    TimeStep,
)

MAX_HORIZON = 10**9  # Steps are counted in int32.
ACTORS = "actors"  # The batch axis of `collect`, along which a policy can tell its actors apart.
_BROKEN = 2**31 - 1  # The step count of an episode whose first observation was unreadable.


class Actor(NamedTuple):
    """An episode in progress. `memory` has not yet observed `percept`."""

    env_state: State
    percept: Percept
    memory: Memory
    episode_return: Array
    steps: Array


class Transition(NamedTuple):
    """One step. Under jit, the fields that a caller leaves unused cost nothing.

    Attributes:
        actor: The episode before the step.
        memory: The memory that decided, after it observed `percept`.
        decision: The distribution that the agent gave.
        action: As sampled. The environment got it clipped to its range.
        timestep: What the environment then showed.
        next_percept: What followed in this episode, never the start of the next one.
        diverged: The simulation broke down: an observation was not finite or not among its
            space's choices, or the reward was beyond ±1e16 or NaN. The step then counts as a
            truncation, and shows the last sound observation. Its reward is 0, but `collect`
            charges the lowest of its rollout.
        episode_return: The undiscounted return up to and including this step.
    """

    actor: Actor
    memory: Memory
    decision: Distribution
    action: Array
    log_prob: Array
    timestep: TimeStep
    next_percept: Percept
    diverged: Array
    episode_return: Array

    @property
    def percept(self) -> Percept:
        return self.actor.percept


def select(condition: Array, chosen: State, otherwise: State) -> State:
    """`jnp.where` over pytrees whose leaves lead with the axes of `condition`."""

    def where(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(b) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), a, b)

    return jax.tree.map(where, chosen, otherwise)


def start(env: Environment, agent: Agent, key: Key) -> Actor:
    """Begin an episode, with a fresh task and an empty memory."""
    return _first_actor(env, agent, *env.reset(key))


def _first_actor(env: Environment, agent: Agent, env_state: State, timestep: TimeStep) -> Actor:
    # An unreadable observation never reaches the agent, and the first step then diverges.
    sound = jnp.asarray(True) if env.spec.forecast else _readable(env, timestep)
    observation = jnp.where(sound, timestep.observation, jnp.zeros_like(timestep.observation))
    percept = Percept.opening(env.spec, observation)
    steps = jnp.where(sound, jnp.int32(0), jnp.int32(_BROKEN))
    return Actor(env_state, percept, agent.initial_memory(), jnp.zeros((), jnp.float32), steps)


def _readable(env: Environment, timestep: TimeStep) -> Array:
    # No decision rests on an episode's last observation, which may then be any finite number.
    harmless = timestep.last & jnp.isfinite(timestep.observation).all()
    return env.spec.observation.readable(timestep.observation) | harmless


def start_batch(env: Environment, agent: Agent, key: Key, size: int) -> Actor:
    """Reset a batch of actors, which `collect` then advances."""
    return jax.vmap(lambda key: start(env, agent, key))(jax.random.split(key, size))


def _next_episodes(env: HostEnvironment, agent: Agent, actors: Actor, chosen: Array) -> Actor:
    fresh = jax.vmap(lambda state: _first_actor(env, agent, *env.next_episode(state)))(
        actors.env_state
    )
    return select(chosen, fresh, actors)


def _step_keys(key: Key, *shape: int) -> Key:
    # Drawn ahead of the time loop, and apart for agent and environment, so that two agents
    # given one key meet the same draws.
    return jax.random.split(key, (*shape, 4))


def _advance(
    env: Environment, policy: Policy, keys: Key, actor: Actor, greedy: bool
) -> tuple[Actor, Transition]:
    observe_key, decide_key, action_key, env_key = keys
    memory = policy.observe(observe_key, actor.memory, actor.percept)
    decision = policy.decide(decide_key, memory)
    action = decision.mode() if greedy else decision.sample(seed=action_key)
    applied = env.spec.action.clip(action)
    env_state, timestep = env.step(env_key, actor.env_state, applied)

    steps = actor.steps + 1
    if not Capabilities(env).on_host:  # The host keeps its own count.
        overdue = (steps >= env.spec.horizon) & ~jnp.asarray(timestep.terminated, bool)
        timestep = timestep._replace(truncated=timestep.truncated | overdue)
    with lenient_promotion():  # The observation may be a whole number.
        judged = jnp.where(actor.steps == _BROKEN, jnp.nan, timestep.observation)
    readable = _readable(env, timestep._replace(observation=judged))
    diverged = ~(readable & (jnp.abs(timestep.reward) < HUGE))
    timestep = select(diverged, TimeStep.make(actor.percept.observation, truncated=True), timestep)
    seen = jnp.zeros_like(timestep.reward) if env.spec.hides_reward else timestep.reward
    percept = Percept(timestep.observation, applied, seen, jnp.zeros((), bool))
    episode_return = actor.episode_return + timestep.reward
    with lenient_promotion():  # distrax's Deterministic compares whole numbers with a float.
        log_prob = decision.log_prob(action)
    transition = Transition(
        actor=actor,
        memory=memory,
        decision=decision,
        action=action,
        log_prob=log_prob,
        timestep=timestep,
        next_percept=percept,
        diverged=diverged,
        episode_return=episode_return,
    )
    return Actor(env_state, percept, memory, episode_return, steps), transition


@jax.custom_batching.custom_vmap
def any_in_any_batch(flags: Array) -> Array:
    """One answer for all seeds of a vmap, under which a `cond` would run both its branches."""
    return flags.any()


any_in_any_batch.def_vmap(lambda _, __, flags: (any_in_any_batch(flags), False))


def collect(
    env: Environment, policy: Policy, key: Key, actors: Actor, length: int
) -> tuple[Actor, Transition]:
    """Advance a batch of actors, resetting each episode as it ends or reaches the horizon.

    Returns:
        The actors to carry on with, and transitions of shape [length, batch].
    """
    step, actors, keys = _collection_loop(env, policy, key, actors, length)
    actors, transitions = jax.lax.scan(step, actors, keys)
    return actors, _charge_divergence(transitions)


def collect_chunks(
    env: Environment,
    policy: Policy,
    key: Key,
    actors: Actor,
    length: int,
    chunk_length: int,
    read: Callable[[Transition], State],
) -> tuple[Actor, Transition, Memory]:
    """As `collect`, for a memory too large to keep at every step.

    Args:
        read: From one step's transitions [batch] to what is kept as their `memory`.

    Returns:
        The actors, the transitions, and the memory before each chunk of steps [chunks, batch].
    """
    step, actors, keys = _collection_loop(env, policy, key, actors, length)

    def reading(actors: Actor, keys: tuple[Key, Key]) -> tuple[Actor, Transition]:
        actors, taken = step(actors, keys)
        return actors, taken._replace(actor=taken.actor._replace(memory=None), memory=read(taken))

    def chunk(actors: Actor, keys: tuple[Key, Key]) -> tuple[Actor, tuple[Transition, Memory]]:
        after, transitions = jax.lax.scan(reading, actors, keys)
        return after, (transitions, actors.memory)

    keys = jax.tree.map(lambda x: x.reshape(-1, chunk_length, *x.shape[1:]), keys)
    actors, chunks = jax.lax.scan(chunk, actors, keys)
    transitions, memories = chunks
    transitions = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), transitions)
    return actors, _charge_divergence(transitions), memories


def _collection_loop(
    env: Environment, policy: Policy, key: Key, actors: Actor, length: int
) -> tuple[Callable, Actor, tuple[Key, Key]]:
    """The arguments of the scan that `collect` is."""
    size, capabilities = actors.episode_return.shape[0], Capabilities(env)
    host = cast(HostEnvironment, env) if capabilities.on_host else None
    advance = jax.vmap(
        lambda keys, actor: _advance(env, policy, keys, actor, greedy=False), axis_name=ACTORS
    )

    def step(actors: Actor, keys: tuple[Key, Key]) -> tuple[Actor, Transition]:
        step_keys, reset_key = keys
        actors, transition = advance(step_keys, actors)
        ended = transition.timestep.last
        if host is not None:
            return _next_episodes(host, policy.agent, actors, ended), transition

        def restarted() -> Actor:
            return select(ended, start_batch(env, policy.agent, reset_key, size), actors)

        # Most steps end no episode, and a reset can cost more than a step.
        needed = any_in_any_batch(ended) if capabilities.slow_reset else ended.any()
        return jax.lax.cond(needed, restarted, lambda: actors), transition

    if host is not None:
        env_states, lost = jax.vmap(host.reconnect)(actors.env_state)
        actors = _next_episodes(host, policy.agent, actors._replace(env_state=env_states), lost)
    step_key, reset_key = jax.random.split(key)
    keys = _step_keys(step_key, length, size), jax.random.split(reset_key, length)
    return step, actors, keys


def _charge_divergence(transitions: Transition) -> Transition:
    """Where steps cost, a free one would teach the agent to break the simulation."""
    timestep = transitions.timestep
    reward = jnp.where(transitions.diverged, timestep.reward.min(), timestep.reward)
    return transitions._replace(timestep=timestep._replace(reward=reward))


def run_episode(
    env: Environment, policy: Policy, key: Key, *, greedy: bool = False
) -> tuple[Transition, Array]:
    """Play one episode, with the decision's mode if `greedy` and a sample from it otherwise.

    Returns:
        Transitions of shape [horizon], and a mask of those that belong to the episode.
    """
    return jax.lax.scan(*_episode_loop(env, policy, key, greedy))[1]


def greedy_rewards(env: Environment, policy: Policy, key: Key) -> tuple[Array, Array, Array]:
    """Of a greedy `run_episode`: the rewards, the steps that diverged, and the mask [horizon].

    Nothing is simulated once every episode of a vmap has ended.
    """
    step, carry, keys = _episode_loop(env, policy, key, greedy=True)

    def taken(carry: tuple[Actor, Array], keys: Key) -> tuple[tuple[Actor, Array], tuple]:
        carry, (transition, running) = step(carry, keys)
        return carry, (transition.timestep.reward, transition.diverged, running)

    def skipped(carry: tuple[Actor, Array], keys: Key) -> tuple[tuple[Actor, Array], tuple]:
        return carry, (jnp.zeros_like(carry[0].episode_return), carry[1], carry[1])

    def step_if_needed(carry: tuple[Actor, Array], keys: Key) -> tuple[tuple[Actor, Array], tuple]:
        return jax.lax.cond(any_in_any_batch(carry[1]), taken, skipped, carry, keys)

    return jax.lax.scan(step_if_needed, carry, keys)[1]


def _episode_loop(
    env: Environment, policy: Policy, key: Key, greedy: bool
) -> tuple[Callable, tuple[Actor, Array], Key]:
    """The arguments of the scan that `run_episode` is."""

    def step(carry: tuple[Actor, Array], keys: Key) -> tuple[tuple[Actor, Array], tuple]:
        actor, running = carry
        advanced, transition = _advance(env, policy, keys, actor, greedy)
        still_running = running & ~transition.timestep.last
        if Capabilities(env).on_host:  # Its state cannot be stepped twice, and knows its end.
            actor = actor._replace(env_state=advanced.env_state)
        return (select(still_running, advanced, actor), still_running), (transition, running)

    reset_key, step_key = jax.random.split(key)
    carry = start(env, policy.agent, reset_key), jnp.ones((), bool)
    return step, carry, _step_keys(step_key, env.spec.horizon)


def replay(policy: Policy, key: Key, percepts: Percept) -> tuple[Memory, Distribution]:
    """Show an agent one episode's percepts [time], whoever chose the actions in them.

    Returns:
        Its memory after each percept, and its decision there.
    """

    def step(memory: Memory, inputs: tuple[Key, Percept]) -> tuple[Memory, tuple]:
        (observe_key, decide_key), percept = inputs
        memory = policy.observe(observe_key, memory, percept)
        return memory, (memory, policy.decide(decide_key, memory))

    keys = jax.random.split(key, (percepts.first.shape[0], 2))
    return jax.lax.scan(step, policy.initial_memory(), (keys, percepts))[1]


def sample_observations(env: Environment, key: Key) -> Array:
    """One episode [horizon] of a prediction task, whose observations depend on no agent.

    Each has a step's target, with the inputs that were shown before it.
    """
    if at_once := Capabilities(env).sample_observations:
        return at_once(key)

    def step(state: State, key: Key) -> tuple[State, Array]:
        state, timestep = env.step(key, state, env.spec.action.zeros())
        return state, timestep.observation

    keys = jax.random.split(key, env.spec.horizon + 1)
    state, opening = env.reset(keys[0])
    shown = jax.lax.scan(step, state, keys[1:])[1]
    if not env.spec.inputs:
        return shown
    before = jnp.concatenate([opening.observation[None].astype(shown.dtype), shown[:-1]])
    return env.spec.with_inputs(shown, before)


def prediction_percepts(observations: Array, spec: Spec | None = None) -> Percept:
    """What a predictor perceives [time] before each of `sample_observations` [time].

    A task with inputs needs its `spec`.
    """
    null, length = jnp.zeros_like(observations), len(observations)
    previous = jnp.concatenate([null[:1], observations[:-1]])
    if spec is not None:
        previous, null = spec.with_inputs(previous, observations), spec.target_of(null)
    return Percept(previous, null, jnp.zeros(length, jnp.float32), jnp.arange(length) == 0)
