"""The agent of the actor-critic learners, whose critic may have a memory of its own."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt.agents.network import NetworkAgent
from metaopt.networks.config import NetworkConfig
from metaopt.networks.memories import Layer
from metaopt.types import Array, Distribution, Key, Memory, Params, Percept, Spec


def actor_critic(spec: Spec, config: NetworkConfig) -> NetworkAgent:
    return (TwoMemoryAgent if config.critic_memory else NetworkAgent)(spec, config)


class Memories(NamedTuple):
    actor: Memory
    critic: Memory


@dataclasses.dataclass(frozen=True)
class TwoMemoryAgent(NetworkAgent):
    """Runs a second trunk, `critic_trunk`. Its features are the actor's, then the critic's."""

    critic_parts: ClassVar[tuple[str, ...]] = ("critic", "critic_trunk")

    def init(self, key: Key) -> Params:
        own_key, critic_key = jax.random.split(key)
        return super().init(own_key) | {"critic_trunk": super().init(critic_key)["trunk"]}

    def initial_memory(self) -> Memories:
        return Memories(super().initial_memory(), super().initial_memory())

    def observe(
        self, params: Params, key: Key | None, memory: Memories, percept: Percept
    ) -> Memories:
        return Memories(
            super().observe(params, key, memory.actor, percept),
            super().observe(_for_critic(params), key, memory.critic, percept),
        )

    def features(self, params: Params, memory: Memories) -> Array:
        actor = super().features(params, memory.actor)
        return jnp.concatenate([actor, super().features(_for_critic(params), memory.critic)], -1)

    def probed_layers(self, params: Params, memory: Memories) -> tuple[Layer, ...]:
        return super().probed_layers(params, memory.actor)

    def unroll(
        self, params: Params, memory: Memories, percepts: Percept, *, resets: bool = True
    ) -> tuple[Memories, Array]:
        actor = super().unroll(params, memory.actor, percepts, resets=resets)
        critic = super().unroll(_for_critic(params), memory.critic, percepts, resets=resets)
        return Memories(actor[0], critic[0]), jnp.concatenate([actor[1], critic[1]], -1)

    def decision(self, params: Params, features: Array) -> Distribution:
        return super().decision(params, self.information_state(features))

    def value(self, params: Params, features: Array) -> Array:
        return super().value(params, jnp.split(features, 2, -1)[1])

    def information_state(self, features: Array) -> Array:
        return jnp.split(features, 2, -1)[0]

    def detached(self, features: Array) -> Array:
        actor, critic = jnp.split(features, 2, -1)
        return jnp.concatenate([jax.lax.stop_gradient(actor), critic], -1)


def _for_critic(params: Params) -> Params:
    return params | {"trunk": params["critic_trunk"]}
