"""IMPALA: actors that carry their memory between unrolls, and a V-trace learner."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metaopt import rollout
from metaopt._utils import checks
from metaopt.agents.actor_critic import actor_critic
from metaopt.agents.network import NetworkAgent
from metaopt.learners.base import Discount, NetworkLearner, check_discount
from metaopt.learners.experience import Experience, cut_into_chunks, episode_metrics, join_chunks
from metaopt.learners.optimiser import ScheduledConfig, interpolated
from metaopt.learners.reward_scale import RewardScale
from metaopt.losses.returns import vtrace
from metaopt.types import (
    Array,
    Box,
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImpalaConfig(ScheduledConfig):
    """The defaults are section B.2 of Mikulik et al.'s supplement.

    Attributes:
        batch_size: The number of actors, each of which adds one trajectory to an update.
        unroll_length: The number of steps that gradients flow back through.
        return_length: A trajectory has as many unrolls as it takes to cover this many steps. Its
            returns run on across them, and bootstrap from the critic only at its end.
        actor_lag: How many updates old the actors' parameters are.
        discount, trace_decay: γ, which by default is the task's, and V-trace's λ.
        entropy_cost, value_cost: The weights of the entropy bonus and of half the squared value
            error.
        final_temperature: Anneal a discrete policy's temperature linearly from 1 to this value. It
            multiplies `entropy_cost` and divides the logits. With `averaging`, the trained agent
            has the final temperature throughout.
        centre_rewards: Subtract the batch's mean reward. It is turned off where actions can end an
            episode, as it would change the best policy.
        scale_rewards: Divide rewards by the running standard deviation of the discounted return.
    """

    batch_size: int = 16
    unroll_length: int = 5
    return_length: int = 1
    actor_lag: int = 0
    discount: Discount = None
    trace_decay: float = 1.0
    learning_rate: float = 2.5e-5
    entropy_cost: float = 0.003
    final_temperature: float | None = None
    centre_rewards: bool = False
    scale_rewards: bool = False
    value_cost: float = 0.48

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(batch_size=self.batch_size, unroll_length=self.unroll_length)
        checks.count(return_length=self.return_length)
        checks.count(0, 1000, actor_lag=self.actor_lag)
        checks.fraction(trace_decay=self.trace_decay)
        check_discount(self.discount)
        if self.final_temperature is not None:
            checks.positive(final_temperature=self.final_temperature)
        checks.non_negative(entropy_cost=self.entropy_cost, value_cost=self.value_cost)

    @property
    def trajectory_length(self) -> int:
        return math.ceil(self.return_length / self.unroll_length) * self.unroll_length

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        if self.trajectory_length == 1:
            yield Idle("trace_decay", "learner.unroll_length is 1")


class ImpalaState(NamedTuple):
    params: Params
    optimiser: State
    actors: rollout.Actor
    past_params: Params  # A ring of the last `actor_lag` parameters, or None.
    update: Array
    scale: RewardScale | None
    average: Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class Impala(NetworkLearner[ImpalaConfig]):
    def __post_init__(self) -> None:
        self.require_actions()
        anneals = self.config.final_temperature is not None
        if anneals and isinstance(self.env.spec.action, Box):
            raise checks.UsageError("learner.final_temperature needs discrete actions.")
        self.shards.share("batch_size", self.config.batch_size)

    @functools.cached_property
    def agent(self) -> NetworkAgent:
        return actor_critic(self.env.spec, self.network)

    @property
    def steps_per_update(self) -> int:
        return self.config.batch_size * self.config.trajectory_length

    def init(self, key: Key) -> ImpalaState:
        params_key, actors_key = jax.random.split(key)
        params = self.agent.init(params_key)
        size = self.shards.share("batch_size", self.config.batch_size)
        actors = rollout.start_batch(self.env, self.agent, self.shards.own(actors_key), size)
        lag = self.config.actor_lag
        past = jax.vmap(lambda: params, axis_size=lag)() if lag else None
        optimiser = self.optimiser.init(params)
        scale = RewardScale.empty(actors) if self.config.scale_rewards else None
        zero, average = jnp.zeros((), jnp.int32), self.first_average(params)
        return ImpalaState(params, optimiser, actors, past, zero, scale, average)

    def step(self, key: Key, state: ImpalaState) -> tuple[ImpalaState, Metrics]:
        config = self.config
        acting_params, past = self._acting_params(state)
        actors, transitions, memories = rollout.collect_chunks(
            self.env,
            Policy(self.agent, acting_params),
            self.shards.own(key),
            state.actors,
            config.trajectory_length,
            config.unroll_length,
            lambda step: step.memory if self.env.spec.truncates else None,
        )
        scale = state.scale
        if scale is not None:
            scale = scale.updated(transitions, self.discount_of(config.discount), self.shards)
            timestep = transitions.timestep
            scaled = timestep._replace(reward=timestep.reward / scale.returns.std)
            transitions = transitions._replace(timestep=scaled)
        entropy_cost = config.entropy_cost * self._temperature(state)
        gradients, metrics = jax.grad(self.loss, has_aux=True)(
            state.params, memories, transitions, entropy_cost
        )
        params, optimiser = self.update_network(state, gradients, transitions.percept.observation)
        average = self.next_average(state, self._cooled(state, params, config.final_temperature))
        after = ImpalaState(params, optimiser, actors, past, state.update + 1, scale, average)
        params = self._cooled(state, params, self._temperature(after))
        return after._replace(params=params), metrics | episode_metrics(transitions)

    def _cooled(self, state: ImpalaState, params: Params, temperature: Any) -> Params:
        """Parameters at the temperature of `state`, taken to another."""
        if self.config.final_temperature is None:
            return params
        return self.agent.with_scaled_logits(params, self._temperature(state) / temperature)

    def _temperature(self, state: ImpalaState) -> Array | float:
        return interpolated(1.0, self.config.final_temperature, self.progress(state))

    def _acting_params(self, state: ImpalaState) -> tuple[Params, Params]:
        if not self.config.actor_lag:
            return state.params, None
        oldest = state.update % self.config.actor_lag
        acting = jax.tree.map(lambda ring: ring[oldest], state.past_params)
        past = jax.tree.map(lambda ring, x: ring.at[oldest].set(x), state.past_params, state.params)
        return acting, past

    def loss(
        self,
        params: Params,
        memories: Memory,
        transitions: rollout.Transition,
        entropy_cost: Array | float,
    ) -> tuple[Array, Metrics]:
        """The V-trace loss on transitions [time, batch], from the memories before each unroll."""
        config, timestep = self.config, transitions.timestep
        last_memory, features = self._unroll(params, memories, transitions.percept)
        decision, values = self.agent.decision(params, features), self.agent.value(params, features)
        log_prob = decision.log_prob(transitions.action)
        log_ratio = log_prob - transitions.log_prob

        reward, discount = timestep.reward, self.discount_of(config.discount)
        if config.centre_rewards:
            reward -= self.shards.mean(reward.mean())
        experience = Experience.create(transitions, reward, discount, self.env.spec)
        after = self._values_after(
            *jax.lax.stop_gradient((params, last_memory, values)), transitions
        )
        targets = jax.vmap(vtrace, in_axes=(1, 1, 1, 1, 1, 1, None), out_axes=1)(
            values,
            experience.next_values(values, after),
            experience.reward,
            experience.discount,
            timestep.last,
            jnp.exp(log_ratio),
            config.trace_decay,
        )
        value_loss = 0.5 * jnp.square(targets.value - values).mean()
        entropy = decision.entropy().mean()
        policy_loss = -(targets.advantage * log_prob).mean()
        loss = policy_loss + config.value_cost * value_loss - entropy_cost * entropy
        off_policy = jnp.abs(log_ratio).mean()
        return loss, {"value_loss": value_loss, "entropy": entropy, "off_policy": off_policy}

    def _unroll(self, params: Params, memories: Memory, percepts: Percept) -> tuple[Memory, Array]:
        """A trajectory's unrolls run side by side, each from the memory that its actor had."""
        batch = percepts.first.shape[1]
        last, features = self.agent.unroll(
            params,
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), memories),
            jax.tree.map(lambda x: cut_into_chunks(x, self.config.unroll_length), percepts),
        )
        return jax.tree.map(lambda x: x[-batch:], last), join_chunks(features, batch)

    def _values_after(
        self, params: Params, last_memory: Memory, values: Array, transitions: rollout.Transition
    ) -> Array:
        """Those of the next steps serve, so only a time limit needs a second pass."""
        last_percept = jax.tree.map(lambda x: x[-1], transitions.next_percept)
        bootstrap = self.agent.value_after(params, last_memory, last_percept)
        following = jnp.concatenate([values[1:], bootstrap[None]])
        if self.env.spec.truncates:
            cut_short = self.agent.value_after(params, transitions.memory, transitions.next_percept)
            following = jnp.where(transitions.timestep.truncated, cut_short, following)
        return following
