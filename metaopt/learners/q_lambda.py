"""Recurrent Q(λ) on parallel environments, with no replay buffer and no target network.

A policy gradient stops sampling an action once it looks bad, as opening a door does in the tiger
task until the memory has learnt to count. Q-learning goes on estimating every action's value, so
it leaves such a safe local optimum, and its policy is greedy throughout.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from metaopt import rollout
from metaopt._utils import checks
from metaopt.agents.inputs import Moments, as_vector, size_of
from metaopt.capabilities import Capabilities
from metaopt.learners.auxiliary import Auxiliary, Outcome
from metaopt.learners.base import Discount, NetworkLearner, check_discount
from metaopt.learners.experience import Experience, episode_metrics
from metaopt.learners.exploration import Exploration, GreedyAgent, explore
from metaopt.learners.optimiser import Optimiser, Schedule, ScheduledConfig, annealed
from metaopt.learners.short_episodes import Shortened, full_episodes_only
from metaopt.types import (
    Array,
    Discrete,
    Environment,
    Idle,
    Key,
    Metrics,
    Params,
    Spec,
    State,
)

_OFFSET_RATE = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLambdaConfig(ScheduledConfig):
    """Rewards are measured in a running unit of their own, so no setting has units.

    A trace is cut at every action that is not greedy. The softmax spends most exploration where the
    best action is least clear, and if its temperature is too low, an action that was underestimated
    is not tried again. Exploration is spaced geometrically over the environments, so that some roam
    while others finish a long episode without a slip. Averaging tells close Q-values apart through
    noisy rewards. Logged returns leave out the short episodes, which Gymnasium's environments do
    not have.

    Attributes:
        num_envs, unroll_length: The number of environments, and their steps in each update, through
            which gradients flow. `episode` is the horizon.
        discount, trace_decay: γ, which by default is the task's, and λ.
        epsilon, exploration_fraction: The probability of a random action falls from 1 to `epsilon`
            over this share of the run.
        temperature, final_temperature: Other actions come from a softmax of the Q-values, whose
            temperature moves geometrically between these.
        least_exploration: The last environment's ε and temperature, as a share of the first's.
        explore_rare: Raise ε, up to 0.3, at rare observations such as the end of a corridor.
        reward_unit: Rewards are divided by their running standard deviation or root mean square.
        short_episodes: This share of episodes ends with probability 1 − γ at each step, which gives
            early steps their due weight.
    """

    num_envs: int = 32
    unroll_length: int | Literal["episode"] = 32
    discount: Discount = None
    trace_decay: float = 0.85
    learning_rate: float = 7e-3
    schedule: Schedule = "cosine"
    epsilon: float = 0.04
    exploration_fraction: float = 0.2
    temperature: float = 0.3
    final_temperature: float = 0.04
    least_exploration: float = 1.0
    explore_rare: bool = False
    reward_unit: Literal["std", "rms"] = "std"
    short_episodes: float = 0.9
    averaging: float = 0.15
    max_gradient_norm: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(num_envs=self.num_envs)
        if self.unroll_length != "episode":
            checks.count(unroll_length=self.unroll_length)
        checks.fraction(trace_decay=self.trace_decay, epsilon=self.epsilon)
        checks.fraction(
            least_exploration=self.least_exploration, short_episodes=self.short_episodes
        )
        check_discount(self.discount)
        checks.positive(
            exploration_fraction=self.exploration_fraction,
            temperature=self.temperature,
            final_temperature=self.final_temperature,
            least_exploration=self.least_exploration,
        )

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        if self.unroll_length == 1:
            yield Idle("trace_decay", "learner.unroll_length is 1")


class QLambdaState(NamedTuple):
    params: Params
    average: Params
    optimiser: State
    actors: rollout.Actor
    rewards: Moments
    offset: Array  # Added to every Q-value, so that the network need not learn their common part.
    update: Array
    observations: Moments | None = None  # Only with `explore_rare`.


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

    auxiliary: Auxiliary | None = None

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
    def unroll_length(self) -> int:
        length = self.config.unroll_length
        return self.env.spec.horizon if length == "episode" else length

    @property
    def steps_per_update(self) -> int:
        return self.config.num_envs * self.unroll_length

    @property
    def optimiser(self) -> Optimiser:
        if not self.auxiliary:
            return super().optimiser
        # The trunk takes one step, down the sum of the losses that reach it.
        own, other = (("trunk",), ()) if self.auxiliary.joint else ((), ("trunk",))
        groups = {"network": (*own, "actor", "critic"), "auxiliary": (*other, "auxiliary")}
        return self.config.make_optimiser(groups, self.config.max_gradient_norm)

    @property
    def _training_env(self) -> Environment:
        if Capabilities(self.env).on_host:  # It ends and resets its own episodes.
            return self.env
        config = self.config
        return Shortened(self.env, config.short_episodes, self.discount_of(config.discount))

    def init(self, key: Key) -> QLambdaState:
        params_key, actors_key = jax.random.split(key)
        params = self.agent.init(params_key)
        if self.auxiliary:
            features = self.agent.features(params, self.agent.initial_memory())
            params["auxiliary"] = self.auxiliary.init(
                jax.random.fold_in(key, 2), self.agent, features
            )
        size = self.shards.share("num_envs", self.config.num_envs)
        actors = rollout.start_batch(
            self._training_env, self.agent, self.shards.own(actors_key), size
        )
        optimiser, offset = self.optimiser.init(params), jnp.zeros((), jnp.float32)
        seen = (
            Moments.empty(size_of(self.env.spec.observation)) if self.config.explore_rare else None
        )
        return QLambdaState(
            params,
            params,
            optimiser,
            actors,
            Moments.empty(),
            offset,
            jnp.zeros((), jnp.int32),
            seen,
        )

    def step(self, key: Key, state: QLambdaState) -> tuple[QLambdaState, Metrics]:
        config, agent, progress = self.config, self.agent, self.progress(state)
        key, exploration = self.shards.own(key), self.exploration(state)
        auxiliary_key = jax.random.fold_in(key, 2)  # The rollout splits `key` in two.
        actors, transitions, features_after = explore(
            self._training_env, agent, exploration, key, state.actors, self.unroll_length
        )
        rewards = state.rewards.updated(transitions.timestep.reward, self.shards.mean)

        def loss(params: Params) -> tuple[Array, tuple[Array, Metrics]]:
            _, features = agent.unroll(params, state.actors.memory, transitions.percept)
            extra: Array | float = 0.0
            metrics: Metrics = {}
            if self.auxiliary:
                extra, metrics = self.auxiliary.loss(
                    agent, params, auxiliary_key, features, Outcome.of(transitions), rewards
                )
                features = features if self.auxiliary.joint else agent.detached(features)
            q_values = state.offset + agent.action_values(params, features)
            after = state.offset + agent.action_values(state.params, features_after)
            errors = self.errors(
                q_values, after, transitions, _reward_unit(rewards, config.reward_unit)
            )
            value_loss = 0.5 * jnp.square(errors).mean()
            return value_loss + extra, (errors.mean(), metrics | {"value_loss": value_loss})

        gradients, (mean_error, metrics) = jax.grad(loss, has_aux=True)(state.params)
        factor = annealed(config.schedule, progress)
        rates = {"network": config.learning_rate * factor}
        if self.auxiliary:
            rates["auxiliary"] = self.auxiliary.learning_rate * factor
        params, optimiser = self.optimiser.apply_gradients(
            state.params, self.shards.mean(gradients), state.optimiser, rates
        )
        shown, seen = transitions.percept.observation, state.observations
        params = agent.with_normaliser(params, shown, self.shards.mean)
        if seen is not None:
            seen = seen.updated(as_vector(self.env.spec.observation, shown), self.shards.mean)
        offset = state.offset + _OFFSET_RATE * factor * self.shards.mean(mean_error)
        average = self.next_average(state, params)
        metrics |= episode_metrics(full_episodes_only(transitions))
        metrics["epsilon"] = exploration.epsilon.mean()
        state = QLambdaState(
            params, average, optimiser, actors, rewards, offset, state.update + 1, seen
        )
        return state, metrics

    def exploration(self, state: QLambdaState) -> Exploration:
        config, progress = self.config, self.progress(state)
        falling = jnp.maximum(1 - progress / config.exploration_fraction, 0)
        temperature = config.temperature ** (1 - progress) * config.final_temperature**progress
        rungs = jnp.linspace(0, 1, len(state.actors.steps), dtype=jnp.float32)
        ladder = config.least_exploration**rungs
        epsilon = config.epsilon * ladder
        epsilon += (1 - epsilon) * falling
        return Exploration(state.params, epsilon, temperature * ladder, state.observations)

    def errors(
        self, q_values: Array, after: Array, transitions: rollout.Transition, unit: Array
    ) -> Array:
        """Each taken action's target less its Q-value [time, batch].

        Args:
            q_values: With `after`, [time, batch, action]: before each step, and after it.
            unit: The reward that is worth 1 in a Q-value.
        """
        timestep, discount = transitions.timestep, self.discount_of(self.config.discount)
        taken = jnp.take_along_axis(q_values, transitions.action[..., None], -1)[..., 0]
        greedy = q_values.argmax(-1).astype(jnp.int32) == transitions.action
        continues = ~timestep.last & jnp.concatenate([greedy[1:], jnp.zeros_like(greedy[:1])])
        experience = Experience.create(transitions, timestep.reward / unit, discount, self.env.spec)
        targets = watkins_returns(
            experience.reward,
            experience.discount,
            experience.next_values(q_values.max(-1), after.max(-1)),
            continues,
            self.config.trace_decay,
        )
        return jax.lax.stop_gradient(targets) - taken


def _reward_unit(rewards: Moments, kind: str) -> Array:
    """The rewards' root mean square, or their standard deviation with a floor."""
    unit = jnp.sqrt(rewards.variance + (1 if kind == "rms" else 1e-6) * jnp.square(rewards.mean))
    return jnp.where(unit > 0, unit, 1.0)
