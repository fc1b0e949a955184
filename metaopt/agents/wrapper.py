"""The base of agents that keep another agent's memory, and decide otherwise."""

import dataclasses

from metaopt.types import Agent, Key, Memory, Params, Percept


@dataclasses.dataclass(frozen=True)
class AgentWrapper:
    agent: Agent

    def initial_memory(self) -> Memory:
        return self.agent.initial_memory()

    def observe(self, params: Params, key: Key, memory: Memory, percept: Percept) -> Memory:
        return self.agent.observe(params, key, memory, percept)
