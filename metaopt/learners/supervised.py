"""Meta-training for prediction: log loss on sampled episodes, backpropagated through time."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt import rollout
from metaopt._utils import checks, hardware
from metaopt.agents.autoregressive import AutoregressiveAgent
from metaopt.agents.network import NetworkAgent
from metaopt.learners.base import NetworkLearner
from metaopt.learners.optimiser import ScheduledConfig
from metaopt.types import Array, Idle, Key, Memory, Metrics, Params, Percept, Spec, State

_LONG_HORIZON = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedConfig(ScheduledConfig):
    """The defaults are section B.2 of Mikulik et al.'s supplement.

    Attributes:
        batch_size: The number of whole episodes in an update.
    """

    batch_size: int = 128
    learning_rate: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(batch_size=self.batch_size)

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        yield from super().idle_settings(spec, swept)
        yield Idle("network.critic_memory", "this learner has no critic")


class SupervisedState(NamedTuple):
    params: Params
    optimiser: State
    update: Array
    average: Params = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervised(NetworkLearner[SupervisedConfig]):
    def __post_init__(self) -> None:
        if not self.env.spec.forecast:
            raise checks.UsageError("The supervised learner needs a prediction task.")
        self.shards.share("batch_size", self.config.batch_size)

    @functools.cached_property
    def agent(self) -> NetworkAgent:
        kind = NetworkAgent if self.network.autoregression is None else AutoregressiveAgent
        return kind(self.env.spec, self.network, has_critic=False)

    @property
    def steps_per_update(self) -> int:
        return self.config.batch_size * self.env.spec.horizon

    def init(self, key: Key) -> SupervisedState:
        params, zero = self.agent.init(key), jnp.zeros((), jnp.int32)
        average = self.first_average(params)
        return SupervisedState(params, self.optimiser.init(params), zero, average)

    def step(self, key: Key, state: SupervisedState) -> tuple[SupervisedState, Metrics]:
        size = self.shards.share("batch_size", self.config.batch_size)
        keys = jax.random.split(self.shards.own(key), size)
        observations = jax.vmap(lambda key: rollout.sample_observations(self.env, key), 0, 1)(keys)
        loss, gradients = jax.value_and_grad(self.loss)(state.params, observations)
        params, optimiser = self.update_network(state, gradients, observations)
        metrics: Metrics = {"log_loss": loss * self.env.spec.horizon}
        average = self.next_average(state, params)
        return SupervisedState(params, optimiser, state.update + 1, average), metrics

    def loss(self, params: Params, observations: Array) -> Array:
        """The mean log loss per step on whole episodes [time, batch]."""
        spec, (length, size) = self.env.spec, observations.shape[:2]
        percepts = jax.vmap(lambda one: rollout.prediction_percepts(one, spec), 1, 1)(observations)
        targets = spec.target_of(observations)
        memory = jax.vmap(self.agent.initial_memory, axis_size=size)()

        def log_loss(memory: Memory, part: tuple[Percept, Array]) -> tuple[Memory, Array]:
            memory, features = self.agent.unroll(params, memory, part[0], resets=False)
            decision = self.agent.decision(params, features)
            return memory, spec.family.log_loss(decision, part[1])

        if (segment := self._segment) is None:
            return log_loss(memory, (percepts, targets))[1].mean()

        def segment_loss(memory: Memory, part: tuple) -> tuple[Memory, Array]:
            memory, losses = log_loss(memory, part[:2])
            return memory, losses.sum(where=part[2][:, None])

        def cut(x: Array) -> Array:
            padding = [(0, -length % segment), *[(0, 0)] * (x.ndim - 1)]
            return jnp.pad(x, padding, mode="edge").reshape(-1, segment, *x.shape[1:])

        real = jnp.arange(length + -length % segment).reshape(-1, segment) < length
        segments = *jax.tree.map(cut, (percepts, targets)), real
        recomputed = jax.checkpoint(segment_loss, prevent_cse=False)
        return jax.lax.scan(recomputed, memory, segments)[1].sum() / (length * size)

    @property
    def _segment(self) -> int | None:
        """How many steps' activations the backward pass recomputes at once, if it does.

        The gradient is the same. On a CPU, long episodes' activations would leave the cache, which
        costs more than computing them twice.
        """
        longest, horizon = self.agent.memory_module.segment, self.env.spec.horizon
        if longest is None or horizon <= max(longest, _LONG_HORIZON) or not hardware.on_cpu():
            return None
        return math.ceil(horizon / math.ceil(horizon / longest))  # Even ones need least padding.
