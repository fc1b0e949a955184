"""The probe's regression, on plain arrays."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from metaopt.analysis.reduction import principal_axes

if TYPE_CHECKING:
    import pandas as pd

_RIDGES = 10.0 ** np.arange(-9, 3)  # For states of unit variance.
_ROUNDING = 1e-6  # An entry that varies less, for its size, holds only float32 rounding.
_KEPT_POINTS = 20_000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Probe:
    """How well a linear map decodes the belief, on held-out episodes.

    Attributes:
        error: The mean squared error as a share of the belief's variance, which is 1 − R². It is
            0 for a perfect decoding, and 1 for always guessing the mean. NaN if the belief never
            varies.
        mse: The mean squared error of one entry of the belief.
        shuffled_error: The `error` of a control, fitted after shuffling which state goes with
            which belief. It should be near 1.
        true, decoded: [point, size], up to 20,000 beliefs and their decodings, to draw.
    """

    error: float
    mse: float
    shuffled_error: float
    true: np.ndarray
    decoded: np.ndarray

    @property
    def r2(self) -> float:
        return 1 - self.error

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        row = self.error, self.r2, self.mse, self.shuffled_error
        return pd.DataFrame([row], columns=["error", "r2", "mse", "shuffled_error"])

    def __repr__(self) -> str:
        return (
            f"Probe(error={self.error:.3g}, r2={self.r2:.5f}, mse={self.mse:.3g}, "
            f"shuffled_error={self.shuffled_error:.3g})"
        )


class Ridge:
    """Ridge regressions from states [episode, time, size], which share one decomposition.

    Half of the episodes fit each, the next tenth chooses its penalty, and the rest are held out.
    """

    def __init__(self, states: np.ndarray, mask: np.ndarray) -> None:
        ends = mask.sum(1).cumsum()[[len(mask) // 2 - 1, len(mask) * 6 // 10 - 1]]
        self._fit, self._tune, self._test = slice(ends[0]), slice(*ends), slice(ends[1], None)
        self._mask, x = mask, states[mask].astype(np.float64)
        centre, scale = x[self._fit].mean(0), x[self._fit].std(0)
        x -= centre
        x /= np.where(scale > _ROUNDING * np.abs(centre) + 1e-30, scale, np.inf)
        self._x, (self._variances, self._axes) = x, principal_axes(x[self._fit])

    def probe(self, targets: np.ndarray) -> Probe:
        """Decode targets [episode, time, size]."""
        y = targets[self._mask].astype(np.float64)
        decoded, true = self._decode(y), y[self._test]
        control = self._decode(np.random.default_rng(0).permutation(y[: self._test.start]))
        mse, variance = np.square(decoded - true).mean(), true.var(0).mean()
        if variance <= _ROUNDING**2 * np.square(true).mean():
            variance = np.nan
        return Probe(
            error=float(mse / variance),
            mse=float(mse),
            shuffled_error=float(np.square(control - true).mean() / variance),
            true=true[:_KEPT_POINTS].astype(np.float32),
            decoded=decoded[:_KEPT_POINTS].astype(np.float32),
        )

    def _decode(self, y: np.ndarray) -> np.ndarray:
        x, fit, tune, axes = self._x, self._fit, self._tune, self._axes
        mean = y[fit].mean(0)
        rotated = axes.T @ (x[fit].T @ (y[fit] - mean)) / fit.stop
        maps = (axes @ (rotated / (self._variances + ridge)[:, None]) for ridge in _RIDGES)
        best = min(maps, key=lambda w: np.square(mean + x[tune] @ w - y[tune]).sum())
        return mean + x[self._test] @ best
