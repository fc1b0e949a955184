"""How large an agent is, so that memories can be compared at equal size."""

import dataclasses

import jax

from metaopt.agents.network import NetworkAgent
from metaopt.types import Agent, Params, Policy


@dataclasses.dataclass(frozen=True)
class AgentSize:
    """The size of one seed's agent.

    Attributes:
        parameters: As `Policy.parameter_count` gives them.
        memory_size: How many numbers its memory carries from one step to the next.
        width: Of a network's layers, which `network.parameters` may have chosen.
    """

    parameters: int
    memory_size: int
    width: int | None

    @classmethod
    def of(cls, agent: Agent, shapes: Params) -> "AgentSize":
        """`shapes` are those of the parameters, with a leading axis of seeds."""
        one_seed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes)
        parameters = Policy(agent, one_seed).parameter_count
        if isinstance(agent, NetworkAgent):
            width = agent.config.width if agent.config.has_trunk else None
            return cls(parameters, agent.memory_module.carried, width)
        memory = jax.tree.leaves(jax.eval_shape(agent.initial_memory))
        return cls(parameters, sum(leaf.size for leaf in memory), None)

    def __str__(self) -> str:
        width = "" if self.width is None else f" at width {self.width}"
        return (
            f"{self.parameters:,} parameters{width}, and a memory of {self.memory_size:,} numbers"
        )
