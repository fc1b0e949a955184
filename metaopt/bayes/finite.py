"""The optimum of a finite MDP, whose state the agent sees."""

import dataclasses

import jax
import jax.numpy as jnp

from metaopt.bayes.agent import BayesAgent
from metaopt.bayes.base import Bounds, Optimum, Values
from metaopt.bayes.simple_agents import Uniform, best_actions
from metaopt.bayes.solving import as_table
from metaopt.envs.finite.tabular import NEGLIGIBLE_WEIGHT
from metaopt.envs.finite_mdp import FiniteMDP
from metaopt.types import Array, Distribution, Key, Params, Percept, Policy


@dataclasses.dataclass(frozen=True)
class StatePlayer(BayesAgent):
    """Remembers the present state, one-hot. Its tables are those of endless play."""

    states: int
    belief_on_simplex = True
    predicts = False
    has_q_values = True

    def initial_memory(self) -> Array:
        return jnp.zeros(self.states, jnp.float32)

    def observe(self, params: Params, key: Key, memory: Array, percept: Percept) -> Array:
        return (jnp.arange(self.states) == percept.observation).astype(jnp.float32)

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        return best_actions(-self.regrets(params, memory))

    def regrets(self, params: Params, memory: Array) -> Array:
        return params["regrets"][memory.argmax()]

    def q_values(self, params: Params, memory: Array) -> Array:
        return params["values"][memory.argmax()] - self.regrets(params, memory)

    def rounding(self, params: Params, memory: Array) -> Array:
        return jnp.zeros((), jnp.float32)  # Its regrets were subtracted in float64.

    def later_loss(self, params: Params, memory: Array) -> Array:
        return params["stakes"][memory.argmax()]


def optimal_player(mdp: FiniteMDP) -> Policy:
    tables = {"values": mdp.optimal_values, "regrets": mdp.regrets, "stakes": mdp.worst_losses}
    return Policy(StatePlayer(mdp.states), jax.tree.map(as_table, tables))


class TabularOptimum(Optimum):
    outlasts_horizon = True
    reports_greedy_return = True

    @property
    def mdp(self) -> FiniteMDP:  # type: ignore[override]
        return self.env.mdp

    @property
    def cuts_off_losses(self) -> bool:  # type: ignore[override]
        weight, losses = self.mdp.discount**self.env.horizon, self.mdp.worst_losses
        # A distant state may have far more at stake than the start has.
        largest = max(losses.max() / 100, self.mdp.start @ losses)
        return bool(weight * largest > NEGLIGIBLE_WEIGHT * (self.mdp.start @ losses))

    def optimal_policy(self) -> Policy:
        return optimal_player(self.mdp)

    def baselines(self) -> dict[str, Policy]:
        return {"random": Policy(Uniform(self.mdp.actions))}

    def bounds(self) -> Bounds:
        value = float(self.mdp.start @ self.mdp.optimal_values)
        return Bounds(value, value)

    def values(self) -> Values:
        mdp = self.mdp
        random = mdp.start @ mdp.policy_values([[1 / mdp.actions] * mdp.actions] * mdp.states)
        agents = {"optimal": self.bounds().lower, "random": float(random)}
        return Values("policy iteration, for endless play", agents)
