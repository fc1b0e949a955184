"""Any prior over one scalar parameter, given by its density."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs import likelihoods
from metaopt.envs.sampling import open_uniform
from metaopt.families.continuous import MAX_SEPARATE_COMPONENTS
from metaopt.types import Array, Key

MAX_POINTS = 4096
_CELLS_PER_POINT = 32
# Nodes this many posterior standard deviations apart integrate a Gaussian to 1e-5.
_MAX_SPACING = 1.25


@dataclasses.dataclass(frozen=True)
class Density:
    """A prior on [low, high], whose optimal predictor is found by quadrature.

    The prior is cut off at `low` and `high`. With a smooth density, log probabilities are good to
    about 1e-5. A jump or a kink converges more slowly, so double `points` (64 to 4,096) to check.

    Attributes:
        likelihood: Bernoulli, Exponential or Gaussian.
        log_density: Maps a NumPy array of parameters to their log density, up to a constant.
        points: The number of quadrature nodes.
    """

    likelihood: likelihoods.Bernoulli | likelihoods.Exponential | likelihoods.Gaussian
    log_density: Callable[[np.ndarray], Any]
    low: float
    high: float
    points: int = 256

    def __post_init__(self) -> None:
        scalar = likelihoods.Bernoulli | likelihoods.Exponential | likelihoods.Gaussian
        if not isinstance(self.likelihood, scalar):
            wanted = "Bernoulli(), Exponential() or Gaussian()"
            raise UsageError(f"likelihood must be {wanted}, got {self.likelihood!r}.")
        checks.finite(low=self.low)
        checks.number("high", self.high, lambda x: x > self.low, "a finite number above low")
        if isinstance(self.likelihood, likelihoods.Bernoulli):
            checks.fraction(low=self.low, high=self.high)
        if isinstance(self.likelihood, likelihoods.Exponential):
            checks.positive(low=self.low)
        if isinstance(self.likelihood, likelihoods.Gaussian):
            checks.positive(noise_variance=self.likelihood.noise_variance)
        checks.count(2 * MAX_SEPARATE_COMPONENTS, MAX_POINTS, points=self.points)
        nodes, log_weights = self._rule
        edges, cumulative = self._cumulative
        weights = np.exp(log_weights)
        mismatch = np.cumsum(weights) - weights / 2 - np.interp(nodes, edges, cumulative)
        if np.abs(mismatch).max() > 0.02 or weights.max() > 0.4:
            raise self._too_coarse("the prior's own detail")

    def sample(self, key: Key) -> Array:
        edges, cumulative = self._cumulative
        return jnp.interp(open_uniform(key), cumulative, self._parameter(edges)).astype(jnp.float32)

    def quadrature(self, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """Parameters [points] and log prior weights, if fine enough for `horizon` observations."""
        nodes, log_weights = self._rule
        if np.diff(nodes).max() * horizon**0.5 > _MAX_SPACING:
            raise self._too_coarse(f"the posterior after {horizon} observations")
        return self._parameter(nodes), log_weights

    def _too_coarse(self, what: str) -> UsageError:
        advice = f"Raise points (at most {MAX_POINTS}), or bring low and high closer"
        return UsageError(f"points={self.points} cannot resolve {what}. {advice}.")

    # Grids are laid out in a coordinate in which an observation has unit Fisher information,
    # so that a posterior is equally wide everywhere.

    def _coordinate(self, parameter: float) -> float:
        if isinstance(self.likelihood, likelihoods.Gaussian):
            return parameter / self.likelihood.noise_variance**0.5
        if isinstance(self.likelihood, likelihoods.Exponential):
            return np.log(parameter)
        return 2 * np.arcsin(parameter**0.5)

    def _parameter(self, coordinate: np.ndarray) -> np.ndarray:
        if isinstance(self.likelihood, likelihoods.Gaussian):
            return coordinate * self.likelihood.noise_variance**0.5
        if isinstance(self.likelihood, likelihoods.Exponential):
            return np.exp(coordinate)
        return np.sin(coordinate / 2) ** 2

    def _log_masses(self, coordinates: np.ndarray, widths: Any) -> np.ndarray:
        parameters = self._parameter(coordinates)
        with np.errstate(divide="ignore"):
            log_density = np.asarray(self.log_density(parameters), float)
        if log_density.shape not in {(), parameters.shape} or not np.isfinite(log_density.max()):
            raise UsageError(
                "log_density must give one number for each parameter between low and high: "
                "never NaN or +inf, and not -inf throughout."
            )
        slope = self._parameter(coordinates + 1e-6j).imag  # A complex-step derivative.
        log_masses = log_density + np.log(slope * widths)
        return log_masses - np.logaddexp.reduce(log_masses)

    @functools.cached_property
    def _rule(self) -> tuple[np.ndarray, np.ndarray]:
        from scipy import special

        unit, widths = special.roots_legendre(self.points)
        low, high = self._coordinate(self.low), self._coordinate(self.high)
        nodes = low + (high - low) * (unit + 1) / 2
        return nodes, self._log_masses(nodes, widths)

    @functools.cached_property
    def _cumulative(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self._coordinate(self.low), self._coordinate(self.high)
        # Finer at the ends, where a density may have a pole.
        unit = np.sin(np.linspace(0, np.pi / 2, _CELLS_PER_POINT * self.points + 1)) ** 2
        edges = low + (high - low) * unit
        masses = np.exp(self._log_masses((edges[1:] + edges[:-1]) / 2, np.diff(edges)))
        return edges, np.append(0.0, np.cumsum(masses))
