"""VariBAD's agent: a policy on the state and the posterior over tasks."""

import dataclasses

import jax
import jax.numpy as jnp

from metaopt.agents.inputs import as_vector, size_of
from metaopt.agents.network import NetworkAgent
from metaopt.baselines.gaussian import Gaussian
from metaopt.baselines.task_inference import TaskDecoders, TaskEncoder, TaskMemory, VaribadNetwork
from metaopt.networks.layers import Mlp
from metaopt.networks.trunk import Trunk
from metaopt.types import Array, Key, Params, Percept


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
            decoders_key, jnp.zeros(self.network.latent), state, action, state
        )
        return super().init(own_key) | {"decoders": decoders}

    def posterior(self, params: Params, memory: TaskMemory) -> Gaussian:
        """The belief about the task that a memory holds."""
        return self._encode(params, "posterior", memory.hidden)

    def posteriors(self, params: Params, percepts: Percept) -> Gaussian:
        """The belief after each percept of episodes [time, batch], from their openings."""
        return self._encode(params, "posteriors", self._inputs(params, percepts))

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

    def _encode(self, params: Params, method: str, inputs: Array) -> Gaussian:
        return self._trunk.apply(  # type: ignore[return-value]
            params["trunk"], method=lambda trunk: getattr(trunk.memory, method)(inputs)
        )
