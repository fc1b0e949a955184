"""Dreamer's targets along one imagined trajectory [time]."""

import jax
import jax.numpy as jnp
import rlax

from metaopt.types import Array


def imagined_returns(
    r_t: Array, discount_t: Array, v_t: Array, lambda_: float | Array
) -> tuple[Array, Array]:
    """V_λ (eq. 6 of Hafner et al. 2020) of the state before each step, and that state's weight.

    The returns keep their gradients, through which the actor learns. A weight is the product of
    the discounts so far, and is a constant to the gradient.
    """
    returns = rlax.lambda_returns(r_t, discount_t, v_t, lambda_, stop_target_gradients=False)
    weights = jnp.cumprod(jnp.append(1.0, discount_t[:-1]))
    return returns, jax.lax.stop_gradient(weights)
