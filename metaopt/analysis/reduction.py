"""Linear algebra for large states: their principal axes, and a sketch of fewer numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from metaopt.types import Array, Memory

SKETCH_SIZE = 1024
_DENSE = 1024  # Up to this size a plain eigendecomposition takes a fraction of a second.
_FEW, _SLICES = 16, 32


def sketch(state: Memory) -> Array:
    """A tree of arrays as at most 1,024 numbers, by a linear map that its shapes alone fix.

    The smallest arrays stay whole while they fill at most half of that. Each other entry is added,
    with a random sign, to one of the remaining numbers. As in CountSketch (Charikar et al., 2002),
    inner products are then right on average.
    """
    leaves = [jnp.asarray(x, jnp.float32).ravel() for x in jax.tree.leaves(state)]
    if sum(map(len, leaves)) <= SKETCH_SIZE:
        return jnp.concatenate([jnp.zeros(0, jnp.float32), *leaves])
    leaves.sort(key=len)
    whole = int(np.sum(np.cumsum([len(x) for x in leaves]) <= SKETCH_SIZE // 2))
    buckets = SKETCH_SIZE - sum(map(len, leaves[:whole]))
    rng = np.random.default_rng(0)
    signed = [
        leaf * rng.choice(np.array([-1, 1], np.float32), len(leaf)) for leaf in leaves[whole:]
    ]
    sums, rests = zip(*(_fold(x, buckets) for x in signed), strict=True)
    rest = jnp.concatenate(rests)
    rest = jnp.pad(rest, (0, -len(rest) % buckets)).reshape(-1, buckets).sum(0)
    return jnp.concatenate([*leaves[:whole], sum(sums, rest)])


def _fold(x: Array, size: int) -> tuple[Array, Array]:
    """The sum of as many pieces of `size` as a vector has, and what is left of it."""
    # On a CPU, adding up slices is four times as quick as a sum over a leading axis.
    piece = size * max(len(x) // size // _SLICES, 1)
    starts = range(0, len(x) - piece + 1, piece)
    total = sum((x[start : start + piece] for start in starts), jnp.zeros(piece, x.dtype))
    return total.reshape(-1, size).sum(0), x[len(starts) * piece :]


def principal_axes(centred: np.ndarray, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The variances [axis], ascending, and axes [size, axis] of float64 rows [count, size].

    They are exact, but axes along which the rows do not vary may be left out.

    Args:
        most: Only so many leading axes are wanted.
    """
    count, size = centred.shape
    if size <= _DENSE:
        return _eigh(centred.T @ centred / count, most)
    if not centred.any():
        return np.zeros(0), np.zeros((size, 0))
    if most is not None and most <= _FEW and count > _DENSE:
        return _lanczos(centred, most)
    if count >= size:
        return _eigh_in_range(centred.T @ centred / count, most)
    # The dual form: the rows' inner products have the same eigenvalues as their covariance.
    variances, weights = _eigh_in_range(centred @ centred.T / count, most)
    return variances, centred.T @ (weights / np.sqrt(count * variances))


def _eigh(matrix: np.ndarray, most: int | None) -> tuple[np.ndarray, np.ndarray]:
    if most is None:
        return np.linalg.eigh(matrix)
    size = len(matrix)
    return scipy.linalg.eigh(matrix, subset_by_index=(max(size - most, 0), size - 1))


def _eigh_in_range(matrix: np.ndarray, most: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Only positive eigenvalues. A pivoted Cholesky factor finds a low rank, as a cache has."""
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(matrix, lower=True)
    low_rank = rank <= len(matrix) * 0.6
    if low_rank:
        factor = np.tril(factor[:, :rank])[np.argsort(pivots)]
    values, vectors = _eigh(factor.T @ factor if low_rank else matrix, most)
    positive = values > 16 * np.finfo(float).eps * values[-1]
    values, vectors = values[positive], vectors[:, positive]
    return values, factor @ (vectors / np.sqrt(values)) if low_rank else vectors


def _lanczos(centred: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    count, size = centred.shape
    covariance = scipy.sparse.linalg.LinearOperator(
        (size, size), lambda v: (centred @ v) @ centred / count, dtype=float
    )
    start = np.random.default_rng(0).normal(size=size)
    return scipy.sparse.linalg.eigsh(covariance, most, which="LA", v0=start, tol=1e-10)
