"""What PPO and the policy-gradient learners share: gathering experience, and one gradient step.

An update acts, scales the rewards, measures the auxiliary loss's errors on the fresh rollout, and
takes its gradient steps. It updates the observation normaliser last, so that learning sees the
inputs that acting saw. Unless `auxiliary.joint` is set, actor and critic get the features behind a
stop-gradient, and the auxiliary loss alone trains the memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from metaopt import rollout
from metaopt._utils import checks
from metaopt.agents.actor_critic import actor_critic
from metaopt.agents.network import NetworkAgent
from metaopt.learners.auxiliary import Auxiliary, Outcome, SeparatelyClipped
from metaopt.learners.base import BaseLearner, Discount, check_discount
from metaopt.learners.experience import Experience, Features, collect_features, episode_metrics
from metaopt.learners.optimiser import Optimiser, OptimiserConfig
from metaopt.learners.reward_scale import RewardScale
from metaopt.networks.config import NetworkConfig
from metaopt.networks.layers import ranked_like
from metaopt.types import Array, Box, Environment, Key, Memory, Metrics, Params, State

_SCALED_REWARD_LIMIT = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(OptimiserConfig):
    """How experience is gathered, and the policy's step size.

    Attributes:
        num_envs, unroll_length: The number of environments, and their steps in each update.
        discount: γ, or `task` for the task's own.
        scale_rewards: Divide rewards by the running standard deviation of the discounted return.
        clip_rewards: Clip scaled rewards at ±10. That undervalues rare, large rewards, so it is
            turned off except in a built-in experiment on its own task.
        learning_rate, max_gradient_norm: The step size, and the limit on the global norm of each
            gradient.
    """

    num_envs: int = 16
    unroll_length: int = 128
    discount: Discount = 0.99
    scale_rewards: bool = True
    clip_rewards: bool = True
    learning_rate: float = 3.5e-4
    max_gradient_norm: float = 0.5

    def __post_init__(self) -> None:
        checks.count(num_envs=self.num_envs, unroll_length=self.unroll_length)
        check_discount(self.discount)
        checks.positive(learning_rate=self.learning_rate, max_gradient_norm=self.max_gradient_norm)


class OnPolicyState(NamedTuple):
    params: Params
    optimiser: State
    actors: rollout.Actor
    scale: RewardScale
    update: Array


Config = TypeVar("Config", bound=OnPolicyConfig)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyLearner(BaseLearner[NetworkConfig, Config]):
    """Each update gathers a rollout and hands it to a subclass's `improve`."""

    auxiliary: Auxiliary | None = None

    def __post_init__(self) -> None:
        self.require_actions()
        self.shards.share("num_envs", self.config.num_envs)

    @functools.cached_property
    def agent(self) -> NetworkAgent:
        return actor_critic(self.env.spec, self.network)

    @property
    def discount(self) -> float:
        return self.discount_of(self.config.discount)

    @property
    def training_env(self) -> Environment:
        return self.env

    @property
    def steps_per_update(self) -> int:
        return self.config.num_envs * self.config.unroll_length

    @property
    def chunk_length(self) -> int:
        """The consecutive steps that `improve` replays from one stored memory."""
        return self.config.unroll_length

    @property
    def policy_groups(self) -> Mapping[str, tuple[str, ...]]:
        """The optimiser's groups beside `auxiliary`. Without that, `policy` gets the trunk."""
        raise NotImplementedError

    def improve(
        self, key: Key, state: OnPolicyState, experience: Experience, features: Features
    ) -> tuple[Params, State, Metrics]:
        """New parameters and optimiser state, from a rollout of `state.params`."""
        raise NotImplementedError

    @property
    def optimiser(self) -> Optimiser:
        groups = dict(self.policy_groups)
        if self.auxiliary:
            groups["auxiliary"] = ("trunk", "auxiliary")
        if not self.auxiliary or self._clips_separately:
            groups["policy"] += ("trunk",)
        return self.config.make_optimiser(groups, self.config.max_gradient_norm, 1e-5)

    @property
    def _clips_separately(self) -> bool:
        loss = self.auxiliary
        return isinstance(loss, SeparatelyClipped) and loss.joint and loss.separate_clipping

    def init(self, key: Key) -> OnPolicyState:
        params_key, auxiliary_key, actors_key = jax.random.split(key, 3)
        params = self.agent.init(params_key)
        if self.auxiliary:
            features = self.agent.features(params, self.agent.initial_memory())
            params["auxiliary"] = self.auxiliary.init(
                auxiliary_key, self.agent, self.agent.information_state(features)
            )
        actors = self.fresh_actors(self.shards.own(actors_key))
        scale = RewardScale.empty(actors)
        optimiser = self.optimiser.init(params)
        return OnPolicyState(params, optimiser, actors, scale, jnp.zeros((), jnp.int32))

    def fresh_actors(self, key: Key) -> rollout.Actor:
        size = self.shards.share("num_envs", self.config.num_envs)
        return rollout.start_batch(self.training_env, self.agent, key, size)

    def step(self, key: Key, state: OnPolicyState) -> tuple[OnPolicyState, Metrics]:
        return self.step_with_rollout(key, state)[:2]

    def step_with_rollout(
        self, key: Key, state: OnPolicyState
    ) -> tuple[OnPolicyState, Metrics, rollout.Transition]:
        """`step`, and the rollout that it learnt from."""
        act_key, held_out_key, improve_key = jax.random.split(self.shards.own(key), 3)
        actors, transitions, features = collect_features(
            self.training_env,
            self.agent,
            state.params,
            act_key,
            state.actors,
            self.config.unroll_length,
            self.chunk_length,
        )
        reward, scale = self._scale_rewards(state.scale, transitions)
        state = state._replace(scale=scale)
        experience = Experience.create(transitions, reward, self.discount, self.training_env.spec)

        # No gradient has seen this rollout yet, so these errors are held out.
        _, errors = self.auxiliary_loss(
            state.params, held_out_key, features.before, Outcome.of(transitions), scale
        )
        params, optimiser, metrics = self.improve(improve_key, state, experience, features)
        # Only now, so that learning sees the inputs that acting saw.
        params = self.agent.with_normaliser(
            params, transitions.percept.observation, self.shards.mean
        )
        state = OnPolicyState(params, optimiser, actors, scale, state.update + 1)
        return state, metrics | errors | self._acting_metrics(transitions), transitions

    def apply_gradients(
        self,
        policy_loss: Callable[[Params, Array], tuple[Array, Metrics]],
        key: Key,
        state: OnPolicyState,
        memory: Memory,
        outcome: Outcome,
        rates: Mapping[str, Array],
    ) -> tuple[Params, State, Metrics]:
        """One gradient step on sequences [time, batch] that began with `memory`.

        Args:
            policy_loss: The loss of actor and critic, from the parameters and the features.
        """

        def features_of(params: Params) -> Array:
            return self.agent.unroll(params, memory, outcome.percept)[1]

        def auxiliary_loss(params: Params, features: Array) -> tuple[Array, Metrics]:
            return self.auxiliary_loss(params, key, features, outcome, state.scale)

        def total_loss(params: Params) -> tuple[Array, Metrics]:
            features = features_of(params)
            auxiliary, _ = auxiliary_loss(params, features)
            loss, metrics = policy_loss(params, self._for_heads(features))
            return loss + auxiliary, metrics

        if self._clips_separately:
            (policy, metrics), (auxiliary, _) = _gradient_of_each(
                (policy_loss, auxiliary_loss), features_of, state.params
            )
            by_group = self.shards.mean(dict.fromkeys(rates, policy) | {"auxiliary": auxiliary})
        else:
            gradients, metrics = jax.grad(total_loss, has_aux=True)(state.params)
            by_group = dict.fromkeys(rates, self.shards.mean(gradients))
        step = self.optimiser.apply_gradients_by_group(
            state.params, by_group, state.optimiser, rates
        )
        norms = {f"{group}_gradient_norm": norm for group, norm in step.norms.items()}
        return step.params, step.state, metrics | norms

    def _acting_metrics(self, transitions: rollout.Transition) -> Metrics:
        metrics = episode_metrics(transitions)
        if isinstance(space := self.env.spec.action, Box):
            low, high = (ranked_like(transitions.action, jnp.float32(x)) for x in space.bounds)
            outside = (transitions.action < low) | (transitions.action > high)
            metrics["actions_clipped"] = outside.mean()
        return metrics

    def auxiliary_loss(
        self, params: Params, key: Key, features: Array, outcome: Outcome, scale: RewardScale
    ) -> tuple[Array, Metrics]:
        if not self.auxiliary:
            return jnp.zeros((), jnp.float32), {}
        features = self.agent.information_state(features)
        return self.auxiliary.loss(self.agent, params, key, features, outcome, scale.rewards)

    def _for_heads(self, features: Array) -> Array:
        """The features as actor and critic get them: Algorithm 1 stops their gradient here."""
        apart = self.auxiliary and not self.auxiliary.joint
        return self.agent.detached(features) if apart else features

    def values(
        self, params: Params, experience: Experience, features: Features
    ) -> tuple[Array, Array]:
        """The value before each step, and that of what truly followed it."""
        before, after = (self.agent.value(params, x) for x in (features.before, features.after))
        return before, experience.next_values(before, after)

    def _scale_rewards(
        self, scale: RewardScale, transitions: rollout.Transition
    ) -> tuple[Array, RewardScale]:
        reward = transitions.timestep.reward
        if not self.config.scale_rewards:
            return reward, scale
        scale = scale.updated(transitions, self.discount, self.shards)
        scaled = reward / scale.returns.std
        if self.config.clip_rewards:
            scaled = jnp.clip(scaled, -_SCALED_REWARD_LIMIT, _SCALED_REWARD_LIMIT)
        return scaled, scale


def _gradient_of_each(
    losses: tuple[Callable[[Params, Array], tuple[Array, Metrics]], ...],
    features_of: Callable[[Params], Array],
    params: Params,
) -> list[tuple[Params, Metrics]]:
    """Each loss's gradient and metrics, from one forward pass through the features."""
    features, pull_back = jax.vjp(features_of, params)
    found = []
    for loss in losses:
        (direct, by_features), metrics = jax.grad(loss, (0, 1), has_aux=True)(params, features)
        found.append((jax.tree.map(jnp.add, direct, *pull_back(by_features)), metrics))
    return found
