"""The losses of an approximate information state (Patil et al., section 4.1).

Each scores a prediction of the next observation s′, one transition at a time. Vectors lie along
the last axis, under any leading axes. All are proper scores: in expectation over s′, the true
distribution minimises them, or for `mean_score` the true mean.
"""

import math
from collections.abc import Callable

import chex
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.types import Array, Distribution


def ais_loss(
    predicted_reward: Array, reward: Array, transition_score: Array, reward_weight: float | Array
) -> Array:
    """The AIS loss of each transition (Patil et al., eq. 18): λ (r̂ − r)² + (1 − λ) score.

    Args:
        predicted_reward, reward: r̂ and r, of any one shape.
        transition_score: Of that shape, from one of this module's scores.
        reward_weight: λ, from 0 to 1.

    Returns:
        The losses, of that shape.

    Example:
        >>> float(ais_loss(jnp.array(3.0), jnp.array(1.0), jnp.array(8.0), 0.25))
        7.0
    """
    chex.assert_equal_shape([predicted_reward, reward, transition_score])
    squared_error = jnp.square(predicted_reward - reward)
    return reward_weight * squared_error + (1 - reward_weight) * transition_score


def mean_score(mean: Array, next_state: Array) -> Array:
    """(m − 2s′)ᵀm: the squared error of the predicted mean m, less the constant ‖s′‖² (eq. 19).

    Args:
        mean, next_state: m and s′, both [..., size].

    Returns:
        The scores [...].

    Example:
        >>> float(mean_score(jnp.array([1.0, 2.0]), jnp.array([1.0, 2.0])))
        -5.0
    """
    chex.assert_equal_shape([mean, next_state])
    return ((mean - 2 * next_state) * mean).sum(-1)


def log_score(prediction: Distribution, next_state: Array) -> Array:
    """−log P̂(s′): in expectation, the KL divergence from the truth up to a constant (eq. 20).

    Args:
        prediction: P̂, a distrax distribution.
        next_state: s′, with its batch shape and then its event shape.

    Returns:
        The scores, of its batch shape.

    Example:
        >>> import distrax
        >>> float(log_score(distrax.Categorical(probs=jnp.array([1.0, 0.0])), jnp.array(0)))
        -0.0
    """
    chex.assert_shape(next_state, (*prediction.batch_shape, *prediction.event_shape))
    return -prediction.log_prob(next_state)


def _norm(x: Array) -> Array:
    # The plain norm's gradient is NaN at zero.
    return jnp.sqrt(jnp.square(x).sum(-1) + 1e-12)


def _scaled_norm(difference: Array, bandwidth: float | Array) -> Array:
    # Distances grow with the root of the dimension; a fixed bandwidth would leave no gradient.
    return _norm(difference) / (bandwidth * math.sqrt(difference.shape[-1]))


KERNELS: dict[str, Callable[[Array, float | Array], Array]] = {
    "energy": lambda difference, _: -_norm(difference),
    "gaussian": lambda difference, width: jnp.exp(-0.5 * _scaled_norm(difference, width) ** 2),
    "laplace": lambda difference, width: jnp.exp(-_scaled_norm(difference, width)),
}


def kernel_score(
    kernel: str, draw: Array, other_draw: Array, next_state: Array, bandwidth: float | Array = 1.0
) -> Array:
    """k(W, W′) − k(W, s′) − k(W′, s′): the squared maximum mean discrepancy, up to a constant.

    Args:
        kernel: With d = ‖x − y‖ and h = `bandwidth` × √size, k(x, y) is −d for `energy`,
            exp(−d² / 2h²) for `gaussian`, and exp(−d / h) for `laplace`.
        draw, other_draw: W and W′, independent draws [..., size] from the prediction.
        next_state: s′, of the same shape.

    Returns:
        The scores [...].

    Example:
        >>> float(kernel_score("energy", jnp.zeros(1), jnp.ones(1), jnp.array([3.0])))
        4.0
    """
    checks.choice("kernel", kernel, KERNELS)
    chex.assert_equal_shape([draw, other_draw, next_state])
    k = KERNELS[kernel]
    to_state = k(draw - next_state, bandwidth) + k(other_draw - next_state, bandwidth)
    return k(draw - other_draw, bandwidth) - to_state
