"""The integral probability metrics of section 3.1, on finite sets, in float64 on the host.

Distributions and functions have the shape [..., points]. Each metric meets inequality 4,
|f · (p - q)| ≤ functional(f) distance(p, q), and its witness function attains equality.
"""

import abc
import dataclasses
import functools

import numpy as np

from metaopt.bounds import transport
from metaopt.envs import tables

# Eigenvalues below this share of the largest are rounding noise, and count as zero.
_SINGULAR = 1e-12
_IN_RANGE = 1e-9


class Metric(abc.ABC):
    @abc.abstractmethod
    def distance(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Eq. 2, [...]."""

    @abc.abstractmethod
    def functional(self, f: np.ndarray) -> np.ndarray:
        """The Minkowski functional of eq. 3, [...]."""

    @abc.abstractmethod
    def witness(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        """A function [..., points] of the unit ball that attains the supremum in eq. 2."""

    def largest_distance(self, p: np.ndarray, q: np.ndarray, at_least: float = 0.0) -> float:
        """The maximum of `at_least` and the distances between rows [batch, points]."""
        return float(self.distance(p, q).max(initial=at_least))


@dataclasses.dataclass(frozen=True)
class TotalVariation(Metric):
    """Σ|p - q|, from 0 to 2: the paper's convention, whose functional is half the span."""

    def distance(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.abs(_difference(p, q)).sum(-1)

    def functional(self, f: np.ndarray) -> np.ndarray:
        return np.ptp(f, axis=-1) / 2

    def witness(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.sign(_difference(p, q))


@dataclasses.dataclass(frozen=True, eq=False)
class Wasserstein(Metric):
    """The exact 1-Wasserstein distance for a `ground` metric [points, points]."""

    ground: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "ground", tables.metric("ground", self.ground, ("states", None)))

    def distance(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return self._transport(p, q)[0]

    def functional(self, f: np.ndarray) -> np.ndarray:
        return lipschitz_constant(np.asarray(f), self.ground)

    def witness(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return self._transport(p, q)[1]

    def largest_distance(self, p: np.ndarray, q: np.ndarray, at_least: float = 0.0) -> float:
        return transport.largest_cost(_difference(p, q), self.ground, at_least)

    def _transport(self, p: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        difference = _difference(p, q)
        costs, potentials = transport.solve(difference.reshape(-1, len(self.ground)), self.ground)
        return costs.reshape(difference.shape[:-1]), potentials.reshape(difference.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class MMD(Metric):
    """The maximum mean discrepancy for a Gram matrix `kernel` [points, points]."""

    kernel: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", tables.kernel("kernel", self.kernel, ("states", None)))

    @functools.cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The roots of the non-zero eigenvalues, their eigenvectors, and the null space."""
        values, vectors = np.linalg.eigh(self.kernel)
        kept = values > _SINGULAR * values[-1]
        return np.sqrt(values[kept]), vectors[:, kept], vectors[:, ~kept]

    def distance(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        roots, basis, _ = self._spectrum
        return np.linalg.norm(_difference(p, q) @ basis * roots, axis=-1)

    def functional(self, f: np.ndarray) -> np.ndarray:
        """√(fᵀK⁻¹f). For a singular K: infinite, unless f less a constant lies in K's range."""
        roots, basis, null = self._spectrum
        f = np.asarray(f, np.float64)
        slack = _IN_RANGE * np.abs(f).max(-1)
        ones = null.sum(0)  # The part of a constant function that lies outside the range.
        if np.linalg.norm(ones) > _IN_RANGE:
            f = f - (f @ null @ ones / (ones @ ones))[..., None]
        in_range = np.linalg.norm(f @ null, axis=-1) <= slack
        return np.where(in_range, np.linalg.norm(f @ basis / roots, axis=-1), np.inf)

    def witness(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        roots, basis, _ = self._spectrum
        distance = self.distance(p, q)[..., None]
        embedding = (_difference(p, q) @ basis * roots**2) @ basis.T
        return embedding / np.where(distance > 0, distance, 1)


def lipschitz_constant(
    f: np.ndarray, ground: np.ndarray, target: np.ndarray | None = None
) -> np.ndarray:
    """The Lipschitz constants [...] of functions [..., points] under the metric `ground`.

    The functions are real, or hold indices into a space with the metric `target`.
    """
    constant = np.zeros(f.shape[:-1])
    for point in range(1, len(ground)):
        here, others = f[..., point, None], f[..., :point]
        change = np.abs(here - others) if target is None else target[here, others]
        constant = np.maximum(constant, (change / ground[point, :point]).max(-1))
    return constant


def _difference(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.subtract(p, q, dtype=np.float64)
