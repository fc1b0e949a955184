"""The interval that holds a gap, where the sum over the steps played is not the whole of it.

The sum is the loss to V̂ up to a truncation. So it leaves out how far V̂ is from V* at both ends,
whatever the agent loses later, and its own rounding.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.analysis import contradictions
from metaopt.analysis.episodes import Episode, discounts
from metaopt.analysis.gap import at_cut_off
from metaopt.bayes.optimum import Optimum
from metaopt.envs.finite.tabular import NEGLIGIBLE_WEIGHT
from metaopt.types import Array, Environment, Memory, Policy

# A few units in the last place of float32, for a product and for a difference of two values.
_PRODUCT, _DIFFERENCE = 1e-6, 2.0**-22
# A supplied optimum's rounding is shown once it is this share of what decisions can lose.
_NOTICEABLE = 1e-3

Samples = Mapping[str, np.ndarray]


def terms(env: Environment, optimal: Policy, episode: Episode) -> dict[str, Array]:
    """What one episode of a decision task adds to the interval's width."""
    agent: Any = optimal.agent
    found = {
        name: at_cut_off(getattr(agent, name), optimal, episode)
        for name in ("slack", "later_loss")
        if hasattr(agent, name)
    }

    def errors(memory: Memory) -> dict[str, Array]:
        if hasattr(agent, "rounding"):
            return {"rounding": jnp.asarray(agent.rounding(optimal.params, memory))}
        if hasattr(agent, "regrets"):
            return {}
        q_values = jnp.asarray(agent.q_values(optimal.params, memory), jnp.float32)
        best = q_values.max()
        worst = q_values.min(where=jnp.isfinite(q_values), initial=jnp.inf)
        return {"rounding": _DIFFERENCE * jnp.abs(best), "spread": best - worst}

    def step(memory: Memory, percept: Any) -> tuple[Memory, dict[str, Array]]:
        memory = optimal.observe(jax.random.key(0), memory, percept)
        return memory, errors(memory)

    by_step = jax.lax.scan(step, optimal.initial_memory(), episode.percepts)[1]
    weights = discounts(env.spec.discount, env.spec.horizon)
    return found | {name: (x * weights).sum(where=episode.mask) for name, x in by_step.items()}


def around(
    gap: float, optimum: Optimum, samples: Samples, *, is_optimal: bool
) -> tuple[tuple[float, float] | None, list[str]]:
    """The interval, unless a supplied optimum's gap needs none, and what a reader should know.

    Args:
        is_optimal: The agent is the optimum's own, which loses nothing after a truncation.
    """
    slack, later, rounding, spread, weight = (
        float(np.mean(samples.get(name, 0.0)))
        for name in ("slack", "later_loss", "rounding", "spread", "cut_off")
    )
    supplied, notes = optimum.trust == "supplied", []
    if is_optimal or (supplied and weight <= NEGLIGIBLE_WEIGHT):
        later = 0.0
    elif supplied and "later_loss" not in samples and not contradictions.has_a_clock(samples):
        later = np.inf
    if later == np.inf or (later and weight > 0.01):
        remedy = ", or give the optimal agent a method later_loss" * (later == np.inf and supplied)
        notes.append(
            f"The gap counts the first {optimum.env.spec.horizon:,} steps, and its interval also "
            f"holds what may be lost later. To narrow it, raise the horizon{remedy}."
        )
    if coarse := "spread" in samples and rounding > _NOTICEABLE * spread:
        notes.append(
            "The q_values are so large beside their differences that float32 blurs the gap. To "
            "narrow its interval, give the optimal agent a method regrets."
        )
    if supplied and not (later or slack or coarse or ("spread" not in samples and rounding)):
        return None, notes
    bounds = optimum.bounds()
    rounding += _PRODUCT * abs(gap) if np.isfinite(gap) else 0.0
    lower = max(gap - slack - rounding, 0.0)
    upper = gap + (bounds.upper - bounds.lower if bounds else 0.0) + later + rounding
    return (lower, max(upper, lower)), notes
