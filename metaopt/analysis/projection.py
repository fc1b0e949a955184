"""An agent's memory as a vector, and as whitened principal components."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.analysis.reduction import principal_axes
from metaopt.bayes.agent import BayesAgent
from metaopt.networks.transformer import oldest_first
from metaopt.types import Array, Memory, Policy

# A direction that varies less than this, relative to its entries, holds only float32 rounding.
_ROUNDING = 1e-5
MIN_EPISODES = 10
MAX_STATE_SIZE, MAX_STATE_NUMBERS = 8192, 2**27


def as_vector(memory: Memory) -> Array:
    return ravel_pytree(_floats(oldest_first(memory)))[0].astype(jnp.float32)


def as_memory(policy: Policy, vector: Array) -> Memory:
    """Invert `as_vector`. Whole numbers are rounded, and the agent's `nearest_valid` applied."""

    def cast(value: Array, like: Array) -> Array:
        dtype = jnp.result_type(like)
        return (value if jnp.issubdtype(dtype, jnp.floating) else value.round()).astype(dtype)

    initial = policy.initial_memory()
    memory = jax.tree.map(cast, ravel_pytree(_floats(initial))[1](vector), initial)
    return BayesAgent.of(policy.agent).nearest_valid(memory)


def memory_size(policy: Policy) -> int:
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(policy.agent.initial_memory)))


def read_states(mask: Any, **arrays: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """Check a user's arrays or tensors, and give them the shapes [episode, time, size]."""
    found = {name: _as_numpy(values, np.float32) for name, values in arrays.items()}
    shapes = {name: values.shape for name, values in found.items()}
    lead = next(iter(shapes.values()))[:2]
    if any(len(shape) < 3 or shape[:2] != lead or 0 in shape for shape in shapes.values()):
        got = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise UsageError(f"Expected arrays [episode, time, size] of the same episodes, got {got}.")
    checks.count(MIN_EPISODES, episodes=lead[0])
    mask = np.ones(lead, bool) if mask is None else _as_numpy(mask, bool)
    if mask.shape != lead or not mask.any(1).all():
        raise UsageError(f"mask must have the shape {lead}, and a step in every episode.")
    for name, values in found.items():
        if not np.isfinite(values[mask]).all():
            raise UsageError(f"{name} holds NaN or infinity.")
    return [values.reshape(*lead, -1) for values in found.values()], mask


def _as_numpy(values: Any, dtype: type) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor may be on a GPU, or carry gradients.
        values = values.detach().cpu().float()
    return np.asarray(values, dtype)


def _floats(memory: Memory) -> Memory:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), memory)


class Projection(NamedTuple):
    """The leading principal components of some states.

    Attributes:
        mean: [size].
        axes: [size, components], orthonormal.
        scale: [components], the standard deviations. It is 0, and so is the coordinate, where
            the states span fewer dimensions than there are components.
        explained: The share of the variance that the components hold.
    """

    mean: np.ndarray
    axes: np.ndarray
    scale: np.ndarray
    explained: float

    @classmethod
    def fit(cls, states: np.ndarray, components: int) -> "Projection":
        """PCA of `states` [count, size], in float64. If any is not finite, all results are NaN."""
        size = states.shape[1]
        mean = states.mean(0, dtype=np.float64)
        axes, variances = np.zeros((size, components)), np.zeros(components)
        if not np.isfinite(mean).all():
            return cls(mean, axes * np.nan, variances * np.nan, np.nan)
        centred = states - mean
        if size and components:
            values, vectors = principal_axes(centred, components)
            kept = len(values)
            # A fixed sign, so that pictures do not flip between machines.
            vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(kept)])
            variances[:kept], axes[:, :kept] = values[::-1], vectors[:, ::-1]
        spreads = np.einsum("ij,ij->j", centred, centred) / len(states)
        variances[variances <= _ROUNDING**2 * (spreads + mean**2) @ axes**2] = 0.0
        total = spreads.sum()
        explained = variances.sum() / total if total > 0 else np.nan
        return cls(mean, axes, np.sqrt(variances), float(explained))

    def whiten(self, states: Array) -> Array:
        """States [..., size] as coordinates [..., components] of unit variance."""
        mean, scale = self._ranked_like(states)
        rotated = jnp.matmul(states - mean, self.axes, precision="highest")
        return rotated / jnp.where(scale == 0, jnp.inf, scale)

    def restore(self, coordinates: Array) -> Array:
        """The states with these coordinates, and with every other component at its mean."""
        mean, scale = self._ranked_like(coordinates)
        return mean + jnp.matmul(coordinates * scale, self.axes.T, precision="highest")

    def _ranked_like(self, vectors: Array) -> list[Array]:
        return [jax.lax.broadcast_to_rank(x, vectors.ndim) for x in (self.mean, self.scale)]
