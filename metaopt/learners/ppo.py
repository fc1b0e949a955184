"""PPO, for feed-forward and recurrent networks, with or without an auxiliary loss."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks, lazy
from metaopt.capabilities import Capabilities
from metaopt.learners.auxiliary import Outcome
from metaopt.learners.experience import Experience, Features, cut_into_chunks
from metaopt.learners.on_policy import OnPolicyConfig, OnPolicyLearner, OnPolicyState
from metaopt.learners.optimiser import Schedule, annealed, interpolated
from metaopt.learners.short_episodes import Limited
from metaopt.losses.returns import Targets, gae
from metaopt.types import (
    Array,
    Environment,
    Idle,
    Key,
    Memory,
    Metrics,
    Params,
    Spec,
    State,
)

Learnt = tuple[Params, State]  # The parameters, and the optimiser's state.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PpoConfig(OnPolicyConfig):
    """The defaults are Table 1 of Patil et al.

    A minibatch is made of whole chunks. Under `chunk_length="episode"`, `unroll_length` is rounded
    up to whole chunks and `minibatch_size` down. Where episodes end early, a chunk holds several.

    Attributes:
        epochs, minibatch_size: The passes over each batch, and the steps in a minibatch.
        chunk_length: The number of steps that gradients flow back through, from a memory stored
            while acting. `episode` is the horizon.
        schedule: The course of the step sizes, an auxiliary loss's included.
        gae_lambda, clip: The λ of generalised advantage estimation, and the clipping range.
        value_cost, entropy_cost: The weights of half the squared value error and of the entropy
            bonus.
        final_entropy_cost: Move `entropy_cost` linearly to this value.
        target_kl: Skip an update's remaining epochs once the KL divergence from the acting policy
            exceeds this.
        episode_limit: Truncate training episodes after this many steps. Scores still use the whole
            horizon.
    """

    epochs: int = 12
    minibatch_size: int = 512
    chunk_length: int | Literal["episode"] = 16
    schedule: Schedule = "constant"
    gae_lambda: float = 0.95
    clip: float = 0.2
    value_cost: float = 0.5
    entropy_cost: float = 0.0
    final_entropy_cost: float | None = None
    target_kl: float | None = None
    episode_limit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(epochs=self.epochs, minibatch_size=self.minibatch_size)
        checks.fraction(gae_lambda=self.gae_lambda)
        checks.positive(clip=self.clip)
        checks.non_negative(value_cost=self.value_cost, entropy_cost=self.entropy_cost)
        if self.final_entropy_cost is not None:
            checks.non_negative(final_entropy_cost=self.final_entropy_cost)
        if self.target_kl is not None:
            checks.positive(target_kl=self.target_kl)
        if self.episode_limit is not None:
            checks.count(episode_limit=self.episode_limit)
        if self.chunk_length != "episode":
            self._check_chunks(self.chunk_length)

    def _check_chunks(self, chunk: int) -> None:
        checks.count(chunk_length=chunk)
        rollout = self.num_envs * self.unroll_length
        for whole, size, part, part_size in (
            ("unroll_length", self.unroll_length, "chunk_length", chunk),
            ("minibatch_size", self.minibatch_size, "chunk_length", chunk),
            ("num_envs × unroll_length", rollout, "minibatch_size", self.minibatch_size),
        ):
            if size % part_size:
                raise checks.UsageError(
                    f"{whole} ({size}) must be a multiple of {part} ({part_size})."
                )

    def for_horizon(self, horizon: int) -> Self:
        """These settings with a number as `chunk_length`."""
        if self.chunk_length != "episode":
            return self
        episodes = -(-self.unroll_length // horizon)
        chunks, wanted = self.num_envs * episodes, max(1, self.minibatch_size // horizon)
        together = max(count for count in range(1, wanted + 1) if chunks % count == 0)
        return dataclasses.replace(
            self,
            chunk_length=horizon,
            unroll_length=episodes * horizon,
            minibatch_size=together * horizon,
        )

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        if self.unroll_length == 1:
            yield Idle("gae_lambda", "learner.unroll_length is 1")
        if self.epochs == 1:
            yield Idle("target_kl", "learner.epochs is 1, so there is no later epoch to skip")
        if self.epochs == 1 and self.minibatch_size == self.num_envs * self.unroll_length:
            yield Idle(
                "clip", "each rollout gets one gradient step, at which the policy has not moved"
            )


class Steps(NamedTuple):
    """What the loss needs of each step: [chunk_length, chunks]."""

    outcome: Outcome
    action: Array
    log_prob: Array
    targets: Targets


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ppo(OnPolicyLearner[PpoConfig]):
    def __post_init__(self) -> None:
        object.__setattr__(self, "config", self.config.for_horizon(self.training_env.spec.horizon))
        super().__post_init__()
        chunks = self.config.minibatch_size // self.chunk_length
        self.shards.share("minibatch_size / chunk_length", chunks)

    @property
    def chunk_length(self) -> int:
        return int(self.config.chunk_length)

    @functools.cached_property
    def training_env(self) -> Environment:
        limit = self.config.episode_limit
        if limit is None or limit >= self.env.spec.horizon:
            return self.env
        if Capabilities(self.env).on_host:
            raise checks.UsageError("This task keeps its own time: set env.horizon instead.")
        return Limited(self.env, limit)

    @property
    def policy_groups(self) -> Mapping[str, tuple[str, ...]]:
        return {"policy": ("actor", *self.agent.critic_parts)}

    def improve(
        self, key: Key, state: OnPolicyState, experience: Experience, features: Features
    ) -> tuple[Params, State, Metrics]:
        config, progress = self.config, self.progress(state)
        memories, steps = self._chunks(state.params, experience, features)
        factor = annealed(config.schedule, progress)
        rates = {"policy": factor * config.learning_rate}
        if self.auxiliary:
            rates["auxiliary"] = factor * self.auxiliary.learning_rate
        entropy_cost = interpolated(config.entropy_cost, config.final_entropy_cost, progress)

        def learn(carry: Learnt, draw: tuple[Key, Array]) -> tuple[Learnt, Metrics]:
            key, chosen = draw
            memory = jax.tree.map(lambda x: x[chosen], memories)
            minibatch = jax.tree.map(lambda x: x[:, chosen], steps)
            loss = functools.partial(self.loss, steps=minibatch, entropy_cost=entropy_cost)
            now = state._replace(params=carry[0], optimiser=carry[1])
            params, optimiser, metrics = self.apply_gradients(
                loss, key, now, memory, minibatch.outcome, rates
            )
            return (params, optimiser), metrics

        def learn_in_turn(carry: Learnt, draws: tuple[Key, Array]) -> tuple[Learnt, Metrics]:
            carry, metrics = jax.lax.scan(learn, carry, draws)
            return carry, jax.tree.map(jnp.mean, metrics)

        learnt = state.params, state.optimiser
        draws = self._minibatches(key, chunks=steps.log_prob.shape[1])
        if config.target_kl is None:
            learnt, metrics = learn_in_turn(learnt, draws)
        else:
            learnt, metrics = self._until_target_kl(learn_in_turn, learnt, draws)
        return *learnt, metrics

    def _minibatches(self, key: Key, chunks: int) -> tuple[Key, Array]:
        """For every minibatch of every epoch, a key and the numbers of its chunks."""
        config, (order_key, loss_key) = self.config, jax.random.split(key)
        numbers = jnp.tile(jnp.arange(chunks), (config.epochs, 1))
        order = jax.random.permutation(order_key, numbers, axis=1, independent=True)
        size = config.minibatch_size // self.chunk_length // self.shards.count
        minibatches = order.reshape(-1, size)
        return jax.random.split(loss_key, len(minibatches)), minibatches

    def _until_target_kl(
        self, run_epoch: Callable, learnt: Learnt, draws: tuple[Key, Array]
    ) -> tuple[Learnt, Metrics]:
        """Run epochs until the policy has moved by `target_kl`, or all of them have run."""
        epochs = self.config.epochs
        draws = jax.tree.map(lambda x: x.reshape(epochs, -1, *x.shape[1:]), draws)

        @jax.jit  # So that finding the metrics' shapes does not trace the loss twice.
        def numbered(learnt: Learnt, number: Array) -> tuple[Learnt, Metrics]:
            return run_epoch(learnt, jax.tree.map(lambda x: x[number], draws))

        def advance(carry: tuple) -> tuple:
            learnt, done, _, totals = carry
            learnt, metrics = numbered(learnt, done)
            near = self.shards.mean(metrics["approx_kl"]) <= self.config.target_kl
            totals = jax.tree.map(jnp.add, totals, metrics)
            return learnt, done + 1, near & (done + 1 < epochs), totals

        none = jnp.zeros((), jnp.int32)
        totals = optax.tree.zeros_like(numbered.eval_shape(learnt, none)[1])
        learnt, done, _, totals = jax.lax.while_loop(
            lambda carry: carry[2], advance, (learnt, none, jnp.array(True), totals)
        )
        means = {name: total / done.astype(total.dtype) for name, total in totals.items()}
        return learnt, means | {"epochs": done}

    def _chunks(
        self, params: Params, experience: Experience, features: Features
    ) -> tuple[Memory, Steps]:
        transitions, length = experience.transitions, self.chunk_length
        targets = jax.vmap(gae, in_axes=(1, 1, 1, 1, 1, None), out_axes=1)(
            *self.values(params, experience, features),
            experience.reward,
            experience.discount,
            transitions.timestep.last,
            self.config.gae_lambda,
        )
        steps = Steps(Outcome.of(transitions), transitions.action, transitions.log_prob, targets)
        memories = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), features.memories)
        return memories, jax.tree.map(lambda x: cut_into_chunks(x, length), steps)

    def loss(
        self, params: Params, features: Array, steps: Steps, entropy_cost: Array | float
    ) -> tuple[Array, Metrics]:
        """The clipped surrogate objective, the value error and the entropy bonus of a minibatch."""
        config = self.config
        decision, values = self.agent.decision(params, features), self.agent.value(params, features)
        log_ratio = decision.log_prob(steps.action) - steps.log_prob
        ratio = jnp.exp(log_ratio)
        advantage = steps.targets.advantage - self.shards.mean(steps.targets.advantage.mean())
        advantage /= jnp.sqrt(self.shards.mean(jnp.square(advantage).mean())) + 1e-8
        policy_loss = lazy.rlax.clipped_surrogate_pg_loss(
            ratio.ravel(), advantage.ravel(), config.clip
        )
        value_loss = 0.5 * jnp.square(values - steps.targets.value).mean()
        entropy = decision.entropy().mean()

        loss = policy_loss + config.value_cost * value_loss - entropy_cost * entropy
        return loss, {
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clipped": (jnp.abs(ratio - 1) > config.clip).mean(),
        }
