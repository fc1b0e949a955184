"""Reference agents for a POMDP. Their tables are their parameters, in float32.

Values grow as 1 / (1 − γ), while decisions and gaps rest on their differences. So the tables are
centred in float64: they hold what is left of a value after a `baseline` for each state.
"""

import dataclasses
from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.bayes.agent import BayesAgent
from metaopt.bayes.pomdp.blocks import rounded_up
from metaopt.bayes.pomdp.mixtures import sawtooth_weights
from metaopt.bayes.pomdp.solver import Solution
from metaopt.bayes.simple_agents import best_actions
from metaopt.bayes.solving import as_table
from metaopt.envs.pomdp.model import Pomdp
from metaopt.types import Array, Distribution, Key, Params, Percept, Policy

# The lookahead meets every kept α-vector with every entry of the observation table.
_LOOKAHEAD_PRODUCTS = 2_000_000
_FEWEST_KEPT_VECTORS = 256
_PRECISE = jax.lax.Precision.HIGHEST


class Filter(NamedTuple):
    """What Bayes' rule needs.

    Attributes:
        sources: The state of each possible transition. `targets` holds action × states + s′.
        wholes: Each probability, rounded to 0 or 1. `rests` holds what remains. In one float32, a
            probability near 1 would err in the same direction at every step, and beliefs drift.
        likelihoods: [action, observation, s′]. They are 0 where the episode would have ended.
        first_symbols: [s]: what an episode that begins there shows.
    """

    sources: Array
    targets: Array
    wholes: Array
    rests: Array
    likelihoods: Array
    first_symbols: Array

    @classmethod
    def of(cls, model: Pomdp) -> "Filter":
        state, action, _ = possible = np.nonzero(model.transitions.probabilities)
        targets = action * model.states + model.transitions.columns[possible]
        probabilities = model.transitions.probabilities[possible]
        return cls(
            jnp.asarray(state, jnp.int32),
            jnp.asarray(targets, jnp.int32),
            as_table(probabilities.round()),
            as_table(probabilities - probabilities.round()),
            as_table(_likelihoods(model)),
            jnp.asarray(model.first_symbols, jnp.int32),
        )

    def predict(self, belief: Array) -> Array:
        """[action, s′]."""
        actions, _, states = self.likelihoods.shape
        flows = belief[self.sources] * self.wholes + belief[self.sources] * self.rests
        return jax.ops.segment_sum(flows, self.targets, actions * states).reshape(actions, states)


def _mean(belief: Array, table: Array) -> Array:
    return jnp.matmul(belief, table, precision=_PRECISE)


def _likelihoods(model: Pomdp) -> np.ndarray:
    return model.observations.swapaxes(1, 2) * ~model.terminal


@dataclasses.dataclass(frozen=True)
class Believer(BayesAgent):
    """Remembers the posterior over states, and takes the action of the highest Q-value."""

    model: Pomdp
    belief_on_simplex = True
    has_q_values = True
    predicts = False

    def initial_memory(self) -> Array:
        return jnp.asarray(self.model.start, jnp.float32)

    def observe(self, params: Params, key: Key, memory: Array, percept: Percept) -> Array:
        tables: Filter = params["filter"]
        likelihood = tables.likelihoods[percept.action, percept.observation]
        joint = tables.predict(memory)[percept.action] * likelihood
        # After what it held impossible, as on another task, it goes by the observation alone.
        posterior = self.nearest_valid(jnp.where(joint.any(), joint, likelihood))
        fits = tables.first_symbols == jnp.asarray(percept.observation, jnp.int32)
        first = self.nearest_valid(jnp.where(fits, memory, 0))
        seen = memory if self.model.seen_at_start is None else first
        return jnp.where(percept.first, seen, posterior)

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        return best_actions(self.centred_q_values(params, memory))

    def q_values(self, params: Params, memory: Array) -> Array:
        return _mean(memory, params["baseline"]) + self.centred_q_values(params, memory)

    def centred_q_values(self, params: Params, memory: Array) -> Array:
        raise NotImplementedError

    def nearest_valid(self, memory: Array) -> Array:
        """Any finite vector as a belief: its positive part, normalised."""
        positive = jnp.maximum(memory, 0)
        return jnp.where(positive.any(), positive / positive.sum(), self.initial_memory())


class Qmdp(Believer):
    """Acts as if it would see the state after this step, so it never pays for information."""

    def centred_q_values(self, params: Params, memory: Array) -> Array:
        return _mean(memory, params["q_values"])


class _Outcomes(NamedTuple):
    """(action, observation) pairs that a similar number of states can show.

    Attributes:
        states: [pair, j]: those states, padded with others.
        weighted: [pair, j, vector]: the α-vectors there, times the observation's likelihood.
    """

    actions: Array
    states: Array
    weighted: Array


