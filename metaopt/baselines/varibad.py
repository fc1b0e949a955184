"""VariBAD (Zintgraf et al. 2020): PPO on the posterior of a variational autoencoder over tasks."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.agents.inputs import Moments, as_vector, size_of
from metaopt.agents.network import NetworkAgent
from metaopt.baselines.replay import MAX_CAPACITY, Replay, records_per_env
from metaopt.baselines.world_model import Gaussian
from metaopt.learners.base import BaseLearner
from metaopt.learners.on_policy import OnPolicyState
from metaopt.learners.optimiser import Optimiser, annealed
from metaopt.learners.ppo import Ppo, PpoConfig
from metaopt.networks.config import NetworkConfig
from metaopt.networks.layers import Mlp
from metaopt.networks.memories import MemoryModule
from metaopt.networks.recurrent import Gru
from metaopt.networks.trunk import Trunk
from metaopt.types import Array, BaseConfig, Box, Idle, Key, Metrics, Params, Percept, Spec, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaribadNetwork(BaseConfig):
    """The defaults are the authors' for MuJoCo.

    Attributes:
        width, latent: The sizes of the encoder's GRU and of the task variable.
        embedding, decoder_width: The sizes of the state's embedding and of each decoder's first
            layer.
        head_layers, head_width: The hidden layers that the actor and the critic each have.
        normalise_observations: Standardise observations.
    """

    width: int = 128
    latent: int = 5
    embedding: int = 32
    decoder_width: int = 64
    head_layers: int = 2
    head_width: int = 128
    normalise_observations: bool = True

    def __post_init__(self) -> None:
        checks.count(1, 8192, latent=self.latent)
        checks.count(2, 8192, embedding=self.embedding, decoder_width=self.decoder_width)
        checks.count(1, 8192, width=self.width, head_width=self.head_width)
        checks.count(0, 64, head_layers=self.head_layers)

    @property
    def policy(self) -> NetworkConfig:
        """The inputs and the heads, as PPO's agent takes them."""
        return NetworkConfig(
            memory="gru",
            width=self.width,
            head_layers=self.head_layers,
            head_width=self.head_width,
            activation="tanh",
            initialiser="orthogonal",
            sees_action=True,
            sees_reward=True,
            normalise_observations=self.normalise_observations,
        )

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        if self.head_layers == 0:
            yield Idle("head_width", "network.head_layers is 0")
        if not spec.shows_observations or not isinstance(spec.observation, Box):
            yield Idle("normalise_observations", "it applies only to continuous observations")


class TaskMemory(NamedTuple):
    hidden: Array
    observation: Array


class TaskEncoder(MemoryModule):
    """q(m | history), from inputs that are the observation, action and reward side by side.

    It reads out the observation and the posterior's mean and standard deviation, and lets no
    gradient back through them.
    """

    observation_size: int
    latent: int
    embedding: int

    def setup(self) -> None:
        half = self.embedding // 2
        state = self.embedding if self.observation_size else 0
        self.embed_observation = Mlp(int(state > 0), state)
        self.embed_action, self.embed_reward = Mlp(1, half), Mlp(1, half)
        self.cell = Gru(state + 2 * half, self.width, "orthogonal")
        self.head = nn.Dense(2 * self.latent)

    @nn.nowrap
    def initial(self) -> TaskMemory:
        return TaskMemory(*(jnp.zeros(n, jnp.float32) for n in (self.width, self.observation_size)))

    def _embed(self, x: Array) -> tuple[Array, Array]:
        observation, action, reward = jnp.split(x, [self.observation_size, self.inputs - 1], -1)
        embeddings = [
            self.embed_observation(observation),
            self.embed_action(action),
            self.embed_reward(reward),
        ]
        return jnp.concatenate(embeddings, axis=-1), observation

    def update(self, memory: TaskMemory, x: Array) -> TaskMemory:
        embedded, observation = self._embed(x)
        return TaskMemory(self.cell.update(memory.hidden, embedded), observation)

    def posterior(self, hidden: Array) -> Gaussian:
        mean, log_variance = jnp.split(self.head(hidden), 2, axis=-1)
        return Gaussian(mean, jnp.exp(0.5 * log_variance))

    def read(self, memory: TaskMemory) -> Array:
        features = jnp.concatenate([memory.observation, *self.posterior(memory.hidden)], axis=-1)
        return jax.lax.stop_gradient(features)

    def posteriors(self, x: Array) -> Gaussian:
        """After each input of episodes [time, batch] that start with the sequence."""
        empty = jnp.zeros((x.shape[1], self.width), jnp.float32)
        return self.posterior(self.cell.unroll(empty, self._embed(x)[0], None)[1])


