"""Advantages and value targets over a sequence [time] that may hold several episodes."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from metaopt._utils import lazy
from metaopt._utils.promotion import lenient_promotion
from metaopt.types import Array


class Targets(NamedTuple):
    """What the critic regresses on, and what weighs the actor's score. No gradient passes them."""

    value: Array
    advantage: Array


def vtrace(
    v_tm1: Array,
    v_t: Array,
    r_t: Array,
    discount_t: Array,
    last_t: Array,
    rho_tm1: Array,
    lambda_: float | Array = 1.0,
) -> Targets:
    """V-trace, the off-policy targets of IMPALA (Espeholt et al. 2018, eq. 1).

    With ρ̄ = min(1, ρ), and λ_t = λ but 0 on an episode's last step:

        e_t = ρ̄_t (r_t + γ_t v_t − v_{t−1}) + γ_t λ_t ρ̄_t e_{t+1}
        value_t = v_{t−1} + e_t
        advantage_t = ρ̄_t (r_t + γ_t (v_t + λ_t e_{t+1}) − v_{t−1})

    Args:
        v_tm1: The value before each step. Every array is [time], so batch with `jax.vmap`.
        v_t: The value of what truly followed it. At a time limit that is the value of the episode's
            last observation, and not of the next episode's first.
        r_t: The reward.
        discount_t: The discount, and 0 where the episode terminated.
        last_t: True where the episode terminated or was truncated. Nothing crosses either ending.
        rho_tm1: ρ, each action's probability under the learner over that under the actor.
        lambda_: The decay of the trace.

    Returns:
        The value targets and the advantages, each [time].

    Example:
        >>> ones, never = jnp.ones(2), jnp.zeros(2, bool)
        >>> vtrace(0 * ones, 0 * ones, ones, ones, never, ones / 2).value.tolist()
        [0.75, 0.5]
    """
    chex.assert_rank([v_tm1, v_t, r_t, discount_t, last_t, rho_tm1], 1)
    chex.assert_equal_shape([v_tm1, v_t, r_t, discount_t, last_t, rho_tm1])
    lambda_t = jnp.where(last_t, 0.0, lambda_).astype(jnp.result_type(rho_tm1))
    with lenient_promotion():
        errors = lazy.rlax.vtrace(v_tm1, v_t, r_t, discount_t, rho_tm1, lambda_t)
    # rlax's own advantage would read the next episode's first value after a time limit.
    q_tm1 = r_t + discount_t * (v_t + lambda_t * jnp.pad(errors[1:], (0, 1)))
    advantage = jnp.minimum(rho_tm1, 1.0) * (q_tm1 - v_tm1)
    return jax.lax.stop_gradient(Targets(v_tm1 + errors, advantage))


def gae(
    v_tm1: Array, v_t: Array, r_t: Array, discount_t: Array, last_t: Array, lambda_: float | Array
) -> Targets:
    """Generalised advantage estimation (Schulman et al. 2016, eq. 16): V-trace on policy.

    With λ_t = λ but 0 on an episode's last step:

        advantage_t = r_t + γ_t v_t − v_{t−1} + γ_t λ_t advantage_{t+1}
        value_t = v_{t−1} + advantage_t

    Args:
        v_tm1, v_t, r_t, discount_t, last_t: As for `vtrace`.
        lambda_: From 0, for one-step errors, to 1, for Monte Carlo returns.

    Returns:
        The value targets and the advantages, each [time].

    Example:
        >>> ones, never = jnp.ones(2), jnp.zeros(2, bool)
        >>> gae(0 * ones, 0 * ones, ones, ones, never, 0.5).advantage.tolist()
        [1.5, 1.0]
    """
    return vtrace(v_tm1, v_t, r_t, discount_t, last_t, jnp.ones_like(r_t), lambda_)


def score_weights(r_t: Array, last_t: Array, discount: float | Array) -> Array:
    """Σ_{t ≥ τ} γ^t r_t within each episode: the weight of step τ's score in REINFORCE.

    The sequence starts with an episode, and t counts from each episode's start (Patil et al.,
    section 4.2).
    """
    chex.assert_equal_shape([r_t, last_t])
    one = jnp.ones((), jnp.result_type(r_t))

    def elapse(weight: Array, last: Array) -> tuple[Array, Array]:
        return jnp.where(last, 1.0, weight * discount), weight

    _, elapsed = jax.lax.scan(elapse, one, last_t)
    return elapsed * lazy.rlax.discounted_returns(
        r_t, jnp.where(last_t, 0.0, one * discount), 0 * one
    )
