"""Samplers without loops. Under vmap, `jax.random.gamma` costs more than a small network."""

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.types import Array, Box, Discrete, Key, Space

Shape = tuple[int, ...]
# Each is accepted with probability over 0.95, so all fail less than once in 10^10 draws.
_PROPOSALS = 8


def open_uniform(key: Key, size: Shape = ()) -> Array:
    """Uniform draws that are never 0 or 1."""
    return jax.random.uniform(key, size, jnp.float32, minval=2.0**-24)


def log_gamma(key: Key, shape: float, size: Shape = ()) -> Array:
    """Logarithms of Gamma(shape, 1) draws, which would themselves underflow at small shapes."""
    if shape == int(shape) and shape <= 2 * _PROPOSALS:
        return jnp.log(-jnp.log(open_uniform(key, (int(shape), *size))).sum(0))
    if shape == 0.5:
        return jnp.log(jax.scipy.special.erfinv(open_uniform(key, size)) ** 2)
    return log_gamma_each(key, jnp.full(size, shape, jnp.float32))


def log_gamma_each(key: Key, shape: Array) -> Array:
    """As `log_gamma`, with one draw for each entry of `shape`, which may be traced."""
    # Marsaglia and Tsang (2000), with all proposals drawn at once.
    uniform = open_uniform(key, (2 * _PROPOSALS + 1, *shape.shape))
    normal = 2**0.5 * jax.scipy.special.erfinv(2 * uniform[:_PROPOSALS] - 1)
    centre = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    log_cube = 3 * jnp.log1p(jnp.maximum(normal / (9 * centre[None]) ** 0.5, -1.0))
    threshold = normal**2 / 2 + centre[None] * (log_cube - jnp.expm1(log_cube))
    accepted = jnp.log(uniform[_PROPOSALS:-1]) < threshold
    chosen = jnp.zeros_like(shape)
    for proposal in range(_PROPOSALS):
        chosen = jnp.where(accepted[proposal], log_cube[proposal], chosen)
    return jnp.log(centre) + chosen + jnp.where(shape < 1, jnp.log(uniform[-1]) / shape, 0.0)


def beta(key: Key, alpha: float, beta: float, size: Shape = ()) -> Array:
    if beta == 1:
        return open_uniform(key, size) ** (1 / alpha)
    if alpha == 1:
        return -jnp.expm1(jnp.log(open_uniform(key, size)) / beta)
    if alpha == beta == 0.5:
        return jnp.sin(jnp.pi / 2 * open_uniform(key, size)) ** 2
    first, second = jax.random.split(key)
    return jax.nn.sigmoid(log_gamma(first, alpha, size) - log_gamma(second, beta, size))


def dirichlet(key: Key, concentration: tuple[float, ...], size: Shape = ()) -> Array:
    """Probabilities of shape [*size, category]."""
    distinct = sorted(set(concentration))
    keys = [key] if len(distinct) == 1 else jax.random.split(key, len(distinct))
    draws = [
        log_gamma(key, value, (*size, concentration.count(value)))
        for key, value in zip(keys, distinct, strict=True)
    ]
    logits = jnp.concatenate(draws, -1)
    if list(concentration) != sorted(concentration):
        order = sorted(range(len(concentration)), key=concentration.__getitem__)
        logits = logits[..., [order.index(category) for category in range(len(order))]]
    return jax.nn.softmax(logits)


def thresholds(probabilities: np.ndarray) -> Array:
    """Running totals along the last axis. They end at exactly 1, which no uniform draw reaches."""
    totals = probabilities.cumsum(-1)
    return jnp.asarray(totals / totals[..., -1:], jnp.float32)


def category(uniform: Array, thresholds: Array) -> Array:
    """The category that a uniform draw falls into, which never has a probability of 0."""
    return (uniform >= thresholds).sum(dtype=jnp.int32)


def random_action(key: Key, space: Space) -> Array:
    """Uniform, or standard normal for an entry that is not bounded on both sides."""
    shape = space.zeros().shape
    if not isinstance(space, Box):
        sizes = np.array(space.size if isinstance(space, Discrete) else space.sizes)
        return jax.random.randint(key, shape, 0, sizes, jnp.int32)
    low, high = jnp.asarray(space.low), jnp.asarray(space.high)
    uniform = jax.random.uniform(key, shape, jnp.float32, low, high)
    return jnp.where(jnp.isfinite(high - low), uniform, jax.random.normal(key, shape, jnp.float32))