class TaskDecoders(nn.Module):
    """The means of p(r | s, a, s′; m) and p(s′ | s, a; m). Leading axes broadcast."""

    width: int

    @nn.compact
    def __call__(
        self, task: Array, observation: Array, action: Array, following: Array
    ) -> tuple[Array, Array]:
        def decode(name: str, outputs: int, *step: Array) -> Array:
            # A sum of two projections, so that tasks × steps are paired only after them.
            from_task = nn.Dense(self.width, name=f"{name}_task")(task)
            from_step = nn.Dense(self.width, use_bias=False, name=f"{name}_step")
            paired = jnp.broadcast_arrays(from_task, from_step(jnp.concatenate(step, axis=-1)))
            hidden = nn.relu(paired[0] + paired[1])
            return Mlp(1, self.width // 2, outputs=outputs, name=name)(hidden)

        reward = decode("reward", 1, observation, action, following)[..., 0]
        if not following.shape[-1]:  # A bandit has no state.
            return reward, jnp.zeros((*reward.shape, 0), reward.dtype)
        return reward, decode("state", following.shape[-1], observation, action)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaribadAgent(NetworkAgent):
    """Its `trunk` is the encoder, which no gradient of actor or critic reaches.

    `config` is `network.policy`. The parameters also hold the `decoders`.
    """

    network: VaribadNetwork

    def _make_trunk(self) -> Trunk:
        encoder = TaskEncoder(
            self._input_size,
            self.network.width,
            size_of(self.spec.observation),
            self.network.latent,
            self.network.embedding,
        )
        return Trunk(Mlp(0, 0), encoder, Mlp(0, 0))

    def init(self, key: Key) -> Params:
        own_key, decoders_key = jax.random.split(key)
        state, action = (as_vector(s, s.zeros()) for s in (self.spec.observation, self.spec.action))
        decoders = TaskDecoders(self.network.decoder_width).init(
            decoders_key, jnp.zeros(self.network.latent, jnp.float32), state, action, state
        )
        return super().init(own_key) | {"decoders": decoders}

    def posterior(self, params: Params, memory: TaskMemory) -> Gaussian:
        """The belief about the task that a memory holds."""
        return self._encode(params, TaskEncoder.posterior, memory.hidden)

    def posteriors(self, params: Params, percepts: Percept) -> Gaussian:
        """The belief after each percept of episodes [time, batch], from their openings."""
        return self._encode(params, TaskEncoder.posteriors, self._inputs(params, percepts))

    def decode(
        self, params: Params, task: Array, observation: Array, outcome: Percept
    ) -> tuple[Array, Array]:
        """The standardised reward and next observation that `task` predicts for a step."""
        return TaskDecoders(self.network.decoder_width).apply(  # type: ignore[return-value]
            params["decoders"],
            task,
            self.encode_observation(params, observation),
            as_vector(self.spec.action, outcome.action),
            self.encode_observation(params, outcome.observation),
        )

    def _encode(self, params: Params, method: Callable, inputs: Array) -> Gaussian:
        return self._trunk.apply(  # type: ignore[return-value]
            params["trunk"], method=lambda trunk: method(trunk.memory, inputs)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class VaribadConfig(PpoConfig):
    """PPO's settings, and the autoencoder's. `schedule` applies to both step sizes.

    Attributes:
        vae_learning_rate, vae_max_gradient_norm: The autoencoder's optimiser.
        vae_steps, vae_batch_size: Its gradient steps in each update, and the replayed episodes in
            each.
        elbo_terms, decoded_steps: The most posteriors of an episode that are trained, and the most
            steps that each decodes.
        kl_weight, reward_weight, state_weight: The weights of the KL divergence and of the two
            decoders' summed squared errors.
        capacity, episodes_end_early: The most entries in the replay buffer, and whether it makes
            room for short episodes.
    """

    chunk_length: int = 1
    vae_learning_rate: float = 1e-3
    vae_max_gradient_norm: float = 1.0
    vae_steps: int = 1
    vae_batch_size: int = 10
    elbo_terms: int = 50
    decoded_steps: int = 50
    kl_weight: float = 0.1
    reward_weight: float = 1.0
    state_weight: float = 1.0
    capacity: int = 1_000_000
    episodes_end_early: bool = False

    step_sizes: ClassVar[str] = "learning_rate vae_learning_rate schedule"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.episode_limit is not None:
            raise checks.UsageError("episode_limit cannot be set: VariBAD decodes whole episodes.")
        checks.positive(
            vae_learning_rate=self.vae_learning_rate,
            vae_max_gradient_norm=self.vae_max_gradient_norm,
        )
        checks.count(
            vae_steps=self.vae_steps,
            vae_batch_size=self.vae_batch_size,
            elbo_terms=self.elbo_terms,
            decoded_steps=self.decoded_steps,
        )
        checks.non_negative(
            kl_weight=self.kl_weight,
            reward_weight=self.reward_weight,
            state_weight=self.state_weight,
        )
        checks.count(1, MAX_CAPACITY, capacity=self.capacity)

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        if not spec.shows_observations:
            yield Idle("state_weight", "this task has no observation to decode")


class VaribadState(NamedTuple):
    ppo: OnPolicyState
    optimiser: State
    replay: Replay


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PosteriorPpo(Ppo):
    """PPO that trains the actor and critic of a given agent, and leaves its trunk alone."""

    given: VaribadAgent

    @functools.cached_property
    def agent(self) -> VaribadAgent:
        return self.given

    @property
    def optimiser(self) -> Optimiser:
        return dataclasses.replace(super().optimiser, groups=self.policy_groups)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Varibad(BaseLearner[VaribadNetwork, VaribadConfig]):
    """Each update is one of PPO, then `vae_steps` of the autoencoder. An episode is a task."""

    _ppo: Ppo = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.env.spec.hides_reward:
            raise checks.UsageError("VariBAD infers the task from rewards, which this one hides.")
        ppo = _PosteriorPpo(
            env=self.env,
            network=self.agent.config,
            config=self.config,
            steps=self.steps,
            shards=self.shards,
            given=self.agent,
        )
        object.__setattr__(self, "_ppo", ppo)
        self.shards.share("vae_batch_size", self.config.vae_batch_size)
        needed = self.config.num_envs * (self.env.spec.horizon + 1)
        if self.config.capacity < needed:
            raise checks.UsageError(
                f"learner.capacity ({self.config.capacity:,}) must hold a whole episode of each "
                f"environment: at least num_envs × (horizon + 1) = {needed:,}."
            )

    @functools.cached_property
    def agent(self) -> VaribadAgent:
        return VaribadAgent(self.env.spec, self.network.policy, network=self.network)

    @property
    def _optimiser(self) -> Optimiser:
        groups = {"vae": ("trunk", "decoders")}
        return self.config.make_optimiser(groups, self.config.vae_max_gradient_norm)

    @property
    def steps_per_update(self) -> int:
        return self._ppo.steps_per_update

    def params(self, state: VaribadState) -> Params:
        return state.ppo.params

    def init(self, key: Key) -> VaribadState:
        config, spec, ppo = self.config, self.env.spec, self._ppo.init(key)
        steps = self.updates * config.unroll_length
        size = records_per_env(
            spec, config.capacity, config.num_envs, steps, ends_early=config.episodes_end_early
        )
        envs = self.shards.share("num_envs", config.num_envs)
        replay = Replay.empty(spec, envs, max(size, spec.horizon + 1))
        return VaribadState(ppo, self._optimiser.init(ppo.params), replay)

    def step(self, key: Key, state: VaribadState) -> tuple[VaribadState, Metrics]:
        config, (ppo_key, vae_key) = self.config, jax.random.split(key)
        ppo, metrics, transitions = self._ppo.step_with_rollout(ppo_key, state.ppo)
        replay = state.replay.with_rollout(transitions)
        rates = {
            "vae": config.vae_learning_rate * annealed(config.schedule, self.progress(state.ppo))
        }
        size = self.shards.share("vae_batch_size", config.vae_batch_size)

        def gradient_step(carry: tuple[Params, State], keys: Key) -> tuple[tuple, Metrics]:
            params, optimiser = carry
            records, within = replay.episodes(keys[0], size, self.env.spec.horizon + 1)
            gradients, metrics = jax.grad(self.loss, has_aux=True)(
                params, keys[1], records.percept, within, ppo.scale.rewards
            )
            gradients = self.shards.mean(gradients)
            return self._optimiser.apply_gradients(params, gradients, optimiser, rates), metrics

        keys = jax.random.split(self.shards.own(vae_key), (config.vae_steps, 2))
        (params, optimiser), errors = jax.lax.scan(
            gradient_step, (ppo.params, state.optimiser), keys
        )
        state = VaribadState(ppo._replace(params=params), optimiser, replay)
        return state, metrics | jax.tree.map(jnp.mean, errors)

    def loss(
        self, params: Params, key: Key, percepts: Percept, within: Array, rewards: Moments
    ) -> tuple[Array, Metrics]:
        """−ELBO_t, averaged over t and over episodes [time, batch], with `within` as their mask.

        The posterior at t decodes the whole episode, and its prior is the posterior at t − 1.
        """
        config, agent = self.config, self.agent
        terms_key, steps_key, task_key = jax.random.split(key, 3)
        time, batch = within.shape
        lengths, episodes = within.sum(0), jnp.arange(batch)

        posteriors = agent.posteriors(params, percepts)
        standard = Gaussian(jnp.zeros_like(posteriors.mean[:1]), jnp.ones_like(posteriors.std[:1]))
        priors = jax.tree.map(lambda a, b: jnp.concatenate([a, b[:-1]]), standard, posteriors)
        kl = posteriors.kl(priors).mean(0, where=within).mean()

        terms = _stratified(terms_key, min(config.elbo_terms, time), lengths)
        tasks = jax.tree.map(lambda x: x[terms, episodes], posteriors).draw(task_key)
        steps = _stratified(steps_key, min(config.decoded_steps, time - 1), lengths - 1)
        outcome = jax.tree.map(lambda x: x[steps + 1, episodes], percepts)
        reward, state = agent.decode(
            params, tasks[:, None], percepts.observation[steps, episodes], outcome
        )
        following = agent.encode_observation(params, outcome.observation)
        state_errors = jnp.square(state - following[None])
        reward_errors = jnp.square(reward - (outcome.reward[None] - rewards.mean) / rewards.std)
        # The authors sum the sampled terms, and do not scale them up to the whole episode.
        summed = jnp.minimum(lengths - 1, config.decoded_steps).astype(reward.dtype)[None, None]
        reward_loss = (reward_errors * summed).mean()
        state_loss = (state_errors.sum(-1) / max(state.shape[-1], 1) * summed).mean()
        loss = config.reward_weight * reward_loss + config.state_weight * state_loss
        return loss + config.kl_weight * kl, {
            "reward_loss": reward_loss,
            "state_loss": state_loss,
            "kl": kl,
            "first_posterior_std": posteriors.std[0].mean(),
            "last_posterior_std": posteriors.std[lengths - 1, episodes].mean(),
        }


def _stratified(key: Key, count: int, lengths: Array) -> Array:
    """Evenly spaced indices [count, batch], each uniform below its length: all, if just as many."""
    offsets = jax.random.randint(key, lengths.shape, 0, lengths)
    return (jnp.outer(jnp.arange(count), lengths) + offsets[None]) // count
