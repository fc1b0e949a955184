"""Recurrent Q(λ) on parallel environments, with no replay buffer and no target network.

A policy gradient stops sampling an action once it looks bad, as opening a door does in the tiger
task until the memory has learnt to count. Q-learning goes on estimating every action's value, so
it leaves such a safe local optimum, and its policy is greedy throughout.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import optax

from metaopt import rollout
from metaopt._utils import checks
from metaopt.agents.inputs import Moments
from metaopt.agents.network import NetworkAgent
from metaopt.capabilities import Capabilities
from metaopt.learners.base import Discount, NetworkLearner, check_discount
from metaopt.learners.experience import Experience, episode_metrics
from metaopt.learners.optimiser import Schedule, ScheduledConfig, annealed
from metaopt.learners.short_episodes import Shortened, full_episodes_only
from metaopt.types import (
    Array,
    Discrete,
    Environment,
    Idle,
    Key,
    Memory,
    Metrics,
    Params,
    Percept,
    Policy,
    Spec,
    State,
)

_OFFSET_RATE = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLambdaConfig(ScheduledConfig):
    """Rewards are measured in their own running standard deviation, so no setting has units.

    Attributes:
        num_envs: Environments, each of which adds `unroll_length` steps to an update.
        unroll_length: Also the steps that gradients flow back through.
        discount: None takes the task's.
        trace_decay: λ. A trace is also cut at every action that is not the greedy one.
        epsilon: The probability of a uniformly random action, once it has fallen from 1.
        exploration_fraction: The part of the run over which it falls.
        temperature: Other actions are drawn from a softmax of the Q-values at this temperature,
            which spends most exploration where the best action is least clear. If it is too low,
            an action that was underestimated is not tried again.
        final_temperature: The temperature moves geometrically to this over the run.
        short_episodes: The share of training episodes that end with probability 1 − γ at each
            step, which gives the first steps their due weight. Logged returns leave them out.
            It does not apply to Gymnasium's environments.
        averaging: The trained agent has a running average of the parameters, over about this
            share of the updates so far. It tells close Q-values apart through noisy rewards.
    """

    num_envs: int = 32
    unroll_length: int = 32
    discount: Discount = None
    trace_decay: float = 0.85
    learning_rate: float = 7e-3
    schedule: Schedule = "cosine"
    epsilon: float = 0.04
    exploration_fraction: float = 0.2
    temperature: float = 0.3
    final_temperature: float = 0.04
    short_episodes: float = 0.9
    averaging: float = 0.15
    max_gradient_norm: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(num_envs=self.num_envs, unroll_length=self.unroll_length)
        checks.fraction(
            trace_decay=self.trace_decay, epsilon=self.epsilon, averaging=self.averaging
        )
        checks.fraction(short_episodes=self.short_episodes)
        check_discount(self.discount)
        checks.positive(
            exploration_fraction=self.exploration_fraction,
            temperature=self.temperature,
            final_temperature=self.final_temperature,
        )

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        if self.unroll_length == 1:
            yield Idle("trace_decay", "learner.unroll_length is 1")


class GreedyAgent(NetworkAgent):
    """A dueling Q-network: the critic gives a value, and the actor each action's advantage."""

    def advantages(self, params: Params, features: Array) -> Array:
        # Of the normalised logits, only the differences are the network's own.
        logits = super().decision(params, features).logits
        return logits - logits.mean(-1, keepdims=True)

    def action_values(self, params: Params, features: Array) -> Array:
        return self.value(params, features)[..., None] + self.advantages(params, features)

    def decision(self, params: Params, features: Array) -> distrax.Categorical:
        advantages = self.advantages(params, features)
        best = jax.nn.one_hot(advantages.argmax(-1), advantages.shape[-1], dtype=advantages.dtype)
        return distrax.Categorical(probs=best, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Explorer:
    """The agent that gathers experience. Its parameters are (the network's, ε, temperature)."""

    greedy: GreedyAgent

    def initial_memory(self) -> Memory:
        return self.greedy.initial_memory()

    def observe(self, params: Params, key: Key, memory: Memory, percept: Percept) -> Memory:
        return self.greedy.observe(params[0], key, memory, percept)

    def decide(self, params: Params, key: Key, memory: Memory) -> distrax.Categorical:
        network, epsilon, temperature = params
        advantages = self.greedy.advantages(network, self.greedy.features(network, memory))
        probs = (1 - epsilon) * jax.nn.softmax(advantages / temperature) + epsilon / len(advantages)
        return distrax.Categorical(probs=probs, dtype=jnp.int32)


class QLambdaState(NamedTuple):
    params: Params
    average: Params
    optimiser: State
    actors: rollout.Actor
    rewards: Moments
    offset: Array  # Added to every Q-value, so that the network need not learn their common part.
    update: Array


def watkins_returns(
    r_t: Array, discount_t: Array, v_t: Array, continues_t: Array, lambda_: float | Array
) -> Array:
    """Watkins's Q(λ) targets over [time, ...]: G = r + γ (v + λ c (G′ − v)).

    Args:
        r_t: Each step's reward.
        discount_t: 0 at a termination.
        v_t: The largest Q-value of what truly followed the step.
        continues_t: c: whether the next step is in the same episode and takes the greedy action.
        lambda_: The trace's decay.
    """

    def earlier(following: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        r, discount, v, continues = step
        target = r + discount * (v + lambda_ * continues.astype(v.dtype) * (following - v))
        return target, target

    return jax.lax.scan(earlier, v_t[-1], (r_t, discount_t, v_t, continues_t), reverse=True)[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLambda(NetworkLearner[QLambdaConfig]):
    """Each update gathers one unroll, and takes one gradient step on its squared errors."""

    def __post_init__(self) -> None:
        self.require_actions()
        if not isinstance(self.env.spec.action, Discrete):
            raise checks.UsageError("The q_lambda learner needs discrete actions.")
        if self.network.heads_see_input or self.network.critic_memory:
            raise checks.UsageError(
                "The q_lambda learner takes neither network.heads_see_input nor critic_memory."
            )
        self.shards.share("num_envs", self.config.num_envs)

    @functools.cached_property
    def agent(self) -> GreedyAgent:
        return GreedyAgent(self.env.spec, self.network)

    @property
    def steps_per_update(self) -> int:
        return self.config.num_envs * self.config.unroll_length

    @property
    def _training_env(self) -> Environment:
        if Capabilities(self.env).on_host:  # It ends and resets its own episodes.
            return self.env
        config = self.config
        return Shortened(self.env, config.short_episodes, self.discount_of(config.discount))

    def params(self, state: QLambdaState) -> Params:
        return state.average

    def init(self, key: Key) -> QLambdaState:
        params_key, actors_key = jax.random.split(key)
        params = self.agent.init(params_key)
        size = self.shards.share("num_envs", self.config.num_envs)
        actors = rollout.start_batch(
            self._training_env, self.agent, self.shards.own(actors_key), size
        )
        optimiser, offset = self.optimiser.init(params), jnp.zeros((), jnp.float32)
        return QLambdaState(
            params, params, optimiser, actors, Moments.empty(), offset, jnp.zeros((), jnp.int32)
        )

    def step(self, key: Key, state: QLambdaState) -> tuple[QLambdaState, Metrics]:
        config, progress = self.config, self.progress(state)
        falling = jnp.maximum(1 - progress / config.exploration_fraction, 0)
        epsilon = config.epsilon + (1 - config.epsilon) * falling
        temperature = config.temperature ** (1 - progress) * config.final_temperature**progress
        explorer = Policy(_Explorer(self.agent), (state.params, epsilon, temperature))
        actors, transitions = rollout.collect(
            self._training_env, explorer, self.shards.own(key), state.actors, config.unroll_length
        )
        rewards = state.rewards.updated(transitions.timestep.reward, self.shards.mean)
        gradients, errors = jax.grad(self.loss, has_aux=True)(
            state.params, state._replace(rewards=rewards), transitions
        )
        factor = annealed(config.schedule, progress)
        params, optimiser = self.update_network(state, gradients, transitions.percept.observation)
        offset = state.offset + _OFFSET_RATE * factor * self.shards.mean(errors.mean())
        metrics = {"value_loss": 0.5 * jnp.square(errors).mean(), "epsilon": epsilon}
        window = 1 + config.averaging * state.update.astype(jnp.float32)
        average = optax.incremental_update(params, state.average, 1 / window)
        state = QLambdaState(params, average, optimiser, actors, rewards, offset, state.update + 1)
        return state, metrics | episode_metrics(full_episodes_only(transitions))

    def loss(
        self, params: Params, state: QLambdaState, transitions: rollout.Transition
    ) -> tuple[Array, Array]:
        """Half the mean squared error of the Q-values [time, batch], and those errors."""
        agent, config, timestep = self.agent, self.config, transitions.timestep
        _, features = agent.unroll(params, state.actors.memory, transitions.percept)
        q_values = state.offset + agent.action_values(params, features)
        taken = jnp.take_along_axis(q_values, transitions.action[..., None], -1)[..., 0]

        # A second pass, since at a truncation the next step belongs to another episode.
        after = agent.observe(state.params, None, transitions.memory, transitions.next_percept)
        best_after = agent.action_values(state.params, agent.features(state.params, after)).max(-1)
        greedy = q_values.argmax(-1).astype(jnp.int32) == transitions.action
        continues = ~timestep.last & jnp.concatenate([greedy[1:], jnp.zeros_like(greedy[:1])])
        reward, discount = (
            timestep.reward / _reward_unit(state.rewards),
            self.discount_of(config.discount),
        )
        experience = Experience.create(transitions, reward, discount, self.env.spec)
        targets = watkins_returns(
            experience.reward,
            experience.discount,
            experience.next_values(q_values.max(-1), state.offset + best_after),
            continues,
            config.trace_decay,
        )
        errors = jax.lax.stop_gradient(targets) - taken
        return 0.5 * jnp.square(errors).mean(), errors


def _reward_unit(rewards: Moments) -> Array:
    """The rewards' standard deviation, with a floor that scales with them."""
    unit = jnp.sqrt(rewards.variance + 1e-6 * jnp.square(rewards.mean))
    return jnp.where(unit > 0, unit, 1.0)
