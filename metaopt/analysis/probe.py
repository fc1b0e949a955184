"""A linear probe: can the optimal belief be read from a memory by an affine map?"""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from metaopt.analysis.hidden_states import BeliefEpisodes, as_episodes, belief_episodes
from metaopt.bayes.solving import TooLargeError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["BeliefEpisodes", "Probe", "belief_episodes", "linear_probe"]

MAX_STATE_SIZE = 8192
_RIDGES = 10.0 ** np.arange(-9, 3)  # For states of unit variance.
_ROUNDING = 1e-6  # An entry that varies less, for its size, holds only float32 rounding.
_KEPT_POINTS = 20_000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Probe:
    """All on held-out episodes.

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


def linear_probe(states: Any, beliefs: Any, mask: Any = None) -> Probe:
    """Fit a ridge regression from hidden states to beliefs, and measure it on other episodes.

    The first half of the episodes fits it, the next tenth chooses the ridge penalty, and the rest
    are held out. An untrained network often decodes well too, so probe one for comparison.

    Args:
        states: [episode, time, ...], an array or a tensor.
        beliefs: [episode, time, ...], as `belief_episodes` gives them.
        mask: [episode, time], the steps that belong to the episodes. By default all do.

    Returns:
        The held-out errors, beside those of a shuffled control.

    Example:
        >>> shown = belief_episodes("bernoulli_uniform")
        >>> linear_probe(shown.states_of(metaopt.load("runs/coin")), shown.beliefs, shown.mask)
    """
    (states, beliefs), mask = as_episodes(mask, states=states, beliefs=beliefs)
    if states.shape[-1] > MAX_STATE_SIZE:
        raise TooLargeError(
            f"A state of {states.shape[-1]:,} numbers is over the limit of {MAX_STATE_SIZE:,}."
        )
    x, y = states[mask].astype(np.float64), beliefs[mask].astype(np.float64)
    ends = mask.sum(1).cumsum()[[len(mask) // 2 - 1, len(mask) * 6 // 10 - 1]]
    fit, tune, test = slice(ends[0]), slice(*ends), slice(ends[1], None)

    centre, scale = x[fit].mean(0), x[fit].std(0)
    x = (x - centre) / np.where(scale > _ROUNDING * np.abs(centre) + 1e-30, scale, np.inf)
    variances, axes = np.linalg.eigh(x[fit].T @ x[fit] / ends[0])

    def decode(targets: np.ndarray) -> np.ndarray:
        mean = targets[fit].mean(0)
        rotated = axes.T @ (x[fit].T @ (targets[fit] - mean)) / ends[0]
        maps = (axes @ (rotated / (variances + ridge)[:, None]) for ridge in _RIDGES)
        best = min(maps, key=lambda w: np.square(mean + x[tune] @ w - targets[tune]).sum())
        return mean + x[test] @ best

    decoded = decode(y)
    control = decode(np.random.default_rng(0).permutation(y[: ends[1]]))
    mse, variance = np.square(decoded - y[test]).mean(), y[test].var(0).mean()
    if variance <= _ROUNDING**2 * np.square(y[test]).mean():
        variance = np.nan
    return Probe(
        error=float(mse / variance),
        mse=float(mse),
        shuffled_error=float(np.square(control - y[test]).mean() / variance),
        true=y[test][:_KEPT_POINTS].astype(np.float32),
        decoded=decoded[:_KEPT_POINTS].astype(np.float32),
    )
