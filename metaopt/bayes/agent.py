"""What scores and analyses may ask of a reference agent, beside the `Agent` protocol."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metaopt.rollout import any_in_any_batch
from metaopt.types import Array, Memory, Params, Percept, Policy, Spec

# A few units in the last place of float32, for a difference of two values.
_DIFFERENCE = 2.0**-22


class BayesAgent:
    """The optional members of an agent whose memory is a belief, each with its default.

    The built-in agents inherit from it. A user's agent defines members of the same names and
    inherits from nothing, so generic code asks `BayesAgent.of(agent)`.

    Tables belong in a policy's `params`, so that they pass through jit as arguments.

    A supplied optimum is checked on the scored episodes, if there are at least 30 and none
    diverges. It gives no gap if, beyond sampling error, a predictor has a lower log loss, an
    agent's gap differs from the log loss or return that it loses, an advantage is positive, or it
    takes actions that its own values call worse. Passing does not prove it optimal.

    Attributes:
        predicts: Whether it predicts observations, or else chooses actions. None if unknown.
        spec: That of the tasks that it was built for, as a network's is.
        has_q_values: Whether it defines `q_values`.
        has_advantage: Whether it defines `advantage` in their place, as continuous actions need.
        approximate: Gaps are measured from it even if the episodes show that it is not optimal.
        belief_on_simplex: Whether `belief` holds probabilities.
    """

    predicts: bool | None = None
    spec: Spec | None = None
    has_q_values = False
    has_advantage = False
    approximate = False
    belief_on_simplex = False

    @staticmethod
    def of(agent: Any) -> "BayesAgent":
        return agent if isinstance(agent, BayesAgent) else _Adapted(agent)

    def q_values(self, params: Params, memory: Memory) -> Array:
        """Q [action], with the next reward undiscounted.

        Q may look to the episode's end, for which the memory needs a clock, or for ever. In the
        second case the gap counts the decisions made before the episode is truncated, and its
        interval adds `later_loss` there.
        """
        raise NotImplementedError

    def advantage(self, params: Params, memory: Memory, action: Array) -> Array:
        """Q − V of one action, which is at most 0."""
        raise NotImplementedError

    def regrets(self, params: Params, memory: Memory) -> Array:
        """V − Q [action]. An approximate solver subtracts from the V̂ whose lookahead Q is."""
        q_values = self.q_values(params, memory)
        return q_values.max() - q_values

    def rounding(self, params: Params, memory: Memory) -> Array:
        """At least the error of each of the regrets."""
        if self.has_advantage:
            return jnp.zeros((), jnp.float32)
        return _DIFFERENCE * jnp.abs(self.q_values(params, memory).astype(jnp.float32).max())

    def slack(self, params: Params, memory: Memory) -> Array:
        """At least V* − V̂."""
        return jnp.zeros((), jnp.float32)

    def later_loss(self, params: Params, memory: Memory) -> Array:
        """If Q looks past the horizon: at least what any agent can lose to V̂ from here on."""
        return jnp.array(jnp.inf, jnp.float32)

    def belief(self, params: Params, memory: Memory) -> Any:
        """What the linear probe decodes."""
        return memory

    def nearest_valid(self, memory: Memory) -> Memory:
        """Project any finite memory to one that `decide` accepts. Reachable ones are unchanged."""
        return memory


class _Adapted(BayesAgent):
    """Takes from any agent the members that it has. This is the one place that looks for them."""

    def __init__(self, agent: Any) -> None:
        methods = ("regrets", "rounding", "slack", "later_loss", "belief", "nearest_valid")
        own = {name: x for name in methods if callable(x := getattr(agent, name, None))}
        if "regrets" in own:  # They are then no differences of rounded Q-values.
            own.setdefault("rounding", lambda params, memory: jnp.zeros((), jnp.float32))
        vars(self).update(own)
        self._agent, self.has_q_values = agent, hasattr(agent, "q_values")
        self.has_advantage = not self.has_q_values and callable(getattr(agent, "advantage", None))
        self.approximate = bool(getattr(agent, "approximate", False))
        self.belief_on_simplex = bool(getattr(agent, "belief_on_simplex", False))
        if isinstance(spec := getattr(agent, "spec", None), Spec):
            self.spec, self.predicts = spec, bool(spec.forecast)
        elif isinstance(predicts := getattr(agent, "predicts", None), bool):
            self.predicts = predicts

    def q_values(self, params: Params, memory: Memory) -> Array:
        return jnp.asarray(self._agent.q_values(params, memory))

    def advantage(self, params: Params, memory: Memory, action: Array) -> Array:
        return jnp.asarray(self._agent.advantage(params, memory, action), jnp.float32)


def regrets(optimal: Policy, memory: Memory) -> Array:
    """V − Q [action] at one memory of the optimal agent."""
    return BayesAgent.of(optimal.agent).regrets(optimal.params, memory)


def along(
    function: Callable[[Policy, Memory], Any],
    optimal: Policy,
    percepts: Percept,
    mask: Array | None = None,
) -> Any:
    """`function(optimal, memory)` after each of the percepts [time].

    Steps outside `mask` may give 0, since a batch skips them once all its episodes have ended.
    """

    def step(memory: Memory, inputs: tuple[Percept, Array | None]) -> tuple[Memory, Any]:
        percept, running = inputs
        memory = optimal.observe(jax.random.key(0), memory, percept)
        compute = functools.partial(function, optimal, memory)
        if running is None:
            return memory, compute()
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))
        return memory, jax.lax.cond(any_in_any_batch(running), compute, lambda: zeros)

    return jax.lax.scan(step, optimal.initial_memory(), (percepts, mask))[1]
