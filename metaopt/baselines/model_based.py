"""What PlaNet and Dreamer share: act from a world model's state, and fit the model to replay."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from metaopt import rollout
from metaopt._utils import checks
from metaopt.baselines.replay import MAX_CAPACITY, Record, Replay, records_per_env
from metaopt.baselines.world_model import Latent, RssmConfig, WorldModel, require_modellable
from metaopt.learners.base import BaseLearner
from metaopt.learners.experience import episode_metrics
from metaopt.learners.optimiser import ADAM, Optimiser, OptimiserConfig
from metaopt.rollout import select
from metaopt.types import Array, Average, Idle, Key, Metrics, Params, Percept, Policy, Spec, State

_CONTINUATION_WEIGHT = 10.0


class LatentMemory(NamedTuple):
    """What the agent keeps. The latent state moves only when a new choice is due.

    Attributes:
        action: The last one applied.
        held: For how many steps the last choice has been applied; 0 when a new one is due.
        earned: The sum of those steps' rewards.
    """

    latent: Latent
    action: Array
    held: Array
    earned: Array


class Choice(NamedTuple):
    """A decision whose randomness came from the key of `decide`, so it is a point mass on `drawn`.

    `best` is the action without that policy's noise.
    """

    best: Array
    drawn: Array

    def mode(self) -> Array:
        return self.best

    def sample(self, *, seed: Key) -> Array:
        return self.drawn

    def log_prob(self, action: Array) -> Array:
        return jnp.where((action == self.drawn).all(), 0.0, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class LatentAgent:
    """It meets the plain task step by step. A subclass says how to `choose`."""

    model: WorldModel

    def choose(self, params: Params, key: Key, latent: Latent) -> Choice:
        """Controls in [−1, 1], for one latent state."""
        raise NotImplementedError

    def init(self, key: Key) -> Params:
        return self.model.init(key)

    def initial_memory(self) -> LatentMemory:
        action = self.model.spec.action.zeros()
        held, earned = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
        return LatentMemory(self.model.initial_latent(), action, held, earned)

    def observe(
        self, params: Params, key: Key, memory: LatentMemory, percept: Percept
    ) -> LatentMemory:
        held = jnp.where(percept.first, 0, (memory.held + 1) % self.model.action_repeat)
        sequence = jax.tree.map(lambda x: jnp.asarray(x)[None], percept)
        latents, _ = self.model.filter(params, key, memory.latent, sequence)
        latent = select(held == 0, jax.tree.map(lambda x: x[0], latents), memory.latent)
        earned = jnp.where(held == 0, 0.0, memory.earned + percept.reward)
        return LatentMemory(latent, percept.action, held, earned)

    def decide(self, params: Params, key: Key, memory: LatentMemory) -> Choice:
        def choose(carry: tuple[Array, Key, Choice]) -> tuple[Array, Key, Choice]:
            _, key, _ = carry
            choice = jax.tree.map(self.model.to_action, self.choose(params, key, memory.latent))
            return jnp.zeros((), bool), jax.random.fold_in(key, 0), choice

        # Under vmap a cond would plan at every step; this loop runs once if any episode is due.
        # The key changes within it, or XLA would move the planning out as loop-invariant.
        holding = memory.held == 0, key, Choice(memory.action, memory.action)
        return jax.lax.while_loop(lambda carry: carry[0], choose, holding)[2]


@dataclasses.dataclass(frozen=True)
class Explorer:
    """`agent` as it gathers data.

    Attributes:
        noise: The standard deviation of Gaussian noise on each new control.
        at_random: Choose uniformly, and spend nothing on planning.
    """

    agent: LatentAgent
    noise: float | Array
    at_random: bool | Array

    def initial_memory(self) -> LatentMemory:
        return self.agent.initial_memory()

    def observe(
        self, params: Params, key: Key, memory: LatentMemory, percept: Percept
    ) -> LatentMemory:
        return self.agent.observe(params, key, memory, percept)

    def decide(self, params: Params, key: Key, memory: LatentMemory) -> Choice:
        model, (own_key, noise_key, random_key) = self.agent.model, jax.random.split(key, 3)
        asked = memory._replace(held=jnp.where(self.at_random, 1, memory.held))
        choice = self.agent.decide(params, own_key, asked)
        control = model.to_control(choice.drawn)
        noisy = control + self.noise * jax.random.normal(noise_key, control.shape, control.dtype)
        uniform = jax.random.uniform(random_key, control.shape, control.dtype, -1.0, 1.0)
        new = model.to_action(jnp.where(self.at_random, uniform, jnp.clip(noisy, -1.0, 1.0)))
        return choice._replace(drawn=jnp.where(memory.held == 0, new, memory.action))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelBasedConfig(OptimiserConfig):
    """An update gathers `num_envs` × `unroll_length` steps, then takes `gradient_steps`.

    The KL is free at each step in PlaNet, and on the batch's mean in Dreamer. The authors' KL
    settings were made for images, whose likelihood outweighs the KL far more than a short state
    vector's does, so our recipes leave none free. If a model predicts poorly, lower `kl_weight`
    first. The held action is part of the agent's memory, so a loaded policy meets the plain task
    one step at a time. A new run turns `episodes_end_early` on where the task can terminate.

    Attributes:
        num_envs, unroll_length, gradient_steps: An update plays this many environments for this
            many steps, then takes the gradient steps.
        action_repeat: The steps for which each action is held. `steps` counts them all.
        prefill, exploration_noise: The random steps before learning, and the later noise on actions
            scaled to ±1.
        capacity, episodes_end_early: The most entries in the replay buffer, and whether it makes
            room for short episodes.
        batch_size, batch_length: The sequences in a batch, and the held actions in each.
        free_nats, kl_weight, reward_weight: The KL divergence that costs nothing, and the weights
            of the rest and of the reward's likelihood.
        learning_rate, max_gradient_norm, adam_epsilon: The world model's optimiser.
    """

    num_envs: int = 1
    unroll_length: int = 1000
    gradient_steps: int = 100
    action_repeat: int = 2
    prefill: int = 5000
    exploration_noise: float = 0.3
    capacity: int = 1_000_000
    episodes_end_early: bool = False
    batch_size: int = 50
    batch_length: int = 50
    free_nats: float = 3.0
    kl_weight: float = 1.0
    reward_weight: float = 1.0
    learning_rate: float = 6e-4
    max_gradient_norm: float = 100.0
    adam_epsilon: float = 1e-7

    def __post_init__(self) -> None:
        checks.count(
            num_envs=self.num_envs,
            unroll_length=self.unroll_length,
            gradient_steps=self.gradient_steps,
            action_repeat=self.action_repeat,
            prefill=self.prefill,
            batch_size=self.batch_size,
        )
        checks.count(2, batch_length=self.batch_length)
        checks.count(self.num_envs * self.batch_length, MAX_CAPACITY, capacity=self.capacity)
        checks.non_negative(
            exploration_noise=self.exploration_noise,
            free_nats=self.free_nats,
            kl_weight=self.kl_weight,
        )
        checks.positive(
            reward_weight=self.reward_weight,
            learning_rate=self.learning_rate,
            max_gradient_norm=self.max_gradient_norm,
            adam_epsilon=self.adam_epsilon,
        )
        needed = self.num_envs * self.batch_length * self.action_repeat
        if self.prefill < needed:
            raise checks.UsageError(
                f"prefill ({self.prefill}) must give each environment a whole sequence: at least "
                f"num_envs × batch_length × action_repeat ({needed})."
            )

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        if self.optimiser != ADAM:
            yield Idle("adam_epsilon", "learner.optimiser is not adam", "learner.optimiser")

    def check_steps(self, steps: int) -> None:
        update = self.num_envs * self.unroll_length
        needed = -(-self.prefill // update) * update
        if steps < needed:
            raise checks.UsageError(
                f"steps ({steps:,}) ends the run within its prefill, before anything is learnt. "
                f"Set steps to at least {needed:,}, or lower learner.prefill ({self.prefill:,}), "
                f"which is rounded up to whole updates of {update:,} steps."
            )


class ModelBasedState(NamedTuple):
    params: Params
    optimiser: State
    actors: rollout.Actor
    replay: Replay
    update: Array


Config = TypeVar("Config", bound=ModelBasedConfig)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelBasedLearner(BaseLearner[RssmConfig, Config]):
    """A subclass gives the `agent`, and may add to `loss` and `rates`.

    Each shard has environments and a replay buffer of its own.
    """

    def __post_init__(self) -> None:
        self.require_actions()
        self.shards.share("num_envs", self.config.num_envs)
        self.shards.share("batch_size", self.config.batch_size)
        require_modellable(self.env.spec)

    @property
    def agent(self) -> LatentAgent:
        raise NotImplementedError

    @property
    def model(self) -> WorldModel:
        return WorldModel(self.env.spec, self.network, self.config.action_repeat)

    @property
    def rates(self) -> Mapping[str, float]:
        """The step size of each part of the parameters that learns."""
        return {"model": self.config.learning_rate}

    @property
    def steps_per_update(self) -> int:
        return self.config.num_envs * self.config.unroll_length

    @property
    def _optimiser(self) -> Optimiser:
        groups = {name: (name,) for name in self.rates}
        config = self.config
        return config.make_optimiser(groups, config.max_gradient_norm, config.adam_epsilon)

    def init(self, key: Key) -> ModelBasedState:
        config, spec = self.config, self.env.spec
        params_key, actors_key = jax.random.split(key)
        params = self.agent.init(params_key)
        envs = self.shards.share("num_envs", config.num_envs)
        actors = rollout.start_batch(self.env, self.agent, self.shards.own(actors_key), envs)
        steps = self.updates * config.unroll_length
        size = records_per_env(
            spec,
            config.capacity,
            config.num_envs,
            steps,
            config.action_repeat,
            config.episodes_end_early,
        )
        replay, update = Replay.empty(spec, envs, size), jnp.zeros((), jnp.int32)
        return ModelBasedState(params, self._optimiser.init(params), actors, replay, update)

    def step(self, key: Key, state: ModelBasedState) -> tuple[ModelBasedState, Metrics]:
        config = self.config
        act_key, learn_key = jax.random.split(self.shards.own(key))
        prefill_updates = -(-config.prefill // self.steps_per_update)
        explorer = Explorer(self.agent, config.exploration_noise, state.update < prefill_updates)
        actors, steps = rollout.collect(
            self.env, Policy(explorer, state.params), act_key, state.actors, config.unroll_length
        )
        closes = steps.memory.held == config.action_repeat - 1
        replay = state.replay.with_rollout(steps, steps.memory.earned, closes)
        params = self.model.with_normaliser(state.params, steps.next_percept, self.shards.mean)

        update = state.update + 1
        count = jnp.where(update < prefill_updates, 0, config.gradient_steps)
        params, optimiser, metrics = self._learn(learn_key, params, state.optimiser, replay, count)
        state = ModelBasedState(params, optimiser, actors, replay, update)
        return state, episode_metrics(steps) | metrics

    def _learn(
        self, key: Key, params: Params, optimiser: State, replay: Replay, count: Array
    ) -> tuple[Params, State, Metrics]:
        size = self.shards.share("batch_size", self.config.batch_size)

        @jax.jit  # So that finding the metrics' shapes does not trace the loss twice.
        def gradient(key: Key, params: Params, replay: Replay) -> tuple[Params, Metrics]:
            batch_key, loss_key = jax.random.split(key)
            batch = replay.sequences(batch_key, size, self.config.batch_length)
            return jax.grad(self.loss, has_aux=True)(params, loss_key, batch)

        def gradient_step(index: Array, carry: tuple) -> tuple:
            params, optimiser, totals = carry
            gradients, metrics = gradient(jax.random.fold_in(key, index), params, replay)
            gradients = self.shards.mean(gradients)
            params, optimiser = self._optimiser.apply_gradients(
                params, gradients, optimiser, self.rates
            )
            return params, optimiser, jax.tree.map(jnp.add, totals, metrics)

        totals = optax.tree.zeros_like(gradient.eval_shape(key, params, replay)[1])
        params, optimiser, totals = jax.lax.fori_loop(
            0, count, gradient_step, (params, optimiser, totals)
        )
        return params, optimiser, {name: Average(total, count) for name, total in totals.items()}

    def loss(self, params: Params, key: Key, batch: Record) -> tuple[Array, Metrics]:
        return self.model_loss(params, key, batch)[:2]

    def kl_beyond_free_nats(self, kl: Array) -> Array:
        """PlaNet's rule: each step's KL is free up to `free_nats`."""
        return jnp.maximum(kl, self.config.free_nats).mean()

    def model_loss(self, params: Params, key: Key, batch: Record) -> tuple[Array, Metrics, Latent]:
        """The negative variational bound per step, and the latent states [time, batch].

        Observation and reward are Gaussians of unit variance, in the model's units.
        """
        model, config, percepts = self.model, self.config, batch.percept
        start = model.initial_latent(percepts.first.shape[1])
        latents, posterior = model.filter(params, key, start, percepts)
        kl = posterior.kl(model.apply(params, "prior", latents.deterministic))
        observation = model.encode_observation(params, percepts.observation)
        observation_loss = optax.l2_loss(model.apply(params, "observation", latents), observation)
        reward = model.encode_reward(params, percepts.reward)
        reward_loss = optax.l2_loss(model.apply(params, "reward", latents), reward)
        metrics: dict[str, Array] = {
            "observation_loss": observation_loss.sum(-1).mean(),
            "reward_loss": jnp.where(percepts.first, 0.0, reward_loss).mean(),  # None led there.
            "kl": kl.mean(),
        }
        loss = (
            metrics["observation_loss"]
            + config.reward_weight * metrics["reward_loss"]
            + config.kl_weight * self.kl_beyond_free_nats(kl)
        )
        if self.network.continuation:
            logits = model.apply(params, "continuation", latents)
            missed = optax.sigmoid_binary_cross_entropy(logits, ~batch.terminated).mean()
            loss, metrics["continuation_loss"] = loss + _CONTINUATION_WEIGHT * missed, missed
        return loss, dict(metrics), latents