class Lookahead(Believer):
    """Looks one step ahead, to the solver's lower bound V̂."""

    def value(self, params: Params, memory: Array) -> Array:
        return _mean(memory, params["baseline"]) + self._centred_value(params, memory)

    def _centred_value(self, params: Params, memory: Array) -> Array:
        return jnp.matmul(params["vectors"], memory, precision=_PRECISE).max()

    def centred_q_values(self, params: Params, memory: Array) -> Array:
        predicted = params["filter"].predict(memory)
        q_values = _mean(memory, params["rewards"])
        for actions, states, weighted in params["outcomes"]:
            arriving = predicted[actions[:, None], states]
            onward = jnp.einsum("pj,pjv->pv", arriving, weighted, precision=_PRECISE).max(1)
            q_values = q_values.at[actions].add(self.model.discount * onward)
        return q_values

    def regrets(self, params: Params, memory: Array) -> Array:
        """V̂ − Q̂. One that rounding could explain is 0, as it would add up over the steps."""
        regrets = self._centred_value(params, memory) - self.centred_q_values(params, memory)
        return jnp.where(jnp.abs(regrets) <= self.rounding(params, memory) / 2, 0, regrets)

    def rounding(self, params: Params, memory: Array) -> Array:
        """Covers the error of each regret, but for a part that is in proportion to the regret.

        No centred α-vector is positive, so only positive rewards can cancel other terms.
        """
        gains = _mean(memory, jnp.maximum(params["rewards"], 0)).max()
        size = gains - self._centred_value(params, memory)
        share = (8 + self.model.states**0.5) * np.finfo(np.float32).eps
        centring = 16 * float(np.finfo(np.float64).eps) * _mean(memory, jnp.abs(params["baseline"]))
        return 2 * float(share) * size + centring

    def slack(self, params: Params, memory: Array) -> Array:
        """At least V* − V̂: the sawtooth upper bound less V̂."""
        q_values, points = params["state_q_values"], params["points"]
        weights = sawtooth_weights(memory, points)
        rests = _mean(memory[None] - weights[:, None] * points, q_values)
        mixtures = weights * params["point_values"] + rests.max(1)
        upper = jnp.minimum(mixtures.min(), _mean(memory, q_values).max())
        slack = jnp.maximum(upper - self._centred_value(params, memory), 0)
        return slack + self.rounding(params, memory)

    def later_loss(self, params: Params, memory: Array) -> Array:
        """At least V̂ less the value of any policy."""
        loss = self._centred_value(params, memory) - _mean(memory, params["worst"])
        return loss + self.rounding(params, memory)


@dataclasses.dataclass(frozen=True)
class Memoryless(BayesAgent):
    """Draws from its parameters [observation, action], by the latest observation alone."""

    predicts = False

    def initial_memory(self) -> Array:
        return jnp.zeros((), jnp.int32)

    def observe(self, params: Params, key: Key, memory: Array, percept: Percept) -> Array:
        return jnp.asarray(percept.observation, jnp.int32)

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        return distrax.Categorical(probs=params[memory], dtype=jnp.int32)


def qmdp_policy(model: Pomdp, q_values: np.ndarray) -> Policy:
    baseline = q_values.max(1)
    tables = {"baseline": baseline, "q_values": q_values - baseline[:, None]}
    return Policy(Qmdp(model), {"filter": Filter.of(model)} | jax.tree.map(as_table, tables))


def lookahead_policy(model: Pomdp, solution: Solution, worst: np.ndarray) -> Policy:
    """The belief agent. On a large model it keeps only the most used α-vectors.

    Args:
        worst: [state]: no policy is worth less.
    """
    likelihoods = _likelihoods(model)
    affordable = _LOOKAHEAD_PRODUCTS // max(int(np.count_nonzero(likelihoods)), 1)
    vectors = solution.vectors[: max(_FEWEST_KEPT_VECTORS, affordable, int(solution.needed))]
    baseline = np.where(model.terminal, 0.0, vectors.max(0))
    vectors = vectors - baseline
    onward = (model.transitions.probabilities * baseline[model.transitions.columns]).sum(-1)
    tables = {
        "baseline": baseline,
        "vectors": vectors,
        "rewards": model.expected_rewards + model.discount * onward - baseline[:, None],
        "state_q_values": solution.state_q_values - baseline[:, None],
        "points": solution.points,
        "point_values": solution.point_values - solution.points @ baseline,
        "worst": worst - baseline,
    }
    params = {"filter": Filter.of(model), "outcomes": _outcomes(likelihoods, vectors)}
    return Policy(Lookahead(model), params | jax.tree.map(as_table, tables))


def _outcomes(likelihoods: np.ndarray, vectors: np.ndarray) -> list[_Outcomes]:
    action, symbol = np.nonzero(likelihoods.any(-1))
    rows = likelihoods[action, symbol]
    sizes = np.array([rounded_up(count, 16) for count in np.count_nonzero(rows, axis=1)])
    groups = []
    for size in np.unique(sizes):
        group = rows[sizes == size]
        states = np.argsort(group == 0, kind="stable")[:, : np.count_nonzero(group, axis=1).max()]
        weighted = np.take_along_axis(group, states, 1)[..., None] * vectors.T[states]
        actions = jnp.asarray(action[sizes == size], jnp.int32)
        groups.append(_Outcomes(actions, jnp.asarray(states, jnp.int32), as_table(weighted)))
    return groups
