"""What a probe can be asked to decode. Each is a function of the optimal agent's memory.

The predictive state covers strings of length 3 for two or three symbols, of 2 for four or five, and
otherwise of 1. Five typical observations stand in for continuous ones, or for over 256 symbols.

The belief is the posterior's parameters on a coin or a bandit, and the states' probabilities on a
hidden Markov model or a POMDP. On a switching coin it is the posterior over the time since the last
switch, in bins that double, and on a context tree that over the depth of the next leaf. It is the
posterior mean of the weights, the rows or the state on `regression`, `markov_chain` and a linear
system. On a card game it is the cards that matter for later answers, and on `rock_sample` each
rock's chance of being good.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.analysis import episodes as shared
from metaopt.analysis.projection import as_vector
from metaopt.bayes.agent import BayesAgent, regrets
from metaopt.types import Array, Discrete, Environment, Memory, Percept, Policy, Spec

Target = Literal["belief", "predictive_state", "advantages"]

_LONGEST, _MOST_CONTINUATIONS, _MOST_SYMBOLS = 3, 32, 256
_TYPICAL, _SAMPLED_EPISODES = 5, 64


def targets_for(spec: Spec, optimal: Policy) -> tuple[Target, ...]:
    """The belief, then what the optimal agent's outputs depend on."""
    if spec.forecast:  # No short list of vectors stands for all that may come.
        return ("belief",) if spec.observation.shape else ("belief", "predictive_state")
    return ("belief", "advantages") if BayesAgent.of(optimal.agent).has_q_values else ("belief",)


def read_target(target: Target, env: Environment, optimal: Policy, memory: Memory) -> Array:
    """The target [size] at one memory of the optimal agent."""
    if target == "belief":
        return as_vector(BayesAgent.of(optimal.agent).belief(optimal.params, memory))
    if target == "advantages":
        return _advantages(optimal, memory)
    symbols = _symbols(env)
    lengths = [n for n in range(1, _LONGEST + 1) if len(symbols) ** n <= _MOST_CONTINUATIONS]
    return _chances(env.spec, optimal, symbols, max(lengths, default=1), memory)


def _advantages(optimal: Policy, memory: Memory) -> Array:
    """Q less its mean over the actions. A forbidden action counts as the worst allowed one."""
    losses = regrets(optimal, memory).astype(jnp.float32)
    allowed = jnp.isfinite(losses)
    losses = jnp.where(allowed, losses, losses.max(where=allowed, initial=0.0))
    return losses.mean() - losses


def _chances(spec: Spec, optimal: Policy, symbols: Array, length: int, memory: Memory) -> Array:
    """The probability, or density, that the next `length` observations are each such string."""
    key = jax.random.key(0)
    prediction = optimal.decide(key, memory)

    def starting_with(symbol: Array) -> Array:
        chance = jnp.exp(-spec.family.log_loss(prediction, symbol)).astype(jnp.float32)[None]
        if length == 1:
            return chance
        seen = Percept(symbol, jnp.zeros_like(symbol), jnp.zeros((), jnp.float32), jnp.array(False))
        return chance * _chances(
            spec, optimal, symbols, length - 1, optimal.observe(key, memory, seen)
        )

    # An agent owes no valid prediction after a symbol that it had ruled out.
    return jnp.nan_to_num(jax.vmap(starting_with)(symbols), posinf=0.0).ravel()


def _symbols(env: Environment) -> Array:
    """Every observation that there is, or else a few that are spread over a fixed sample."""
    space = env.spec.observation
    if isinstance(space, Discrete) and space.size <= _MOST_SYMBOLS:
        return jnp.arange(space.size, dtype=space.zeros().dtype)
    with jax.core.eval_context():
        observations, mask, _ = jax.device_get(_sample(env))
    seen = observations[mask]
    order = np.argsort(seen.reshape(len(seen), -1)[:, 0], kind="stable")
    return jnp.asarray(seen[order[(2 * np.arange(_TYPICAL) + 1) * len(seen) // (2 * _TYPICAL)]])


@functools.partial(jax.jit, static_argnums=0)
def _sample(env: Environment) -> tuple:
    keys = shared.episode_keys(jax.random.key(0), _SAMPLED_EPISODES)
    return jax.vmap(functools.partial(shared.observations_of, env))(keys)
