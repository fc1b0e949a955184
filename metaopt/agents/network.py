"""A network with a memory, as an agent."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from metaopt._utils.checks import UsageError
from metaopt.agents.inputs import Moments, as_vector, saturated, size_of
from metaopt.networks import budget
from metaopt.networks.change import TrunkWithChange
from metaopt.networks.config import NetworkConfig
from metaopt.networks.heads import DecisionHead, action_units, head_mlp
from metaopt.networks.layers import by_head, ranked_like
from metaopt.networks.memories import Layer, MemoryModule
from metaopt.networks.per_action import make_trunk_per_action
from metaopt.networks.precision import PRECISIONS, Float32
from metaopt.networks.transformer import Cache
from metaopt.networks.trunk import Trunk, make_trunk
from metaopt.spaces import MultiDiscrete
from metaopt.types import Array, Box, Discrete, Distribution, Key, Memory, Params, Percept, Spec


@dataclasses.dataclass(frozen=True)
class NetworkAgent:
    """The agent that the built-in learners train: an encoder, a memory and a decoder.

    Its parameters are a dict: `trunk`, `actor`, and where used `critic` and `normaliser`.

    The methods beyond the Agent protocol are for learners, and take any leading batch axes.
    """

    spec: Spec
    config: NetworkConfig
    has_critic: bool = True
    _trunk: Trunk | TrunkWithChange = dataclasses.field(init=False, repr=False, compare=False)
    _run: Float32 = dataclasses.field(init=False, repr=False, compare=False)

    critic_parts: ClassVar[tuple[str, ...]] = ("critic",)  # The parameters behind `value` alone.

    def __post_init__(self) -> None:
        if self._input_size == 0:
            raise UsageError(
                "The network has no inputs: this task shows no observation, so set "
                "network.sees_action and network.sees_reward."
            )
        positive = self.spec.forecast and self.spec.family.positive
        if self.config.log_observations and not positive:
            raise UsageError("log_observations needs a prediction task with positive observations.")
        if self.config.autoregression is not None and self.spec.forecast != "normal":
            raise UsageError("network.autoregression needs a task that predicts a Normal.")
        discrete = isinstance(self.spec.action, Discrete) and not self.spec.forecast
        if self.config.per_action and not discrete:
            raise UsageError("network.per_action needs a task with one discrete action a step.")
        if self.config.parameters is not None:
            kind: type = type(self)
            config = _within_budget(kind, self.spec, self.config, self.has_critic)
            object.__setattr__(self, "config", config)
        object.__setattr__(self, "_trunk", self._make_trunk())
        run = PRECISIONS[self.config.dtype](self._trunk, self._input_size)
        object.__setattr__(self, "_run", run)

    @property
    def memory_module(self) -> MemoryModule:
        return self._trunk.memory

    @property
    def cache_size(self) -> int:
        """How many numbers its memory keeps as attention's keys and values."""
        parts = jax.tree.leaves(jax.eval_shape(self.initial_memory), lambda x: isinstance(x, Cache))
        return sum(part.keys.size + part.values.size for part in parts if isinstance(part, Cache))

    def probed_layers(self, params: Params, memory: Memory) -> tuple[Layer, ...]:
        """Each layer's state and output."""
        layers: Any = self._trunk.apply(params["trunk"], memory, method="probed_layers")
        return layers

    @property
    def _input_size(self) -> int:
        action = size_of(self.spec.action) if self.config.sees_action else 0
        return size_of(self.spec.observation) + action + self.config.sees_reward

    @property
    def _normalises(self) -> bool:
        continuous = isinstance(self.spec.observation, Box) and size_of(self.spec.observation) > 0
        return self.config.normalise_observations and continuous

    def _make_trunk(self) -> Trunk | TrunkWithChange:
        observed = size_of(self.spec.observation)
        changes = observed if self.config.sees_change else 0
        sizes = self.config, self._input_size + changes, self.spec.horizon
        if self.config.per_action:
            trunk = make_trunk_per_action(*sizes, size_of(self.spec.action), observed)
        else:
            trunk = make_trunk(*sizes)
        return TrunkWithChange(trunk, changes) if changes else trunk

    def init(self, key: Key) -> Params:
        trunk_key, actor_key, critic_key = jax.random.split(key, 3)
        features, trunk = self._trunk.init_with_output(
            trunk_key, self._trunk.initial(), jnp.zeros(self._input_size, jnp.float32)
        )
        actor = DecisionHead(self.spec, self.config).init(actor_key, features)
        params: Params = {"trunk": trunk, "actor": actor}
        if self.has_critic:
            params["critic"] = head_mlp(self.config, 1).init(critic_key, self._pooled(features))
        if self._normalises:
            params["normaliser"] = Moments.empty(size_of(self.spec.observation))
        return params

    def initial_memory(self) -> Memory:
        return self._trunk.initial()

    def observe(self, params: Params, key: Key | None, memory: Memory, percept: Percept) -> Memory:
        return self._run.update(params["trunk"], memory, self._inputs(params, percept))

    def decide(self, params: Params, key: Key | None, memory: Memory) -> Distribution:
        return self.decision(params, self.features(params, memory))

    def features(self, params: Params, memory: Memory) -> Array:
        return self._run.read(params["trunk"], memory)

    def decision(self, params: Params, features: Array) -> Distribution:
        return self._run.head(DecisionHead(self.spec, self.config), params["actor"], features)

    def value(self, params: Params, features: Array) -> Array:
        critic = head_mlp(self.config, 1)
        return self._run.head(critic, params["critic"], self._pooled(features))[..., 0]

    def value_after(self, params: Params, memory: Memory, percept: Percept) -> Array:
        return self.value(
            params, self.features(params, self.observe(params, None, memory, percept))
        )

    def unroll(
        self, params: Params, memory: Memory, percepts: Percept, *, resets: bool = True
    ) -> tuple[Memory, Array]:
        """The whole-sequence path: percepts [time, batch] to the last memory and the features.

        Pass `resets=False` where no episode starts after the first step.
        """
        inputs, first = self._inputs(params, percepts), percepts.first if resets else None
        space = self.spec.observation
        symbols = isinstance(space, Discrete) and space.size == self._input_size < self.config.width
        return self._run.unroll(params["trunk"], memory, inputs, first, symbols)

    def information_state(self, features: Array) -> Array:
        """The part of the features that the actor reads, and that an auxiliary loss trains."""
        return features

    def detached(self, features: Array) -> Array:
        """The features, with no gradient through their information state."""
        return jax.lax.stop_gradient(features)

    def encode_action(self, action: Array) -> Array:
        """An action as the network sees it."""
        space = self.spec.action
        if self.config.scale_actions and isinstance(space, Box):
            units = action_units(space, self.config.action_unit)
            centre, unit = (ranked_like(action, x) for x in units)
            action = (action - centre) / unit
        return as_vector(space, action)

    def encode_observation(self, params: Params, observation: Array) -> Array:
        """An observation as the network sees it."""
        vector = self._unscaled(observation)
        return params["normaliser"].standardise(vector) if self._normalises else saturated(vector)

    def with_normaliser(
        self, params: Params, observations: Array, combine: Callable[[Array], Array]
    ) -> Params:
        """The parameters, with `observations` added to the normaliser if there is one."""
        if not self._normalises:
            return params
        moments = params["normaliser"].updated(self._unscaled(observations), combine)
        return params | {"normaliser": moments}

    def with_scaled_logits(self, params: Params, factor: Array | float) -> Params:
        """The parameters of a discrete policy whose logits are `factor` times as large."""
        head = DecisionHead(self.spec, self.config)
        return params | {"actor": head.with_scaled_logits(params["actor"], factor)}

    def _pooled(self, features: Array) -> Array:
        """What the critic reads, which under `per_action` does not depend on the actions' order."""
        if not self.config.per_action:
            return features
        return by_head(features, size_of(self.spec.action)).mean(-2)

    def _unscaled(self, observation: Array) -> Array:
        vector = as_vector(self.spec.observation, observation)
        if not self.config.log_observations:
            return vector
        return self.spec.with_inputs(jnp.log(jnp.maximum(vector, 1e-12)), vector)

    def _inputs(self, params: Params, percept: Percept) -> Array:
        def null_at_first(vector: Array) -> Array:
            return jnp.where(percept.first[..., None], 0.0, vector)

        observation = self.encode_observation(params, percept.observation)
        parts = [null_at_first(observation) if self.spec.forecast else observation]
        if self.spec.inputs:  # The first step has them too.
            space, inputs = self.spec.observation, self.spec.inputs
            size = sum(space.sizes[-inputs:]) if isinstance(space, MultiDiscrete) else inputs
            parts = [parts[0][..., :-size], observation[..., -size:]]
        if self.config.sees_action:
            parts.append(null_at_first(self.encode_action(percept.action)))
        if self.config.sees_reward:
            parts.append(percept.reward[..., None].astype(jnp.float32))
        return jnp.concatenate(parts, axis=-1)


@functools.cache
def _within_budget(kind: type, spec: Spec, config: NetworkConfig, critic: bool) -> NetworkConfig:
    return budget.fit_to_budget(
        config, lambda sized: budget.count_parameters(kind(spec, sized, critic))
    )
