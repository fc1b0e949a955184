"""The multi-timescale learners of Patil et al.: section 4.2 and appendix E.1."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks
from metaopt.capabilities import Capabilities
from metaopt.learners.auxiliary import Outcome
from metaopt.learners.experience import Experience, Features
from metaopt.learners.on_policy import OnPolicyConfig, OnPolicyLearner, OnPolicyState
from metaopt.learners.short_episodes import Limited
from metaopt.losses.returns import score_weights
from metaopt.types import Array, Environment, Idle, Key, Metrics, Params, Spec, State

# Each lies in (½, 1], so the step sizes sum to infinity and their squares do not. Their order
# makes each ratio of a slower step size to a faster one vanish (Assumption E.1).
DECAY_EXPONENTS = {"auxiliary": 0.6, "critic": 0.7, "policy": 0.8}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimescalesConfig(OnPolicyConfig):
    """The settings of the two learners whose convergence Patil et al. analyse.

    Attributes:
        decay_updates: At update i, a step size is its first value over (1 + i / `decay_updates`)^p,
            with p = 0.6 for the AIS loss, 0.7 for the critic and 0.8 for the actor.
    """

    decay_updates: float = 1000.0

    step_sizes: ClassVar[str] = "learning_rate decay_updates"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive(decay_updates=self.decay_updates)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradientConfig(TimescalesConfig):
    """REINFORCE, which has no critic. Training episodes end after `unroll_length` steps at most.

    Attributes:
        baseline: Subtract from each step's return its mean over the environments.
        log_partial_returns: Also log the return of an episode that lasts the whole rollout, unless
            the task runs on the host.
    """

    baseline: bool = False
    log_partial_returns: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.baseline and self.num_envs < 2:
            raise checks.UsageError("A baseline needs learner.num_envs of 2 or more.")

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        yield Idle("network.critic_memory", "this learner has no critic")
        if self.unroll_length >= spec.horizon:
            yield Idle("log_partial_returns", "learner.unroll_length covers a whole episode")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(TimescalesConfig):
    """The critic minimises the smooth L1 loss.

    Attributes:
        critic_learning_rate: The critic's first step size.
    """

    critic_learning_rate: float = 7e-4

    step_sizes: ClassVar[str] = "learning_rate critic_learning_rate decay_updates"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive(critic_learning_rate=self.critic_learning_rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneStepPerRollout(OnPolicyLearner[TimescalesConfig]):
    """One gradient step on each rollout, backpropagated through all of it."""

    def policy_loss(
        self, params: Params, features: Array, experience: Experience, acted: Features
    ) -> tuple[Array, Metrics]:
        raise NotImplementedError

    def first_rates(self) -> dict[str, float]:
        auxiliary = {"auxiliary": self.auxiliary.learning_rate} if self.auxiliary else {}
        return {"policy": self.config.learning_rate} | auxiliary

    def rates(self, update: Array) -> dict[str, Array]:
        age = 1 + jnp.float32(update) / self.config.decay_updates
        return {
            name: rate / age ** DECAY_EXPONENTS[name] for name, rate in self.first_rates().items()
        }

    def improve(
        self, key: Key, state: OnPolicyState, experience: Experience, features: Features
    ) -> tuple[Params, State, Metrics]:
        loss = functools.partial(self.policy_loss, experience=experience, acted=features)
        memory, rates = state.actors.memory, self.rates(state.update)
        return self.apply_gradients(
            loss, key, state, memory, Outcome.of(experience.transitions), rates
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradient(_OneStepPerRollout):
    """Section 4.2: Monte Carlo returns, on rollouts from fresh start states."""

    config: PolicyGradientConfig

    @functools.cached_property
    def training_env(self) -> Environment:
        length = self.config.unroll_length
        logged = self.config.log_partial_returns and not Capabilities(self.env).on_host
        if not logged or length >= self.env.spec.horizon:
            return self.env
        return Limited(self.env, length)

    @property
    def policy_groups(self) -> Mapping[str, tuple[str, ...]]:
        return {"policy": ("actor",)}

    def step(self, key: Key, state: OnPolicyState) -> tuple[OnPolicyState, Metrics]:
        start_key, key = jax.random.split(key)
        actors = self.fresh_actors(self.shards.own(start_key))
        return super().step(key, state._replace(actors=actors))

    def policy_loss(
        self, params: Params, features: Array, experience: Experience, acted: Features
    ) -> tuple[Array, Metrics]:
        transitions = experience.transitions
        reward = experience.reward + experience.discount * experience.forfeit
        weights = jax.vmap(score_weights, in_axes=(1, 1, None), out_axes=1)(
            reward, transitions.timestep.last, self.discount
        )
        if self.config.baseline:
            weights -= self.shards.mean(weights.mean(1, keepdims=True))
        decision = self.agent.decision(params, features)
        total = (weights * decision.log_prob(transitions.action)).sum()
        episodes = transitions.percept.first.sum().astype(total.dtype)
        return -total / episodes, {"entropy": decision.entropy().mean()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(_OneStepPerRollout):
    """Appendix E.1: the score is weighted by the TD error, and the critic's loss is smooth L1."""

    config: ActorCriticConfig

    @property
    def policy_groups(self) -> Mapping[str, tuple[str, ...]]:
        return {"policy": ("actor",), "critic": self.agent.critic_parts}

    def first_rates(self) -> dict[str, float]:
        return super().first_rates() | {"critic": self.config.critic_learning_rate}

    def policy_loss(
        self, params: Params, features: Array, experience: Experience, acted: Features
    ) -> tuple[Array, Metrics]:
        transitions = experience.transitions
        _, next_values = self.values(jax.lax.stop_gradient(params), experience, acted)
        target = experience.reward + experience.discount * next_values
        td_error = target - self.agent.value(params, features)
        value_loss = optax.huber_loss(td_error).mean()
        decision = self.agent.decision(params, features)
        gain = (jax.lax.stop_gradient(td_error) * decision.log_prob(transitions.action)).mean()
        return value_loss - gain, {"value_loss": value_loss, "entropy": decision.entropy().mean()}
